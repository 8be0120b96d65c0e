"""Blocks that differ by an optional step or a count are one class."""

import re
from itertools import pairwise

import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from torch import nn

from benchmarks.synthetic import unrolled_rnn
from onnx2fx import pipeline
from onnx2fx.ir.run import runnable
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate
from onnx2fx.reader import read
from tests.recover.exports import assert_same_parameters, convert, export
from tests.recover.random_models import RandomModel
from tests.support import arguments, assert_same, check, code_of, randn, run_onnxruntime


def converted(*blocks, channels=4):
    net, x = nn.Sequential(*blocks), torch.randn(2, channels, 6, 6)
    model = export(net, x, axes={0: "batch"})
    assert_same_parameters(convert(model, x), net)
    code = code_of(model)
    return code, len(re.findall(r"^class ", code, re.M)) - 1


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, residual=True, last=F.relu):
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 1)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1)
        projects = residual and inputs != outputs
        self.downsample = nn.Conv2d(inputs, outputs, 1) if projects else nn.Identity()
        self.residual, self.last = residual, last

    def forward(self, x):
        h = self.second(F.relu(self.first(x)))
        return self.last(h + self.downsample(x) if self.residual else h)


def test_a_residual_sum_is_a_flag():
    code, classes = converted(
        Bottleneck(4, 4), Bottleneck(4, 4, False), Bottleneck(4, 4)
    )
    assert classes == 1
    assert "residual: bool = True" in code and "residual=False" in code


def test_a_flag_that_follows_from_the_sizes_is_no_argument():
    code, classes = converted(Bottleneck(4, 4), Bottleneck(4, 6), Bottleneck(6, 8))
    assert classes == 1
    assert "bool" not in code
    assert re.search(r"if in_channels != out_channels\s+else nn.Identity", code)


class Separable(nn.Module):
    def __init__(self, inputs, outputs, first=True, depthwise=False):
        super().__init__()
        self.mix = nn.Conv2d(inputs, inputs, 3, padding=1, groups=inputs)
        self.a, self.b = nn.Conv2d(inputs, inputs, 1), nn.Conv2d(inputs, outputs, 1)
        self.first = F.relu if first else nn.Identity()
        self.mix = self.mix if depthwise else nn.Identity()

    def forward(self, x):
        return self.b(self.mix(self.a(self.first(x))) + x)


def test_an_optional_first_step_is_one_line():
    code, _ = converted(Separable(4, 4), Separable(4, 4, False), Separable(4, 4))
    assert "h = F.relu(x) if self.activation else x\n" in code


def test_an_optional_layers_groups_follow_its_width():
    code, classes = converted(Separable(4, 6), Separable(6, 8, depthwise=True))
    assert classes == 1 and "groups=in_channels" in code


class Wrapper(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return self.body(x).sin()


def test_padding_follows_dilation():
    blocks = (Wrapper(nn.Conv2d(4, 4, 3, padding=n, dilation=n)) for n in (1, 2, 3))
    assert "padding=dilation" in converted(*blocks)[0]


def test_an_inner_blocks_hidden_width_is_not_the_outer_ones_output():
    def block(*sizes):
        first, second = (nn.Conv2d(a, b, 1) for a, b in pairwise(sizes))
        return Wrapper(Wrapper(first, nn.ReLU(), second), nn.Tanh())

    code, _ = converted(block(4, 7, 5), block(5, 13, 9))
    assert ", 5, 7)" in code and "(5, 9, 13)" in code


def test_one_optional_layer_gives_no_ratio_by_chance():
    class Layer(nn.Module):
        def __init__(self, inputs, normed):
            super().__init__()
            self.conv = nn.Conv2d(inputs, 8, 1)
            self.norm = nn.GroupNorm(2, 8) if normed else nn.Identity()

        def forward(self, x):
            return self.norm(self.conv(x)).relu()

    code, _ = converted(Layer(4, True), Layer(8, False), Layer(8, False))
    assert "nn.GroupNorm(2, 8) if" in code


def test_steps_that_compete_for_one_place_make_two_classes():
    _, classes = converted(Bottleneck(4, 4), Bottleneck(4, 4, last=F.silu))
    assert classes == 2


class SplitBlock(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.m = nn.ModuleList(Bottleneck(2, 2) for _ in range(depth))
        self.out = nn.Conv2d(2 * (2 + depth), 4, 1)

    def forward(self, x):
        parts = list(x.chunk(2, 1))
        parts.extend(layer(parts[-1]) for layer in self.m)
        return self.out(torch.cat(parts, 1))


def test_a_count_of_joined_results_is_an_argument():
    code, classes = converted(SplitBlock(1), SplitBlock(2), SplitBlock(1))
    assert classes == 2
    assert "depth=2" in code and ".append(" in code


class DenseLayer(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, 2, 1)

    def forward(self, features):
        return self.conv(torch.cat(features, 1).relu())


class DenseBlock(nn.ModuleDict):
    def __init__(self, channels, depth):
        layers = (DenseLayer(channels + 2 * i) for i in range(depth))
        super().__init__({f"unit{i}": layer for i, layer in enumerate(layers, 1)})

    def forward(self, x):
        features = [x]
        for layer in self.values():
            features.append(layer(features))
        return torch.cat(features, 1)


def test_dense_layers_are_one_class_that_takes_a_list():
    code, classes = converted(DenseBlock(4, 4), DenseBlock(12, 11))
    assert classes == 2
    assert "features: list[Tensor]" in code and 'f"unit{i + 1}"' in code


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Conv2d(4, 3, 1) for _ in range(3))

    def forward(self, x):
        levels = x, F.max_pool2d(x, 2), F.max_pool2d(x, 3)
        pairs = zip(self.heads, levels, strict=True)
        return torch.cat([head(level).relu().flatten(2) for head, level in pairs], 2)


def test_parallel_branches_are_a_comprehension():
    code, _ = converted(Heads())
    assert "in zip(" in code and "heads[1]" not in code


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gate = nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 1)

    def forward(self, x, h, c):
        c = c * self.gate(h).cos() + x
        return self.fc(c).sin(), c


class Unrolled(nn.Module):
    def __init__(self, shared, steps=6):
        super().__init__()
        self.cell = Cell() if shared else nn.ModuleList(Cell() for _ in range(6))
        self.shared, self.steps = shared, steps

    def forward(self, x):
        h, c, outputs = x.mean(2), x.amax(2), []
        for t in range(self.steps):
            h, c = (self.cell if self.shared else self.cell[t])(x[:, :, t], h, c)
            outputs.append(h)
        return torch.stack(outputs) + c


@pytest.mark.parametrize("shared", [True, False])
def test_an_unrolled_recurrence_is_rolled_back(shared):
    code, _ = converted(Unrolled(shared))
    assert len(re.findall(r"(\.cell|layer)(\[\d\])?\(", code)) == 1
    assert ".append(" in code


def test_a_cell_with_no_names_is_found_by_its_shared_weights():
    model = unrolled_rnn(8)
    check(model, {"x0": randn(2, 8, 8), "x1": randn(2, 8)}, atol=1e-4)
    assert code_of(model).count("tanh") == 1


def test_a_recurrence_over_a_part_of_a_tensor_is_still_right():
    converted(Unrolled(shared=True, steps=4))


def test_each_branch_of_an_if_is_an_instance_of_one_class():
    maker = VariedModel(0, naming="calls", chaos=0)
    template = [("mlp", "mlp"), ("norm", "norm"), ("sum", "residual")]
    maker.template = lambda depth: template
    code = code_of(maker.around(maker.branches_step))
    assert re.search(r"then_branch = (\w+)\(.*\n.*else_branch = \1\(", code)


class VariedModel(RandomModel):
    """Each block leaves out other steps. There are lists, bodies and layouts too."""

    def __init__(self, seed, **overrides):
        super().__init__(seed)
        self.naming = self.random.choice(["calls", "calls", "metadata", "none"])
        self.chaos, self.varies = self.random.choice([0, 0, 0, 0.02]), not overrides
        vars(self).update(overrides)

    def around(self, step):
        inputs = [helper.make_tensor_value_info(n, 1, ["N", "L", 4]) for n in "xy"]
        output = onnx.ValueInfoProto(name=step("x", ["net"], 3))
        graph = helper.make_graph(
            self.nodes, "g", inputs, [output], self.initializers.values()
        )
        opsets = [helper.make_opsetid("", 18)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def template(self, depth):
        kinds = ["mlp", "norm", "dense", "leaky", "residual", "residual", "transposed"]
        kinds += ["growing", "chained", "parallel", "branches", "loop"] * (depth == 2)
        steps = ["dense", *self.random.choices(kinds, k=self.random.randint(1, 4))]
        return [(f"{kind}{i}", kind) for i, kind in enumerate(steps)]

    def block(self, template, x, scope, hidden):
        kept = [
            s for s in template[1:] if not self.varies or self.random.random() < 0.8
        ]
        return super().block([template[0], *kept], x, scope, hidden)

    def is_odd(self):
        return False

    def dense_step(self, x, scope, _):
        return self.linear(x, scope, self.width, self.width)

    def transposed_step(self, x, scope, _):
        x = self.node(
            "Tanh", [self.node("Transpose", [x], scope, perm=[2, 0, 1])], scope
        )
        return self.node("Transpose", [x], scope, perm=[1, 2, 0])

    def item(self, x, scope, index, inputs=1):
        inner = [*scope, f"m.{index}"]
        x = self.linear(x, [*inner, "fc"], inputs * self.width, self.width)
        return self.node("Tanh", [x], inner)

    def joined(self, parts, scope):
        x = self.node("Concat", parts, scope, axis=2)
        return self.linear(x, [*scope, "out"], len(parts) * self.width, self.width)

    def growing_step(self, x, scope, _):
        parts = [x]
        for index in range(self.random.randint(1, 5)):
            x = self.node("Concat", parts, [*scope, f"m.{index}"], axis=2)
            parts.append(self.item(x, scope, index, len(parts)))
        return self.joined(parts, scope)

    def chained_step(self, x, scope, _):
        parts = [x]
        for index in range(self.random.randint(1, 4)):
            parts.append(self.item(parts[-1], scope, index))
        return self.joined(parts, scope)

    def parallel_step(self, x, scope, _):
        inputs = [self.random.choice([x, "x", "y"]) for _ in range(3)]
        results = (self.item(each, scope, i) for i, each in enumerate(inputs))
        return self.joined([self.node("Neg", [y], scope) for y in results], scope)

    def body(self, x, scope, hidden, template):
        outer, self.nodes = self.nodes, []
        result = onnx.ValueInfoProto(name=self.block(template, x, scope, hidden))
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, scope[-1], [], [result])

    def branches_step(self, x, scope, hidden):
        total = self.node("ReduceSum", ["y"], scope, keepdims=0)
        positive = self.node(
            "Greater", [total, self.node("Neg", [total], scope)], scope
        )
        template, known = self.template(1), [*self.values]
        names = "then_branch", "else_branch"
        bodies = {n: self.body(x, [*scope, n], hidden, template) for n in names}
        self.values = known
        return self.node("If", [positive], scope, **bodies)

    def loop_step(self, x, scope, hidden):
        names, known = (
            [f"p{self.random.getrandbits(48)}" for _ in range(3)],
            [*self.values],
        )
        body = self.body(names[2], [*scope, "cell"], hidden, self.template(1))
        ports = zip(names, (7, 9, 1), ([], [], None), strict=True)
        body.input.extend(helper.make_tensor_value_info(*port) for port in ports)
        body.output.insert(0, body.input[1])
        self.values = known
        return self.node("Loop", [self.constant(2), "", x], scope, body=body)


@given(seed=st.integers(0, 2**24))
@settings(phases=["generate"])  # a smaller seed is no smaller a model
def test_flags_loops_bodies_and_layouts_never_change_a_result(seed):
    """Of the printed file, and of the intermediate form after each kind of pass."""
    maker = VariedModel(seed)
    model, feeds = maker.build(), maker.feeds(2, 3)
    inputs, expected = arguments(model, feeds), run_onnxruntime(model, feeds)

    @torch.no_grad()
    def run(name, program):
        if name in ("lower", "outline", "roll_loops", "return_tuples_whole"):
            assert_same(runnable(program)(*inputs), expected, atol=1e-4)

    translation = pipeline.translate(read(model), "model.onnx", Options(), dump=run)
    with torch.no_grad():
        assert_same(
            instantiate(translation.code, translation.tensors)(*inputs),
            expected,
            atol=1e-4,
        )


class WindowAttention(nn.Module):
    def __init__(self, size, features, shift):
        super().__init__()
        self.size, self.shift = size, shift
        self.qkv = nn.Linear(features, 3 * features)
        self.proj = nn.Linear(features, features)
        self.offsets = nn.Parameter(torch.zeros(1, 2, 9, 9))

    def forward(self, x):
        batch, n, c = x.shape[0], self.size // 3, self.proj.in_features
        x = x.roll((-1, -1), (1, 2)) if self.shift else x
        x = x.reshape(batch, n, 3, n, 3, c).transpose(2, 3)
        x = self.qkv(x.reshape(batch * (n * n), 9, c)).reshape(-1, 9, 3, 2, c // 2)
        q, k, v = x.permute(2, 0, 3, 1, 4).unbind()
        scores = q @ k.transpose(2, 3) / 2 + self.offsets
        if self.shift:
            regions = x.new_zeros(n * n, 9)
            regions[n - 1 :: n, 2::3] = 1
            mask = (regions[:, None] != regions[:, :, None]) * -100.0
            scores = scores.reshape(batch, n * n, 2, 9, 9) + mask[None, :, None]
            scores = scores.reshape(-1, 2, 9, 9)
        x = self.proj((scores.softmax(-1) @ v).transpose(1, 2).reshape(-1, 9, c))
        x = x.reshape(batch, n, n, 3, 3, c).transpose(2, 3)
        x = x.reshape(batch, self.size, self.size, c)
        return x.roll((1, 1), (1, 2)) if self.shift else x


class Subsample(nn.Module):
    def forward(self, x):
        return x[:, ::2, ::2]


def test_shifted_windows_are_a_flag_and_their_number_follows_from_the_input():
    first = (WindowAttention(12, 8, shift) for shift in (0, 1, 0, 1))
    second = (WindowAttention(6, 8, shift) for shift in (0, 1))
    net, x = nn.Sequential(*first, Subsample(), *second), torch.randn(2, 12, 12, 8)
    model = export(net, x, axes={0: "batch"})
    module, code = convert(model, x), code_of(model)
    assert code.count("scaled_dot_product_attention(") == 1
    assert code.count("self.shifted = ") == 1 and code.count(" // 3\n") == 2
    assert [len(mask) for mask in module.buffers()] == [16, 16, 4]
