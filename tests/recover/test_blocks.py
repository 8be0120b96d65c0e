"""Modules are found from the data flow of a graph that has lost its names."""

import re
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.recover.exports import convert, export, without_names
from tests.support import check, code_of, parse, randn

IMAGE = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
TEXT = IMAGE[:, 0]


def conv(inputs, outputs, size=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)


def unit(*settings, **options):
    return nn.Sequential(conv(*settings, **options), nn.ReLU())


def norm(channels):
    layer = nn.GroupNorm(1, channels)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


class Apply(nn.Module):
    """`function(*its modules, *the arguments)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, *arguments):
        return self.function(*self.parts, *arguments)


def recovered(net, *inputs, **options):
    """The converted module, which agrees with onnxruntime, and its source."""
    inputs = inputs or (IMAGE,)
    model = export(net, *inputs, axes={0: "batch"}, fresh=True)
    model = without_names(model, **options)
    return convert(model, *inputs), code_of(model)


def kernels(module):
    return sum(parameter.dim() > 1 for parameter in module.parameters())


def sizes(modules):
    return list(map(kernels, modules))


def residual(inputs, outputs, stride=1):
    same = inputs == outputs and stride == 1
    return Apply(
        lambda body, shortcut, x: F.relu(body(x) + shortcut(x)),
        nn.Sequential(unit(inputs, outputs, 3, stride), conv(outputs, outputs, 3)),
        nn.Identity() if same else conv(inputs, outputs, 1, stride),
    )


def test_a_change_of_shape_starts_a_stage_and_a_block_has_its_sum_and_shortcut():
    blocks = [(6, 6), (6, 6), (6, 8, 2), (8, 8), (8, 8), (8, 10), (10, 10)]
    classifier = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(10, 3)
    module, code = recovered(
        nn.Sequential(unit(4, 6, 3), *(residual(*b) for b in blocks), *classifier)
    )
    assert [name for name, _ in module.named_children()] == ["stem", "stages", "head"]
    assert [sizes(stage) for stage in module.stages] == [[2, 2], [3, 2, 2], [3, 2]]
    assert type(module.stages) is type(module.stages[1]) is nn.Sequential
    assert type(module.stages[1][0].shortcut) is type(module.stem) is nn.Conv2d
    assert module.stages[0][1](torch.randn(1, 6, 8, 8)).min() == 0
    assert " + " not in code[code.index("class Model") : code.index("def load")]


def test_a_block_that_occurs_once_is_found():
    module, _ = recovered(nn.Sequential(unit(4, 6, 3), residual(6, 6), conv(6, 2)))
    assert kernels(module.block) == 2


def test_the_norm_after_the_last_block_is_not_its_own_if_blocks_begin_with_one():
    def block():
        body = norm(4), nn.ReLU(), unit(4, 4, 3), conv(4, 4, 3)
        return Apply(lambda body, x: x + body(x), nn.Sequential(*body))

    module, _ = recovered(nn.Sequential(block(), block(), norm(4)))
    assert len({type(each) for each in module.blocks}) == 1
    assert nn.GroupNorm in map(type, module.children())


def inverted(inputs, outputs, stride=1):
    gate = Apply(
        lambda squeeze, excite, x: (
            x * excite(squeeze(x.mean((2, 3), keepdim=True))).sigmoid()
        ),
        unit(12, 3),
        conv(3, 12),
    )
    body = unit(inputs, 12), unit(12, 12, 3, stride, 12), gate, conv(12, outputs)
    return Apply(
        lambda body, x: x + body(x) if inputs == outputs else body(x),
        nn.Sequential(*body),
    )


def test_a_block_without_a_sum_is_found_by_its_like_and_has_its_gate():
    blocks = [(4, 6, 2), (6, 6), (6, 8, 2), (8, 8)]
    module, _ = recovered(nn.Sequential(*(inverted(*b) for b in blocks)))
    assert [sizes(stage) for stage in module.stages] == [[5, 5], [5, 5]]
    assert sizes(block.gate for stage in module.stages for block in stage) == [2] * 4


def split_block(depth):
    def forward(first, blocks, last, x):
        parts = list(first(x).chunk(2, 1))
        for block in blocks:
            parts.append(block(parts[-1]))
        return last(torch.cat(parts, 1))

    blocks = nn.ModuleList(residual(2, 2) for _ in range(depth))
    return Apply(forward, unit(4, 4), blocks, unit(4 + 2 * depth, 4))


def test_a_split_and_join_block_has_the_kernels_that_open_and_close_it():
    module, _ = recovered(nn.Sequential(unit(4, 4, 3), split_block(1), split_block(3)))
    assert sizes(module.blocks) == [4, 8]
    assert sizes(module.blocks[1].blocks) == [2, 2, 2]


def test_parallel_branches_are_sequentials():
    def mixed():
        deep = (nn.Sequential(unit(4, 2), unit(2, 1, size)) for size in (3, 5))
        return Apply(
            lambda a, b, c, x: torch.cat([a(x), b(x), c(x)], 1), unit(4, 2), *deep
        )

    module, _ = recovered(nn.Sequential(mixed(), mixed()))
    assert sizes(module.blocks) == [5, 5]
    assert type(module.blocks[0].branch2) is nn.Sequential


def test_dense_layers_are_alike_however_many_features_they_take():
    def forward(layers, x):
        features = [x]
        for layer in layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)

    layers = (nn.Sequential(unit(4 + 2 * i, 3), conv(3, 2, 3)) for i in range(10))
    module, code = recovered(Apply(forward, nn.ModuleList(layers)))
    assert sizes(module.blocks) == [2] * 10
    assert code.count("torch.cat(") == 1


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, memory, mask=None):
        q, k, v = (
            project(each).unflatten(2, (2, 4)).transpose(1, 2)
            for project, each in zip(self.parts, (x, memory, memory), strict=False)
        )
        h = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return self.parts[3](h.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, norm_first, crosses=False):
        super().__init__()
        self.norm_first = norm_first
        self.attentions = nn.ModuleList(Attention() for _ in range(1 + crosses))
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
        self.norms = nn.ModuleList(nn.LayerNorm(8) for _ in range(2 + crosses))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, x, mask=None, memory=None):
        steps = [lambda h: self.attentions[0](h, h, mask), self.mlp]
        if memory is not None:
            steps.insert(1, lambda h: self.attentions[1](h, memory))
        for step, norm in zip(steps, self.norms, strict=True):
            x = x + step(norm(x)) if self.norm_first else norm(x + step(x))
        return x


@pytest.mark.parametrize("norm_first", [False, True])
def test_a_transformer_layer_has_its_attention_mlp_and_norms(norm_first):
    def forward(layers, x, mask):
        mask = (mask[:, None, None, :, 0] > 3) * -9.0
        for layer in layers:
            x = layer(x, mask)
        return x

    net = Apply(forward, nn.ModuleList(Layer(norm_first) for _ in range(3)))
    module, code = recovered(net, TEXT, TEXT[:1] * 3)
    assert [name for name, _ in module.named_children()] == ["layers"]
    assert [(kernels(x.attention), kernels(x.mlp)) for x in module.layers] == [
        (4, 2)
    ] * 3
    assert "for layer in self.layers:" in code


def test_a_decoder_attends_to_its_encoder():
    def forward(encoder, decoder, source, x):
        memory = encoder(source)
        for layer in decoder:
            x = layer(x, None, memory)
        return x

    encoder = nn.Sequential(Layer(True), Layer(True))
    decoder = nn.ModuleList(Layer(True, crosses=True) for _ in range(2))
    module, _ = recovered(Apply(forward, encoder, decoder), TEXT, TEXT[:1])
    assert (sizes(module.encoder), sizes(module.decoder)) == ([6, 6], [10, 10])
    first = module.decoder[0]
    assert sizes([first.self_attention, first.cross_attention]) == [4, 4]


def test_a_block_has_its_own_projection_of_a_shared_embedding():
    def block(first, project, second, x, time):
        return x + second(first(x) + project(time)[..., None, None])

    def forward(embed, blocks, x, time):
        time = embed(time[:, 0, 0]).relu()
        for each in blocks:
            x = each(x, time)
        return x

    blocks = (
        Apply(block, unit(4, 4, 3), nn.Linear(5, 4), conv(4, 4, 3)) for _ in range(3)
    )
    net = Apply(forward, nn.Linear(8, 5), nn.ModuleList(blocks))
    module, _ = recovered(net, IMAGE, IMAGE[:1])
    assert sizes(module.blocks) == [3, 3, 3]


def test_the_skips_of_a_u_link_blocks_and_make_none():
    def double(inputs):
        return nn.Sequential(unit(inputs, 4, 3), unit(4, 4, 3))

    def forward(down, up, x):
        skips = []
        for block in down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for block, skip in zip(up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skip], 1))
        return x

    down, up = (nn.ModuleList(map(double, each)) for each in ([4] * 3, [8] * 2))
    module, _ = recovered(Apply(forward, down, up))
    assert (sizes(module.stages), sizes(module.decoder)) == ([2] * 3, [2] * 2)


def test_towers_and_what_follows_them_are_the_head():
    def forward(stages, boxes, scores, x):
        levels = [x := stage(x) for stage in stages]
        found = [
            torch.cat([t(x).flatten(2) for t, x in zip(towers, levels, strict=True)], 2)
            for towers in (boxes, scores)
        ]
        low, high = (each.exp() for each in found[0].chunk(2, 1))
        return torch.cat([low + high, high - low, found[1].sigmoid()], 1)

    def towers(outputs):
        made = (nn.Sequential(unit(4, 5, 3), conv(5, outputs)) for _ in range(3))
        return nn.ModuleList(made)

    stages = nn.ModuleList(residual(4, 4, 2) for _ in range(3))
    module, _ = recovered(Apply(forward, stages, towers(4), towers(2)))
    assert sizes(module.blocks) == [3] * 3
    assert type(module.head) is not nn.ModuleDict
    assert sizes(module.head.towers) == sizes(module.head.score_towers) == [2] * 3


def test_steps_with_no_fork_are_a_block_if_they_repeat():
    def step(project, x):
        return project(x).unflatten(2, (2, 4)).softmax(-1).flatten(2).cumsum(1)

    net = nn.Sequential(*(Apply(step, nn.Linear(8, 8)) for _ in range(4)))
    module, code = recovered(net, TEXT)
    assert sizes(module.blocks) == [1] * 4
    assert code.count("softmax(") == 1


@pytest.mark.parametrize(("count", "written"), [(4, 4), (12, 1)])
def test_a_kernel_and_its_norm_are_a_class_if_that_saves_lines(count, written):
    widths = pairwise(range(4, 5 + count))
    layers = (layer for a, b in widths for layer in (conv(a, b), norm(b), nn.ReLU()))
    _, code = recovered(nn.Sequential(*layers))
    assert code.count("nn.GroupNorm(") == written


def test_flat_layer_names_tell_the_blocks():
    settings = [(4, 4, 1), (4, 4, 3), (4, 4, 1), (4, 4, 3), (4, 4, 3)]
    model = without_names(
        export(nn.Sequential(*(unit(*each) for each in settings)), IMAGE)
    )
    names = [f"block_{each}" for each in "1_in 1_mid 1_out 2_in 2_out".split()]
    for node in model.graph.node:
        if node.op_type == "Conv":
            node.name = f"net/{names.pop(0)}_conv/BiasAdd"
    assert sizes(convert(model, IMAGE).blocks) == [3, 2]


def named_as_tensorflow(net, x):
    model = export(net, x, fresh=True)
    names = [f"net{node.name}" for node in model.graph.node]
    for node, name in zip(without_names(model).graph.node, names, strict=True):
        node.name = re.sub(r"(/\w+)$", r"/Tensordot\1", name)
    return model


def test_scopes_that_each_hold_one_layer_are_no_modules():
    def forward(a, b, c, d, x):
        x = x + b(a(x).relu())
        return x + d(c(x).relu())

    net = Apply(forward, *(nn.Linear(8, 8) for _ in range(4)))
    assert sizes(convert(named_as_tensorflow(net, TEXT), TEXT).blocks) == [2, 2]


def test_nested_scopes_are_the_tree_and_no_class_wraps_one_layer():
    def pair():
        return nn.Sequential(OrderedDict(up=nn.Linear(8, 9), down=nn.Linear(9, 8)))

    net = nn.Sequential(OrderedDict(first=pair(), act=nn.Tanh(), second=pair()))
    module = convert(named_as_tensorflow(net, TEXT), TEXT)
    assert type(module.first.up) is type(module.second.down) is nn.Linear


@pytest.mark.parametrize("kept", [r"\.2\.parts\.[01]\.", r"^[13]\.parts\.0\.0\.0\."])
def test_the_few_names_that_a_file_has_stay_and_place_their_blocks(kept):
    net = nn.Sequential(*(inverted(4, 4) for _ in range(4)))
    model = export(net, IMAGE, fresh=True)
    names = {t.name for t in model.graph.initializer if re.search(kept, t.name)}
    renamed = {t.name: str(1000 + i) for i, t in enumerate(model.graph.initializer)}
    renamed = {old: new for old, new in renamed.items() if old not in names}
    for tensor in model.graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    module = convert(without_names(model, keep_weights=True), IMAGE)
    assert names and names <= module.state_dict().keys()
    assert kernels(module.get_submodule("1")) == kernels(module.get_submodule("3")) == 5


def test_each_arm_of_an_if_is_a_module_with_blocks_of_its_own():
    def arm(a):
        blocks = "".join(
            f"""{a}h{i} = MatMul({a}x{i}, {a}u{i})  {a}r{i} = Relu({a}h{i})
            {a}m{i} = MatMul({a}r{i}, {a}d{i})  {a}x{i + 1} = Add({a}x{i}, {a}m{i})  """
            for i in range(2)
        )
        return f"{a} () => ({a}x2) {{ {a}x0 = Tanh(x)  {blocks} }}"

    names = [f"{a}{b}{i}" for a in "ab" for b in "ud" for i in range(2)]
    model = parse(
        f"""g (float[N, 4] x, bool c) => (y) {{
            y = If<then_branch = {arm("a")}, else_branch = {arm("b")}>(c) }}""",
        **{name: randn(4, 4, seed=seed) for seed, name in enumerate(names)},
    )
    feeds = [{"x": randn(3, 4), "c": torch.tensor(c).numpy()} for c in (True, False)]
    module = check(model, *feeds)
    assert type(module.then_branch) is type(module.else_branch)
    assert sizes(module.then_branch.blocks) == [2, 2]


def test_a_mixer_of_tokens_makes_a_layer_with_the_feed_forward_after_it():
    def half(size, turn):
        mlp = nn.Sequential(nn.Linear(size, 12), nn.GELU(), nn.Linear(12, size))
        norm = nn.LayerNorm(8)
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        return Apply(lambda n, f, x: x + turn(f(turn(n(x)))), norm, mlp)

    turns = {5: lambda x: x.transpose(1, 2), 8: lambda x: x}
    halves = (half(*each) for _ in range(3) for each in turns.items())
    module, code = recovered(nn.Sequential(*halves), TEXT[:, :5])
    assert sizes(module.layers) == [4, 4, 4] and "class MixerLayer" in code
    assert kernels(module.layers[0].mixer) == kernels(module.layers[0].mlp) == 2
