"""Runs of a list's items become slices and loops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.recover.exports import EXPORTERS, assert_same_parameters, convert, export
from tests.support import code_of


class Listed(nn.Module):
    def __init__(self, forward, count=4):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4 + i, 5 + i) for i in range(count))
        self.run = forward

    def forward(self, x):
        return self.run(self.layers, x)


def printed(net, exporter="torchscript"):
    model = export(net, torch.randn(2, 3, 4), exporter=exporter, axes={0: "batch"})
    module = convert(model, torch.randn(5, 3, 4))
    assert_same_parameters(module, net)
    return module, code_of(model)


def tapped(*taps):
    def forward(layers, x):
        found = []
        for index, layer in enumerate(layers):
            x = layer(x)
            found += [x] * (index in taps)
        return torch.cat(found, dim=-1)

    return forward


def followed_by(*steps):
    def forward(layers, x):
        for layer, step in zip(layers, steps, strict=True):
            x = step(layer(x))
        return x

    return forward


def nothing(x):
    return x


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_the_layers_between_two_taps_are_a_slice(exporter):
    module, code = printed(Listed(tapped(2, 4, 7), count=8), exporter)
    for part in ("[:3](", "[3:5](", "[5:]("):
        assert f"self.layers{part}" in code
    assert "for " not in code.partition("def forward")[2].partition("def load")[0]
    x = torch.randn(2, 3, 4)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    for other in (compiled, torch.export.export(module, (x,)).module()):
        torch.testing.assert_close(other(x), module(x))


class Tapping(nn.ModuleList):
    def forward(self, x):
        return tapped(3, 7)(self, x)


@pytest.mark.parametrize("middle", [nn.Dropout, nn.Tanh])
def test_a_list_with_a_class_of_its_own_loops_between_its_taps(middle):
    layers = [middle() if i % 4 == 1 else nn.Linear(4, 4) for i in range(8)]
    module, code = printed(nn.Sequential(Tapping(layers), nn.Linear(8, 2)))
    assert "in list(self)[:4]:" in code and "in list(self)[4:]:" in code
    x = torch.randn(2, 3, 4)
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), module(x))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("order", ["abbb", "abaa", "aaab", "abab", "abcccc", "ababab"])
def test_a_list_that_has_one_layer_several_times(order, exporter):
    layers = {name: nn.Linear(4, 4) for name in order}
    net = Listed(tapped(len(order) - 1), count=0)
    net.layers += [layers[name] for name in order]
    convert(export(net, x := torch.randn(2, 4), exporter=exporter), x)


def test_a_slice_runs_the_places_of_items_that_the_file_lost():
    net = Listed(tapped(3, 7), count=0)
    for _ in range(2):
        net.layers += [nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 4)]
    module, code = printed(net)
    assert "self.layers[:4](" in code and "self.layers[4:](" in code
    assert isinstance(module.layers[1], nn.Identity)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(("last", "items"), [(F.relu, ""), (nothing, "[:-1]")])
def test_layers_with_one_activation_are_a_loop(exporter, last, items):
    _, code = printed(Listed(followed_by(*[F.relu] * 3, last)), exporter)
    assert f"for layer in self.layers{items}:" in code
    assert code.count("relu(") == 1


@pytest.mark.parametrize(
    "steps",
    [
        [F.relu, torch.tanh, F.relu, F.relu],
        [F.relu, F.relu, nothing, F.relu],
        [lambda x, n=n: x.clamp(max=n) for n in (1, 1, 2, 1)],
    ],
)
def test_layers_whose_steps_differ_stay_unrolled(steps):
    assert "in self.layers" not in printed(Listed(followed_by(*steps)))[1]


def test_a_layer_whose_result_is_read_again_stays_unrolled():
    def forward(layers, x):
        first = x = F.relu(layers[0](x))
        for layer in layers[1:]:
            x = F.relu(layer(x))
        return torch.cat([first, x], dim=-1)

    assert "in self.layers" not in printed(Listed(forward))[1]
