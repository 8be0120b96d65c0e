"""What can be seen to be unable to run is refused, and what is evident converts."""

import numpy as np
import pytest

import onnx2fx
from onnx2fx import pipeline
from onnx2fx.options import Options
from onnx2fx.reader import read
from tests.support import check, parse, randn

CONSTANTS = {
    "nine": [9],
    "flat": [-1, -1],
    "keep": [0, 4],
    "ten": [5, 2],
    "two": [2, 2],
}


def graph(inputs, body, opset=18):
    constants = {name: np.array(v) for name, v in CONSTANTS.items() if name in body}
    return parse(f"g ({inputs}) => (y) {{ {body} }}", opset, **constants)


@pytest.mark.parametrize(
    ("inputs", "call", "reason"),
    [
        ("float[N,3] a, float[4] b", "Add(a, b)", r"broadcast \[N, 3\] and \[4\]"),
        ("bool[2] c, float[3] a", "Where(c, a, a)", "can't broadcast"),
        ("float[N,3] a, float[4,2] b", "MatMul(a, b)", "can't multiply"),
        ("float[2,1,3] a, float[3,3,1] b", "MatMul(a, b)", "can't multiply"),
        ("float[N,3] a, float[2,4] b", "Gemm<transB=1>(a, b)", "can't multiply"),
        ("float[2,3] a, float[4,2] b", 'Einsum<equation="ij,jk">(a, b)', "label 'j'"),
        ("float[2,2] a, float16[2,2] b", "MatMul(a, b)", "float32 and float16"),
        ("float[2,2] a, double[2,2] b", "com.microsoft.FusedMatMul(a, b)", "float64"),
        ("float[2] a, float16[2] b", "Mul(a, b)", "must have one dtype"),
        ("float[2] a, float[1] i", "Gather(a, i)", "'indices' can't be float32"),
        ("int64[2] a", "Softmax(a)", "can't be int64"),
        ("float[N,6] a", "Reshape(a, keep)", "can't reshape"),
        ("float[N,6] a", "Reshape(a, ten)", "can't reshape"),
        ("float[N,6] a", "Reshape(a, flat)", "one size of -1"),
        ("float[N,6] a", "Unsqueeze(a, nine)", "axis 9 is out of range"),
        ("float[N,6] a", "ReduceSum(a, nine)", "axis 9 is out of range"),
        ("float[N,6] a", "Gather<axis=1>(a, nine)", "index 9 is out of range"),
        ("float[N,6] a, float[N,5] b", "Concat<axis=0>(a, b)", "can't join"),
        ("float[N,3,8] x, float[4,2,1] w", "Conv(x, w)", "3 channels"),
        ("float[N,3,8] x, float[4,3,1] w, float[3] b", "Conv(x, w, b)", "4 filters"),
        ("float[N,4,8] x, float[3,2,1] w", "Conv<group=2>(x, w)", "no 2 groups"),
        ("uint8[N,3,8] x, uint8[4,2,1] w", "ConvInteger(x, w)", "can't take"),
        ("float[N,3,8] x, float[4] s", "BatchNormalization(x, s, s, s, s)", "take"),
        ("float[N,3,8] x, float[4] s", "InstanceNormalization(x, s, s)", "channels"),
        ("float[N,8] x, float[4] s", "LayerNormalization(x, s)", r"\[4\]"),
        ("float[2,1,4,4] x, float[3,2,2,2] g", "GridSample(x, g)", "can't take"),
        ("float[2,3] x", "Det(x)", "can't take"),
        ("float[1,1,4,4] x, float[2] s", "Resize(x, , s)", "can't take"),
        ("float[4,3] x, int64[2,1] i, float[2,2] u", "ScatterND(x, i, u)", "take"),
    ],
)
def test_refused_by_name(inputs, call, reason):
    with pytest.raises(onnx2fx.Error, match=f"node 'culprit' .*{reason}"):
        onnx2fx.load(graph(inputs, f"[culprit] y = {call}"))


def test_split_sizes_must_add_up():
    with pytest.raises(onnx2fx.Error, match=r"can't split \[5\] into \[2, 2\]"):
        onnx2fx.load(graph("float[5] a", "y, z = Split(a, two)"))


def warnings_of(model):
    return pipeline.translate(read(model), "model.onnx", Options()).warnings


X, MASK = randn(2, 3), np.array([[1, 0, 2], [0, 3, 1]])


@pytest.mark.parametrize(
    ("inputs", "call", "feeds", "wanted"),
    [
        ("float[2,3] a, int64[2,3] b", "Mul(a, b)", [X, MASK], np.float32(X * MASK)),
        ("int64[2,3] a, float[2,3] b", "Div(a, b)", [MASK, X], np.float32(MASK / X)),
        ("int32[2,3] a, int64[2,3] b", "Add(a, b)", [np.int32(MASK), MASK], 2 * MASK),
        ("uint8[2,3] a", "Not(a)", [np.uint8(MASK)], MASK == 0),
    ],
)
def test_a_cast_that_an_exporter_left_out_is_made(inputs, call, feeds, wanted):
    model = graph(inputs, f"y = {call}", opset=9)
    check(model, dict(zip("ab", feeds, strict=False)), expected=[[wanted]])
    assert "against ONNX's rules" in warnings_of(model)[0]


@pytest.mark.parametrize("sizes", ["2,2,2", "2,H,W"])
def test_gemm_flattens_a_feature_map(sizes):
    x, w = randn(3, 2, 2, 2), randn(5, 8)
    text = f"g (float[N,{sizes}] x) => (y) {{ y = Gemm<transB=1>(x, w) }}"
    model = parse(text, 7, w=w)
    check(model, {"x": x}, expected=[[x.reshape(3, 8) @ w.T]])
    assert "flattened" in warnings_of(model)[0]


def leaky(x, slope):
    return np.where(x < 0, x * slope, x)


def test_one_bare_slope_shows_that_all_are_by_channel():
    """The first fits the width too, as the standard would apply it."""
    x, s, t = randn(1, 3, 2, 3), randn(3), randn(3, seed=1)
    body = "a = PRelu(x, s) b = Concat<axis=3>(a, a) y = PRelu(b, t)"
    model = parse(f"g (float[1,3,2,3] x) => (y) {{ {body} }}", 8, s=s, t=t)
    wanted = leaky(np.tile(leaky(x, s[:, None, None]), 2), t[:, None, None])
    check(model, {"x": x}, expected=[[wanted]])
    assert "by channel" in warnings_of(model)[0]


def test_a_bare_slope_after_a_convolution_of_any_width():
    x, s, w = randn(1, 1, 4), randn(3), randn(3, 1, 1)
    text = "g (float[1,1,W] x) => (y) { c = Conv(x, w) y = PRelu(c, s) }"
    check(
        parse(text, 8, s=s, w=w), {"x": x}, expected=[[leaky(x * w[:, 0], s[:, None])]]
    )


def test_a_slope_that_fits_the_last_axis_follows_the_standard():
    model = parse("g (float[1,3,3] x) => (y) { y = PRelu(x, s) }", 8, s=randn(3))
    check(model, {"x": randn(1, 3, 3)})
    assert not warnings_of(model)


@pytest.mark.parametrize(
    ("op", "number", "size"),
    [("Mul", 22050, 1523), ("Mul", 255 / 256, 65795), ("Add", 16777215, 2)],
)
def test_float32_arithmetic_on_sizes_rounds(op, number, size):
    body = f"s = Shape(x) f = Cast<to=1>(s) p = {op}(f, k) y = Cast<to=11>(p)"
    model = parse(f"g (float[N] x) => (y) {{ {body} }}", k=np.float32(number))
    check(model, {"x": np.zeros(size, np.float32)}, rtol=0, atol=0)
