import math

import numpy as np
import pytest

from tests.passes.support import build, calls, find, randn

FEEDS = {"x": randn(3, 7) * 4}
NUMBERS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "root": 2**0.5,
    "inverse": 0.70710677,
    "weight": 0.044715,
    "scale": 0.7978846,
}
ERF = "a = Div(x, root) e = Erf(a) g = Add(e, one) "
TANH = "d = Mul(c, weight) s = Add(x, d) t = Mul(s, scale) e = Tanh(t) g = Add(one, e) "
RELU6 = "a = Add(x, three) g = Clip(a, zero, six) "
# Each names the constant that makes it another function.
SPELLINGS = [
    ("gelu", "root", ERF + "p = Mul(x, g) y = Mul(p, half)"),
    ("gelu", "half", ERF + "p = Mul(half, x) y = Mul(g, p)"),
    ("gelu", "one", ERF + "p = Mul(g, half) y = Mul(x, p)"),
    ("gelu", "two", ERF + "p = Mul(x, g) y = Div(p, two)"),
    (
        "gelu",
        "inverse",
        "a = Mul(inverse, x) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)",
    ),
    ("gelu", "weight", "c = Pow(x, three) " + TANH + "p = Mul(x, half) y = Mul(p, g)"),
    (
        "gelu",
        "scale",
        "b = Mul(x, x) c = Mul(x, b) " + TANH + "p = Mul(x, g) y = Mul(half, p)",
    ),
    ("silu", "one", "a = Mul(x, one) s = Sigmoid(a) y = Mul(s, x)"),
    ("mish", "one", "a = Mul(x, one) s = Softplus(a) t = Tanh(s) y = Mul(x, t)"),
    ("relu6", "six", "y = Clip(x, zero, six)"),
    ("relu6", "six", "r = Relu(x) y = Min(r, six)"),
    ("relu", "zero", "y = Max(x, zero)"),
    ("hardsigmoid", "three", RELU6 + "y = Div(g, six)"),
    ("hardswish", "three", RELU6 + "p = Mul(x, g) y = Div(p, six)"),
    ("hardswish", "three", RELU6 + "p = Div(g, six) y = Mul(p, x)"),
]


@pytest.mark.parametrize(("name", "_", "body"), SPELLINGS)
def test_fuses(name, _, body):
    assert calls(build("float[N, 7] x", body, **NUMBERS), FEEDS) == {name: 1}


@pytest.mark.parametrize(("name", "constant", "body"), SPELLINGS)
def test_declines_another_constant(name, constant, body):
    numbers = {**NUMBERS, constant: NUMBERS[constant] + 0.001}
    assert name not in calls(build("float[N, 7] x", body, **numbers), FEEDS)


def test_declines_when_an_intermediate_escapes():
    model = build("float[N, 7] x", "s = Sigmoid(x) y = Mul(x, s)", "y, s")
    assert calls(model, FEEDS) == {"sigmoid": 1, "mul": 1}


def test_tolerance_follows_the_dtype():
    def fuses(dtype, text):
        numbers = {n: np.float16(v).astype(dtype) for n, v in NUMBERS.items()}
        return bool(find(build(f"{text}[3] x", SPELLINGS[0][2], **numbers), "gelu"))

    assert fuses(np.float16, "float16")
    assert not fuses(np.float32, "float")


def test_integers_are_left_alone():
    model = build("int64[3] x", "y = Clip(x, low, high)", low=0, high=6)
    assert calls(model, {"x": np.array([-1, 3, 9])}) == {"clamp": 1}


@pytest.mark.parametrize(("axis", "fused"), [([1], True), ([0], False)])
def test_log_softmax(axis, fused):
    body = """m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, axis)
        l = Log(s) y = Sub(d, l)"""
    model = build("float[N, 7] x", body, last=[1], axis=axis)
    assert (calls(model, FEEDS) == {"log_softmax": 1}) == fused


@pytest.mark.parametrize(("half", "fused"), [(0.5, True), (0.6, False)])
def test_gelu_by_erfc(half, fused):
    body = "n = Neg(x) s = Mul(n, r) e = Erfc(s) a = Mul(h, x) y = Mul(a, e)"
    model, x = build("float[4] x", body, h=half, r=math.sqrt(0.5)), randn(4)
    wanted = np.float32([half * v * math.erfc(-v / math.sqrt(2)) for v in x])
    assert ("gelu" in calls(model, {"x": x}, expected=[[wanted]])) == fused
