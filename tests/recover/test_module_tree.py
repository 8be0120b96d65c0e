"""The module tree of exported PyTorch models comes back, with its names."""

import re
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.recover.exports import (
    EXPORTERS,
    assert_same_parameters,
    convert,
    export,
    without_names,
)
from tests.support import check, code_of, parse, randn

TEXT = {0: "batch", 1: "length"}
both_exporters = pytest.mark.parametrize("exporter", EXPORTERS)


class Block(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up, self.down = nn.Linear(8, hidden), nn.Linear(hidden, 8)

    def forward(self, x, gate):
        batch, length, _ = x.shape
        h = self.up(self.norm(x)).reshape(batch, length, 2, -1).softmax(-1)
        # Every block computes the same from `gate`, as layers do from a mask.
        return x + self.down(h.reshape(batch, length, -1)) * torch.sigmoid(gate)


class Stack(nn.Module):
    def __init__(self, blocks, order=None, gates=(0,)):
        super().__init__()
        self.layers = nn.ModuleList(blocks)
        self.order, self.gates = order or range(len(blocks)), gates

    def forward(self, x):
        gates = x.sin(), x.cos()
        for step, index in enumerate(self.order):
            x = self.layers[index](x, gates[self.gates[step % len(self.gates)]])
        return x


def classes(code):
    return re.findall(r"^class (\w+)", code, re.M)


def roundtrip(net, exporter="torchscript", **options):
    model = export(net, torch.randn(2, 3, 8), exporter=exporter, axes=TEXT, **options)
    return convert(model, torch.randn(3, 5, 8)), code_of(model)


@both_exporters
def test_repeats_become_one_class_and_a_loop_with_the_original_parameters(exporter):
    net = Stack([Block() for _ in range(4)])
    module, code = roundtrip(net, exporter)
    assert_same_parameters(module, net)
    assert len(classes(code)) == 2
    assert "for _ in range(num_layers)" in code and "num_layers: int = 4" in code
    assert "for layer in self.layers:" in code
    assert "batch, length, _ = x.shape" in code
    assert code.count("sigmoid(") == 1


@both_exporters
def test_sizes_that_differ_become_constructor_arguments(exporter):
    net = Stack([Block(6), Block(10), Block(14)])
    module, code = roundtrip(net, exporter)
    assert_same_parameters(module, net)
    [name, _] = classes(code)
    assert f"{name}(n, hidden_size) for n in (6, 10, 14)" in code


@both_exporters
def test_a_block_that_is_called_again_is_one_instance(exporter):
    net = Stack([Block()], order=[0] * 5)
    module, code = roundtrip(net, exporter)
    assert_same_parameters(module, net)
    assert "for _ in range(5):" in code


@both_exporters
def test_weights_that_are_merely_equal_stay_apart(exporter):
    net = Stack([Block() for _ in range(3)])
    module, _ = roundtrip(net, exporter, fresh=True)
    assert_same_parameters(module, net)


def test_layers_that_alternate_their_arguments_share_one_loop():
    _, code = roundtrip(Stack([Block() for _ in range(8)], gates=(0, 1, 0)))
    assert "if i % 3 == 1:" in code


def test_flat_has_one_class_and_the_same_weights():
    net = Stack([Block()], order=[0] * 3)
    model = export(net, torch.randn(2, 3, 8))
    module = convert(model, torch.randn(2, 3, 8), flat=True)
    assert classes(code_of(model, flat=True)) == ["Model"]
    names = {"_".join(name.rsplit(".", 1)[0].split(".")) for name in net.state_dict()}
    assert set(dict(module.named_children())) == names


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2)),
            *(nn.Conv2d(4, 4, 1), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2)),
        )

    def forward(self, x):
        return self.features(x).softmax(-1)


def test_a_chain_is_a_sequential_whose_items_keep_their_indices():
    net, x = Features(), torch.randn(1, 3, 8, 8)
    module = convert(export(net, x), x)
    assert_same_parameters(module, net)
    wanted = [nn.Identity if type(m) is nn.Dropout else type(m) for m in net.features]
    assert type(module.features) is nn.Sequential
    assert [type(item) for item in module.features] == wanted


def test_many_sequentials_of_one_form_share_a_class():
    def stage(a, b):
        return nn.Sequential(nn.Linear(a, b), nn.LayerNorm(b), nn.ReLU())

    net = nn.Sequential(*map(stage, (8, 3, 5, 7), (3, 5, 7, 9)))
    module, code = roundtrip(net)
    assert_same_parameters(module, net)
    assert code.count("(nn.Sequential):") == code.count("nn.Linear(") == 1


def test_weight_names_alone_give_the_tree():
    net = Stack([Block() for _ in range(3)])
    x = torch.randn(2, 3, 8)
    model = without_names(export(net, x, axes=TEXT), keep_weights=True)
    module = convert(model, x)
    assert_same_parameters(module, net)
    assert len({type(layer) for layer in module.layers}) == 1


class Skipping(nn.Module):
    """Calls a module's children without calling the module."""

    def __init__(self):
        super().__init__()
        self.left, self.right = Block(), Block()
        self.gains = nn.ParameterList(nn.Parameter(torch.ones(8)) for _ in range(2))

    def forward(self, x):
        x = self.left.down(self.right.up(self.left.norm(x) * self.gains[0]))
        return self.right.down(self.left.up(self.right.norm(x) * self.gains[1]))


@both_exporters
def test_modules_that_were_never_called_stay_in_the_paths(exporter):
    net = Skipping()
    assert_same_parameters(roundtrip(net, exporter)[0], net)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(torch.tanh(self.embed(ids)))


def test_a_tied_weight_is_registered_once():
    net, ids = Tied(), torch.tensor([[1, 5, 10]])
    module = convert(export(net, ids, do_constant_folding=False), ids)
    assert sorted(tuple(t.shape) for t in module.state_dict().values()) == [
        (11,),
        (11, 8),
    ]
    assert "embed.weight" in module.state_dict()


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(8)), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return F.layer_norm(x, (8,), self.gamma, self.beta)


def test_a_layer_is_not_used_where_it_would_rename_a_parameter():
    net = nn.Sequential(nn.Linear(8, 8), Gain(), nn.Linear(8, 8), Gain())
    assert_same_parameters(roundtrip(net)[0], net)


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Conv2d(3, 4, 3, stride=2)

    def forward(self, x):
        x = self.project(x)
        return x.flatten(2).softmax(-1), x.shape[2], x.shape[3]


class Unpatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Conv2d(4, 2, 1)

    def forward(self, x, height, width):
        return self.out(x.reshape(-1, 2 * 2, height, width))


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.unpatch = Patches(), Unpatch()

    def forward(self, x):
        return self.unpatch(*self.patches(x))


def test_sizes_that_no_tensor_shows_are_returned_and_passed_as_integers():
    net = nn.Sequential(Sized(), nn.ReLU())
    model = export(net, torch.randn(1, 3, 9, 9), axes={2: "height", 3: "width"})
    convert(model, torch.randn(1, 3, 7, 12))
    code = code_of(model)
    assert "-> tuple[Tensor, int, int]" in code
    assert "x: Tensor, height: int, width: int" in code


def test_local_functions_become_classes():
    model = parse(
        """g (float[N, 4] x) => (y) { h = acme.Gate(x, a)  y = acme.Gate(h, b) }
        <domain: "acme", opset_import: ["" : 18]>
        Gate (x, w) => (y) { p = MatMul(x, w)  s = Sigmoid(p)  y = Mul(x, s) }""",
        a=randn(4, 4),
        b=randn(4, 4, seed=1),
    )
    model.opset_import.add(domain="acme", version=1)
    module = check(model, {"x": randn(3, 4)})
    assert [type(child).__name__ for child in module.children()] == ["Gate", "Gate"]
    assert classes(code_of(model)) == ["Gate", "Model"]


@pytest.mark.parametrize("order", [None, [0] * 6])
def test_repeats_are_found_with_no_names_at_all(order):
    net = Stack([Block() for _ in range(1 if order else 6)], order)
    model = without_names(export(net, torch.randn(2, 3, 8), axes=TEXT))
    module, code = convert(model, torch.randn(3, 5, 8)), code_of(model)
    assert len(classes(code)) == 2
    assert code.count("softmax(") == 1
    assert len(list(module.parameters())) == len(list(net.parameters()))


class Attend(nn.Module):
    """The first of a stack makes the position bias that all of them use."""

    def __init__(self, first, sign):
        super().__init__()
        self.table, self.sign = nn.Embedding(16, 1) if first else None, sign
        self.project = nn.Linear(8, 8)

    def forward(self, x, bias):
        if self.table is not None:
            bias = self.table(8 + bias if self.sign else 8 - bias)[..., 0]
        q = self.project(x)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=bias), bias


class Wrapped(nn.Module):
    def __init__(self, *settings):
        super().__init__()
        self.attention, self.norm = Attend(*settings), nn.LayerNorm(8)

    def forward(self, x, bias):
        x, bias = self.attention(x, bias)
        return self.norm(x), bias


class Biased(nn.Module):
    def __init__(self, sign):
        super().__init__()
        self.layers = nn.ModuleList(Wrapped(i == 0, sign) for i in range(3))

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        bias = positions - positions[:, None]
        for layer in self.layers:
            x, bias = layer(x, bias)
        return x


def test_the_stream_comes_before_a_position_bias_and_no_class_needs_a_number():
    net = nn.Sequential(OrderedDict(encoder=Biased(True), decoder=Biased(False)))
    module, code = roundtrip(net)
    assert not [name for name in classes(code) if name[-1].isdigit()]
    layers = [*module.encoder.layers, *module.decoder.layers]
    assert {type(layer.attention).__name__ for layer in layers} == {"Attention"}
    assert layers[0](torch.randn(2, 3, 8), torch.zeros(3, 3)).shape == (2, 3, 8)


class Projection(nn.Module):
    """Holds its weight as [in, out], unlike nn.Linear."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(8, 8))
        self.bias = nn.Parameter(torch.empty(8))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 8), self.weight).view(x.shape)


@both_exporters
def test_a_weight_keeps_the_layout_of_its_checkpoint(exporter):
    net = nn.Sequential(Projection(), nn.Tanh(), Projection())
    assert_same_parameters(roundtrip(net, exporter)[0], net)


def test_an_embedding_that_has_the_name_of_its_tied_head_gets_its_own():
    net, ids = Tied(), torch.tensor([[1, 5, 10]])
    net.head.bias = None
    model = export(net, ids, do_constant_folding=False)
    [table] = model.graph.initializer
    for node in model.graph.node:
        node.input[:] = ["head.weight" if n == table.name else n for n in node.input]
    table.name = "head.weight"
    assert_same_parameters(convert(model, ids), net)
    assert classes(code_of(model)) == ["Model"]


class Querying(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, positions):
        h = self.project(x + positions)
        return h.reshape(h.shape[0], -1, 2, 4).softmax(-1).flatten(2) + x


class FromZeros(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 8)
        self.layers = nn.ModuleList(Querying() for _ in range(3))

    def forward(self, x):
        positions, x = self.embed(x), torch.zeros_like(x)
        for layer in self.layers:
            x = layer(x, positions)
        return x


def test_a_first_layer_that_starts_from_zeros_is_like_the_others():
    assert len(classes(roundtrip(FromZeros())[1])) == 2


def test_an_argument_is_named_after_the_input_that_each_layer_has_its_own_of():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Block() for _ in range(2))

        def forward(self, x, first, second):
            return self.layers[1](self.layers[0](x, first), second)

    inputs = tuple(torch.randn(3, 2, 3, 8))
    model = export(Cached(), *inputs)
    renamed = {
        port.name: f"past.{i}.key" for i, port in enumerate(model.graph.input[1:])
    }
    for port in model.graph.input[1:]:
        port.name = renamed[port.name]
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    check(model, {port.name: randn(2, 3, 8) for port in model.graph.input})
    assert "def forward(self, x: Tensor, past_key: Tensor)" in code_of(model)


def test_a_split_with_no_record_lies_in_the_module_that_gets_its_parts():
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Linear(4, 4)

        def forward(self, x):
            kept, changed = x.chunk(2, dim=-1)
            return torch.cat([self.branch(changed).tanh(), kept], dim=-1)

    net, x = nn.Sequential(nn.Linear(8, 8), Halves(), Halves()), torch.randn(2, 8)
    model = export(net, x, exporter="dynamo")
    splits = [node for node in model.graph.node if node.op_type == "Split"]
    assert len(splits) == 2
    for node in splits:
        del node.metadata_props[:]
    convert(model, x)
    assert code_of(model).count("chunk(") == 1
