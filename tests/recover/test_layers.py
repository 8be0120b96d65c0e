"""Stored weights become real layers; other tensors buffers or literals."""

import numpy as np
import pytest
from torch import nn

from tests.support import check, code_of, parse, randn, single

CHANNELS = np.abs(randn(4)) + 0.5
LAYERS = {
    nn.Conv1d: ("Conv", randn(2, 4, 5), randn(6, 2, 3), {"group": 2}),
    nn.Conv2d: ("Conv", randn(2, 4, 5, 5), randn(3, 4, 3, 1), randn(3), {}),
    nn.Conv3d: ("Conv", randn(1, 4, 3, 3, 3), randn(2, 4, 2, 2, 2), {}),
    nn.ConvTranspose2d: (
        "ConvTranspose",
        randn(1, 4, 3, 3),
        randn(4, 3, 2, 2),
        {"group": 2},
    ),
    nn.Linear: ("Gemm", randn(2, 4), randn(4, 3), randn(3), {}),
    nn.BatchNorm1d: ("BatchNormalization", randn(3, 4), *[CHANNELS] * 4, {}),
    nn.BatchNorm2d: ("BatchNormalization", randn(2, 4, 3, 3), *[CHANNELS] * 4, {}),
    nn.InstanceNorm2d: (
        "InstanceNormalization",
        randn(2, 4, 3, 3),
        CHANNELS,
        CHANNELS,
        {},
    ),
    nn.LayerNorm: ("LayerNormalization", randn(2, 3, 4), randn(3, 4), {"axis": 1}),
    nn.PReLU: ("PRelu", randn(2, 4, 3, 3), randn(4, 1, 1), {}),
}


def with_constant_nodes(model):
    graph = model.graph
    for tensor in graph.initializer:
        node = graph.node.add(op_type="Constant", output=[tensor.name])
        node.attribute.add(name="value", type=4, t=tensor)
    graph.ClearField("initializer")
    return model


@pytest.mark.parametrize("cls", LAYERS, ids=lambda cls: cls.__name__)
@pytest.mark.parametrize("store", [lambda model: model, with_constant_nodes])
def test_stored_weights_make_a_layer(cls, store):
    op, *inputs, attributes = LAYERS[cls]
    model, feeds = single(op, *inputs, fixed=range(1, 5), **attributes)
    assert [type(child) for child in check(store(model), feeds).children()] == [cls]


@pytest.mark.parametrize("cls", LAYERS, ids=lambda cls: cls.__name__)
def test_computed_weights_stay_functional(cls):
    op, *inputs, attributes = LAYERS[cls]
    model, feeds = single(op, *inputs, **attributes)
    assert not list(check(model, feeds).children())


def test_a_look_up_is_an_embedding_that_still_takes_negative_indices():
    model, feeds = single(
        "Gather", randn(7, 3), np.array([[0, -1], [6, -7]]), fixed=[0]
    )
    assert [type(child) for child in check(model, feeds).children()] == [nn.Embedding]


def test_learned_tensors_are_parameters_tables_buffers_and_small_ones_literals():
    model = parse(
        """g (float[N, 2, 6] x) => (y) {
            two = Constant <value = float {2}> ()
            pair = Constant <value = float[2, 1] {0.1, -3}> ()
            a = Add(x, token)  b = Mul(a, grid)  c = Div(b, two)  y = Mul(c, pair)
        }""",
        token=randn(1, 1, 6),
        grid=np.arange(6, dtype=np.float32),
    )
    module = check(model, {"x": randn(3, 2, 6)})
    assert list(dict(module.named_parameters())) == ["token"]
    assert list(dict(module.named_buffers())) == ["grid"]
    assert "/ 2" in code_of(model)
    assert "[[0.1], [-3.0]]" in code_of(model)
