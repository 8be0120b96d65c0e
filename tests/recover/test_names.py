"""Classes, members, variables and sizes are named for their roles."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.recover.exports import convert, export, without_names
from tests.support import check, code_of, parse, randn


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body, self.side = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        return self.side(x) + self.body(x)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)

    def forward(self, x):
        return x * self.b(self.a(F.adaptive_avg_pool2d(x, 1)).relu()).sigmoid()


def convs(*kernels):
    """A negative size is that of a depthwise kernel."""
    for size in kernels:
        yield nn.Conv2d(8, 8, abs(size), padding="same", groups=8 if size < 0 else 1)
        yield nn.ReLU()


def nameless(net, x, **options):
    model = without_names(export(net, x, **options))
    return convert(model, x), code_of(model)


def instances(module, name):
    return [each for each in module.modules() if type(each).__name__ == name]


@pytest.mark.parametrize(
    ("kernels", "name", "members"),
    [
        ((3, 3), "BasicBlock", {"conv1", "conv2"}),
        ((1, 3, 1), "Bottleneck", {"conv1", "conv2", "conv3"}),
        ((1, -3, 1), "InvertedResidual", {"expand", "depthwise", "project"}),
    ],
)
def test_blocks_of_one_kind_have_one_set_of_names(kernels, name, members):
    sides = [nn.Conv2d(8, 8, 1), None, None]
    blocks = [Residual(*convs(*kernels), shortcut=side) for side in sides]
    net = nn.Sequential(nn.Conv2d(3, 8, 3), *blocks, nn.Flatten(), nn.Linear(32, 2))
    module, _ = nameless(net, torch.randn(1, 3, 4, 4))
    found = [dict(block.named_children()) for block in instances(module, name)]
    assert len(found) == 3 and isinstance(found[0]["shortcut"], nn.Conv2d)
    assert all(each.keys() - {"shortcut"} == members for each in found)
    assert module.head.out_features == 2


def test_units_share_a_class_whatever_their_kernels_roles():
    def unit(size):
        conv, activation = convs(size)
        return nn.Sequential(conv, nn.InstanceNorm2d(8, affine=True), activation)

    branches = (Residual(unit(1), unit(-3), unit(1)) for _ in range(2))
    model = export(nn.Sequential(unit(3), *branches), x := torch.randn(1, 8, 4, 4))
    for number, tensor in enumerate(model.graph.initializer):
        for node in model.graph.node:
            node.input[:] = [
                f"val_{number}" if n == tensor.name else n for n in node.input
            ]
        tensor.name = f"val_{number}"
    for node in model.graph.node:  # the unit is a module, and its layers have no names
        scope = re.sub(r"/[^/]*/[^/]*$", "", node.name) if "body" in node.name else None
        node.name = f"{scope}/{node.op_type}" if scope else node.name
    keys = [*convert(model, x).state_dict()]
    assert sum(key.endswith(".conv.weight") for key in keys) == 6


class Parallel(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.convs = nn.ModuleList(conv(6, 2, n, padding="same") for n in (1, 3, 5))

    def forward(self, x):
        return torch.cat([conv(x).relu() for conv in self.convs], dim=1)


@pytest.mark.parametrize(
    ("conv", "shape", "name"),
    [(nn.Conv2d, (5, 5), "InceptionBlock"), (nn.Conv1d, (5,), "ParallelConvs")],
)
def test_only_a_block_on_images_is_named_after_inception(conv, shape, name):
    net = nn.Sequential(Parallel(conv), Parallel(conv), conv(6, 1, 1))
    module, _ = nameless(net, torch.randn(1, 6, *shape))
    assert len(instances(module, name)) == 2


class Atrous(Parallel):
    def forward(self, x):
        pooled = F.interpolate(F.adaptive_avg_pool2d(x, 1), x.shape[2:])
        return torch.cat([super().forward(x), pooled], dim=1)


def test_a_whole_network_and_its_pyramid_are_no_upsampling_blocks():
    class Segmenter(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Conv2d(6, 6, 1) for _ in range(12)))
            self.head = nn.Sequential(Atrous(nn.Conv2d), nn.Conv2d(12, 2, 1))

        def forward(self, x):
            return F.interpolate(self.head(self.body(x)), scale_factor=2)

    x = torch.randn(1, 6, 4, 4)
    module = convert(export(nn.Sequential(Segmenter()), x), x)
    assert instances(module, "Network") and instances(module, "SpatialPyramidPooling")


def test_a_layer_with_a_convolution_in_the_place_of_attention():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(8, 8, 3, padding=1, groups=8)
            self.up, self.down = nn.Linear(8, 9), nn.Linear(9, 8)

        def forward(self, x):
            x = x + self.conv(x.transpose(1, 2)).transpose(1, 2)
            return x + self.down(self.up(x).relu())

    x = torch.randn(1, 5, 8)
    module = convert(export(nn.Sequential(Layer(), Layer()), x), x)
    assert len(instances(module, "MixerLayer")) == 2


def test_no_variable_is_named_after_an_exporters_own_output():
    text = """g (float[2] x) => (float[2] "onnx::Conv_14", float[2] y) {
        "onnx::Conv_14" = Relu (x)  y = Sin ("onnx::Conv_14") }"""
    assert "onnx_conv" not in code_of(parse(text))


def test_a_gate():
    blocks = (Residual(*convs(3), Gate(), *convs(3)) for _ in range(2))
    module, _ = nameless(nn.Sequential(*blocks), torch.randn(1, 8, 4, 4))
    gates = instances(module, "SqueezeExcite")
    assert [(g.squeeze.out_channels, g.excite.out_channels) for g in gates] == [
        (2, 8)
    ] * 2


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        v, k, q = (
            each(x).reshape(len(x), x.shape[1], 2, 4).transpose(1, 2)
            for each in (self.a, self.b, self.c)
        )
        y = F.scaled_dot_product_attention(q, k, v)
        return self.d(y.transpose(1, 2).flatten(2))


def test_a_transformer_and_the_length_of_its_sequence():
    def layer():
        yield Residual(nn.LayerNorm(8), Attention())
        yield Residual(nn.LayerNorm(8), nn.Linear(8, 9), nn.GELU(), nn.Linear(9, 8))

    net = nn.Sequential(*layer(), *layer())
    module, code = nameless(net, torch.randn(2, 3, 8), axes={1: "unk__7"})
    assert len(instances(module, "TransformerLayer")) == 2
    attention = instances(module, "SelfAttention")[0]
    for ours, theirs in zip(["value", "key", "query", "output"], "abcd", strict=True):
        wanted = getattr(net[0].body[1], theirs).weight
        assert torch.equal(getattr(attention, ours).weight, wanted)
    assert "input0: float32[2, length, 8]" in code and "unk__" not in code


def test_a_length_is_neither_batch_nor_channels():
    text = """g (float[unk__1, unk__2, 4] x) => (y) {
        t = Transpose <perm = [0, 2, 1]> (x)  c = Conv (t, w)
        u = Transpose <perm = [2, 0, 1]> (c)  r = Softmax <axis = 0> (u)
        n = Shape <end = 1> (r)  f = Cast <to = 1> (n)
        a = Mul (r, f)  y = Add (a, f) }"""
    model = parse(text, w=randn(5, 4, 3))
    check(model, {"x": randn(2, 6, 4)})
    code = code_of(model)
    assert re.search(r"\blength = \w+\.shape", code) and "[batch, length, 4]" in code


def test_two_sizes_share_no_name_in_the_docstring():
    text = """g (float[None, 2] a, float[None, 2] b) => (y) {
        y = Concat <axis = 0> (a, b) }"""
    code = code_of(parse(text))
    assert "a: float32[batch, 2]" in code and "b: float32[?, 2]" in code


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(2, 2, 3, 2, 1) for _ in range(3))
        self.mix = nn.Conv2d(2, 2, 1)

    def forward(self, x):
        a = self.down[0](x)
        b = self.down[1](a)
        y = F.interpolate(self.mix(self.down[2](b)), scale_factor=2) * b
        return torch.cat([F.interpolate(y, scale_factor=2), a], 1)


def test_feature_maps_are_named_by_their_resolution():
    model = export(Pyramid(), x := torch.randn(1, 2, 16, 16))
    convert(model, x)
    assert "c1 = self.down[0](input0)\n        c2 = self.down[1](c1)" in code_of(model)


def test_outputs_name_their_variables_inside_classes():
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return (y := self.a(x).relu()), self.b(y).relu()

    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(x)[::-1]

    names = ["Relu_7", "boxes_8"]
    code = code_of(export(Outer(), torch.randn(1, 4), output_names=names))
    assert "boxes_8 = F.relu(self.a(" in code and "boxes_8, x = self.inner(" in code


@pytest.mark.parametrize(
    ("steps", "values", "name"),
    [
        ("a = Mul (x, c)  y = Cos (a)", 1e4 ** -np.linspace(0, 1, 80), "inv_freq"),
        ("y = Mul (x, c)", np.repeat([8, 16], [64, 16]), "strides"),
        ("y = Add (x, c)", np.stack(np.divmod(np.arange(80), 8)) + 0.5, "anchors"),
    ],
)
def test_fixed_tables(steps, values, name):
    steps = steps.replace(" c)", " val_1)")
    model = parse(
        f"g (float[N, 2, 80] x) => (y) {{ {steps} }}", val_1=values.astype("f4")
    )
    assert [*check(model, {"x": randn(1, 2, 80)}).state_dict()] == [name]


def test_a_keras_layer_keeps_the_name_that_its_author_gave():
    text = "g (float[N, 4] x) => (y, z) { h = MatMul (x, val_1)  r = Relu (h) "
    text += "y = MatMul (r, val_2)  z = MatMul (r, val_3) }"
    model = parse(text, **{f"val_{i}": randn(4, 4, seed=i) for i in (1, 2, 3)})
    for node, name in zip(
        model.graph.node, ["dense", "re_lu", "z_mean", "forward"], strict=True
    ):
        node.name = f"model/{name}/{node.op_type}"
    names = dict(check(model, {"x": randn(1, 4)}).named_children())
    assert {"z_mean", "forward_"} < names.keys() and "dense" not in names


def test_names_that_are_made_from_the_files_names_are_identifiers():
    text = """g (float[4, 2] "a-b()") => ("Class", "If:0") {
        j = Constant <value_int = 2> ()
        p = Exp ("a-b()")  q = Tanh ("a-b()")  r = Gather ("a-b()", j)
        s = Mul (p, q)  t = Mul (s, r)  u = Add (t, r)  v = Sub (u, p)
        "Class" = Sub (v, q)  "If:0" = Neg ("Class") }"""
    model = parse(text)
    check(model, {"a-b()": randn(4, 2)})
    assert "class_ = " in code_of(model) and "a_b_2 = a_b[2]" in code_of(model)
