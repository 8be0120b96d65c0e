import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.quantized_support import (
    BYTE_TYPES,
    SHAPES,
    check_codes,
    check_microsoft,
    codes,
    microsoft,
    scales,
)
from tests.support import check, randn, run_onnxruntime


def operand(dtype, *shape, seed=0):
    point = dtype(np.iinfo(dtype).min + 120 + seed)
    return [codes(dtype, *shape, seed=seed), scales(seed=seed), point]


def result(dtype, around=0.03):
    point = dtype(np.iinfo(dtype).min + 70)
    return [scales(seed=9, around=around), point]


@given(st.sampled_from(["QLinearAdd", "QLinearMul"]), BYTE_TYPES, SHAPES)
def test_binary(op, dtype, shapes):
    inputs = operand(dtype, 20, 1, 9) + operand(dtype, 5, 9, seed=1)
    check_codes(*microsoft(op, *inputs, *result(dtype), shapes=shapes))


def test_omitted_zero_points():
    """onnxruntime crashes without them, so it is given zeros."""
    op, x, zero, a, b = "QLinearLeakyRelu", codes(np.int8, 50), np.int8(0), *scales(2)
    expected = run_onnxruntime(*microsoft(op, x, a, zero, b, zero))
    check(*microsoft(op, x, a, None, b), expected=[expected])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", {}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER"}),
        (
            "QLinearAveragePool",
            {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1},
        ),
        (
            "QLinearAveragePool",
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
        ),
    ],
)
def test_unary(op, attributes, dtype):
    inputs = operand(dtype, 4, 6, 7, 5) + result(dtype, around=0.01)
    module = microsoft(op, *inputs, fixed=range(1, 5), shapes="symbolic", **attributes)
    check_codes(*module)


@given(
    BYTE_TYPES,
    st.sampled_from([11, 13]),
    st.integers(-2, 2),
    st.sampled_from([256, 99.5]),
)
def test_softmax(dtype, opset, axis, levels):
    inputs = [
        *operand(dtype, 9, 6, 5),
        np.float32(1 / levels),
        dtype(np.iinfo(dtype).min),
    ]
    settings = {"axis": axis, "fixed": range(1, 5)}
    model, feeds = microsoft("QLinearSoftmax", *inputs, **settings)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    check_codes(model, feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_concat_and_where(dtype):
    a, b, y = operand(dtype, 30, 9), operand(dtype, 30, 9, seed=1), result(dtype)
    check_codes(*microsoft("QLinearConcat", *y, *a, *b, axis=-1))
    check_codes(*microsoft("QLinearWhere", randn(30, 1) > 0, *a, *b, *y))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
@pytest.mark.parametrize("axis", [None, 0])
def test_quantize_and_dequantize(dtype, axis):
    shape = () if axis is None else (4,)
    coding = scales(*shape), codes(dtype, *shape)
    check_microsoft("QuantizeLinear", randn(4, 5), *coding, axis=axis)
    check_microsoft("DequantizeLinear", codes(dtype, 4, 5), *coding, axis=axis)
