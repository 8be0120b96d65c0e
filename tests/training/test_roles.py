"""Learned tensors are parameters, and fixed tables are not."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import check, parse, randn

ANGLES = np.arange(32)[:, None] * 1e-4 ** (np.arange(8) / 8)
POSITIONS = np.hstack([np.sin(ANGLES), np.cos(ANGLES)])
PHASES = 2 * np.pi * np.arange(17)[:, None] * np.arange(32) / 32
FOURIER = np.vstack([np.cos(PHASES), -np.sin(PHASES)]) * np.hanning(32)
CENTRES = np.stack(np.meshgrid(*[(np.arange(15) + 0.5) / 15] * 2), -1).reshape(1, -1, 2)

# The op, its first input's shape, and the second's name and values.
TABLES = {
    "positions": ("Add", (2, 32, 16), "onnx::Add_7", POSITIONS[None]),
    "named positions": ("Add", (2, 32, 16), "encoder.pos_table", POSITIONS[None]),
    "rotary cosines": ("Mul", (2, 32, 8), "onnx::Mul_7", np.cos(ANGLES)),
    "rotary frequencies": ("Mul", (2, 8), "rotary.inv_freq", ANGLES[1]),
    "anchors": ("Add", (2, 225, 2), "onnx::Add_7", CENTRES * 15),
    "priors": ("Mul", (2, 225, 2), "712", CENTRES),
    "causal mask": ("Mul", (2, 1, 6, 6), "h.0.attn.bias", np.tri(6)[None, None]),
    "additive mask": ("Add", (2, 6, 6), "712", (np.tri(6) - 1) * 1e4),
    "Fourier kernel": ("Conv", (2, 1, 40), "stft.weight", FOURIER[:, None]),
    "Fourier matrix": ("MatMul", (2, 32), "712", FOURIER[:17].T),
    "bins": ("Conv", (2, 16, 4, 5), "dfl.weight", np.arange(16).reshape(1, 16, 1, 1)),
}


def parameters_of(op, shape, name, values):
    text = f'g (float{list(shape)} x) => (y) {{ y = {op} (x, "{name}") }}'
    model = parse(text, **{name: np.asarray(values, np.float32)})
    return [p.numel() for p in check(model, {"x": randn(*shape)}).parameters()]


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_no_parameter(kind):
    assert parameters_of(*TABLES[kind]) == []


@pytest.mark.parametrize(
    "kind", sorted(TABLES.keys() - {"rotary frequencies", "additive mask"})
)
def test_a_table_that_has_been_trained_is_one(kind):
    op, shape, name, values = TABLES[kind]
    trained = values + 0.01 * randn(*values.shape)
    assert parameters_of(op, shape, name, trained) == [values.size]


@pytest.mark.parametrize("values", [np.zeros((16, 16)), np.ones((16, 16)), np.eye(16)])
def test_an_untrained_layer_has_a_parameter(values):
    assert parameters_of("MatMul", (2, 16), "712", values) == [256]


@pytest.mark.parametrize(("table", "count"), [(POSITIONS, 0), (randn(32, 16), 1)])
def test_a_table_that_is_looked_up(table, count):
    text = "g (int64[N] ids) => (y) { y = Gather (weight, ids) }"
    model = check(parse(text, weight=table.astype("f4")), {"ids": np.array([3, 9])})
    assert len(list(model.parameters())) == count


def test_a_layer_with_dead_channels_is_no_fourier_basis():
    w = randn(16, 4, 3) * 1e-9
    w[:, 0, 1] = randn(16)
    assert parameters_of("Conv", (1, 4, 9), "712", w) == [w.size]


def clipped(nodes, bound, name="act.alpha", **others):
    text = f"g (float[N, 4] x) => (y) <float zero = {{0}}> {{ {nodes} }}"
    bounds = {name: np.array(bound, np.float32)}
    return parse(text.replace("BOUND", f'"{name}"'), **bounds, **others)


@pytest.mark.parametrize("name", ["act.alpha", "712"])
@pytest.mark.parametrize(
    ("nodes", "gradient"),
    [
        ("y = Clip(x, zero, BOUND)", 2),
        ("y = Clip(x, BOUND)", 2),
        ("low = Neg(BOUND)  y = Clip(x, low, BOUND)", 1),
    ],
)
def test_a_learned_bound_of_a_clip_trains(nodes, gradient, name):
    x = np.array([[-9, 1, 7, 8]], np.float32)
    module = check(clipped(nodes, 5.31287, name), {"x": x})
    module(torch.from_numpy(x)).sum().backward()
    assert [p.grad.item() for p in module.parameters()] == [gradient]


@pytest.mark.parametrize("bound", [6, 0.35, 1 - 1e-7, 1 - 1e-5, np.log(100), np.pi])
def test_a_typed_bound_is_fixed(bound):
    module = onnx2fx.load(clipped("y = Clip(x, zero, BOUND)", bound))
    assert not module.state_dict()


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_calibrated_bound_is_fixed(dequantize):
    nodes = """c = Clip(x, zero, BOUND)  q = QuantizeLinear(c, step)
               y = DequantizeLinear(q, step)"""
    model = clipped(nodes, 5.31287, step=np.array(0.0208348, np.float32))
    assert not list(onnx2fx.load(model, dequantize=dequantize).parameters())
