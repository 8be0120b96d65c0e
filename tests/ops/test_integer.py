import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.ops.quantized_support import BYTE_TYPES, SHAPES, check_codes, codes, scales
from tests.support import arguments, assert_same, check, single

U8 = np.uint8
PRODUCTS = st.sampled_from(
    [
        ((3, 5), (5, 4)),
        ((2, 3, 600), (600, 4)),
        ((2, 1, 3, 5), (4, 5, 2)),
        ((300,), (300, 4)),
        ((3, 300), (300,)),
        ((0, 5), (5, 4)),
    ]
)


@given(PRODUCTS, BYTE_TYPES, BYTE_TYPES, st.integers(2, 4), SHAPES)
def test_matmul_integer(sizes, left, right, count, shapes):
    a, b = codes(left, *sizes[0]), codes(right, *sizes[1])
    zeros = [codes(left), codes(right, *sizes[1][1:][-1:][: b.ndim == 2])][: count - 2]
    a_zero, b_zero, *_ = *zeros, 0, 0
    expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    model, feeds = single("MatMulInteger", a, b, *zeros, shapes=shapes)
    check(model, feeds, expected=[[expected]])


def test_zero_points_per_row():
    a, b, zero = codes(U8, 4, 4), codes(U8, 4, 4, seed=1), codes(U8, 4)
    expected = (a.astype(np.int32) - zero[:, None]) @ b
    check(*single("MatMulInteger", a, b, zero), expected=[[expected]])


@st.composite
def convolutions(draw):
    count, group = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def each(low, high, times=1):
        size = count * times
        return draw(st.lists(st.integers(low, high), min_size=size, max_size=size))

    attributes = {"group": group, "strides": each(1, 3)}
    mode = draw(
        st.sampled_from(["uneven", "even", "SAME_UPPER", "SAME_LOWER", "VALID"])
    )
    if mode.isupper():
        attributes["auto_pad"] = mode
    else:
        attributes["pads"] = each(0, 2, 2) if mode == "uneven" else [1] * 2 * count
        attributes["dilations"] = each(1, 2)
    channels = draw(st.integers(1, 2))
    x, w = (2, group * channels, *each(6, 8)), (group * 2, channels, *each(1, 3))
    shapes = draw(st.sampled_from(["static", "symbolic"]))
    return x, w, {**attributes, "shapes": shapes}


@given(convolutions(), st.integers(2, 4))
def test_conv_integer(case, count):
    x, w, settings = case
    inputs = codes(U8, *x), codes(U8, *w), U8(131), U8(77)
    check(*single("ConvInteger", *inputs[:count], **settings))


@given(convolutions(), BYTE_TYPES, st.booleans(), st.booleans())
def test_qlinear_conv(case, dtype, per_channel, bias):
    x, w, settings = case
    each = w[:per_channel]
    inputs = [codes(dtype, *x), scales(), dtype(60)]
    inputs += [codes(dtype, *w), scales(*each), np.full(each, 50, dtype)]
    inputs += [scales(around=0.4), dtype(20)]
    inputs += [codes(np.int16, w[0]).astype(np.int32) // 8] * bias
    check_codes(*single("QLinearConv", *inputs, fixed=range(1, 9), **settings))


@given(BYTE_TYPES, st.sampled_from([(), (1,), (6,)]), SHAPES)
def test_qlinear_matmul(dtype, columns, shapes):
    inputs = [codes(dtype, 2, 9, 30), scales(), dtype(100)]
    inputs += [codes(dtype, 30, 6), scales(*columns), np.full(columns, 90, dtype)]
    inputs += [scales(around=2), dtype(3)]
    check_codes(*single("QLinearMatMul", *inputs, shapes=shapes))


class FloatProductsOnly(TorchDispatchMode):
    """Fails on what CUDA or MPS lacks: integer products, and float64."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64
        if function.__name__.partition(".")[0] in ("mm", "bmm", "convolution"):
            assert result.dtype == torch.float32
        return result


@pytest.mark.parametrize(
    ("op", "left", "right"),
    [
        ("MatMulInteger", (3, 9001), (9001, 2)),
        ("ConvInteger", (1, 3, 41, 42), (2, 3, 41, 41)),
    ],
)
def test_sums_beyond_float32_are_exact_everywhere(op, left, right):
    model, feeds = single(op, codes(U8, *left) | 193, codes(U8, *right) | 193)
    module, inputs = check(model, feeds), arguments(model, feeds)
    expected = module(*inputs)
    assert expected.min() > 2**27
    with FloatProductsOnly():
        assert_same(module(*inputs), [expected])
    with torch.autocast("cpu"):
        assert_same(module(*inputs), [expected])
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert_same(compiled(*inputs), [expected])
    assert module(*(x.to("meta") for x in inputs)).shape == expected.shape


def test_qlinear_matmul_of_float8():
    float8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    a, b = np.array([[1.5, -2], [448, 448]], float8), np.array([[2], [0.5]], float8)
    zero, half = np.zeros((), float8), np.float32(0.5)
    inputs = a, half, zero, b, half, zero, half, zero
    expected = np.array([[1], [448]], float8)
    check(*single("QLinearMatMul", *inputs, opset=21), expected=[[expected]])
