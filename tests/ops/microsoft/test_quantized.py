import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T

import onnx2fx
from tests.ops.quantized_support import (
    BYTE_TYPES,
    SHAPES,
    check_codes,
    check_microsoft,
    codes,
    microsoft,
    parameters,
    scales,
)
from tests.support import check, randn, run_onnxruntime

U8 = np.uint8
COLUMNS = st.sampled_from([(), (6,)])


def weight(dtype, *shape):
    """Seven bits, as some CPUs' kernels saturate on eight."""
    return codes(dtype, *shape) // 2


@given(BYTE_TYPES, COLUMNS, st.booleans(), st.booleans(), SHAPES)
def test_products_with_float_results(dtype, columns, zero, biased, shapes):
    b, b_scale = weight(dtype, 20, 6), scales(*columns)
    b_zero, bias = (
        weight(dtype, *columns) if zero else None,
        randn(6) if biased else None,
    )
    inputs = randn(2, 3, 20), b, b_scale, b_zero, bias
    check_microsoft("DynamicQuantizeMatMul", *inputs, fixed=range(1, 5), shapes=shapes)
    inputs = codes(U8, 2, 3, 20), b, scales(), b_scale, U8(99), b_zero, bias
    check_microsoft("MatMulIntegerToFloat", *inputs, shapes=shapes)


@given(BYTE_TYPES, COLUMNS, st.integers(0, 1), st.integers(0, 1), st.integers(6, 8))
def test_qgemm(dtype, columns, trans_a, trans_b, count):
    a, b = codes(dtype, 40, 20), weight(dtype, 20, 6)
    inputs = [a.T.copy() if trans_a else a, scales(), dtype(90)]
    inputs += [b.T.copy() if trans_b else b, scales(*columns), weight(dtype, *columns)]
    inputs += [codes(np.int16, 6).astype(np.int32)] * (count > 6)
    inputs += [scales(around=0.5), dtype(60)] * (count > 7)
    case = microsoft("QGemm", *inputs, alpha=0.7, transA=trans_a, transB=trans_b)
    (check_codes if count > 7 else check)(*case)


def n_bits_inputs(bits, columns, zero, rows=5, block_size=16):
    blocks = -(-columns // block_size)
    zeros = {
        None: None,
        "packed": codes(U8, rows, -(-blocks * bits // 8)),
        "float": randn(rows, blocks) + 5,
    }
    packed = codes(U8, rows, blocks, block_size * bits // 8)
    inputs = [randn(2, 3, columns), packed, scales(rows, blocks), zeros[zero]]
    return inputs, {"K": columns, "N": rows, "bits": bits, "block_size": block_size}


@given(
    st.sampled_from([2, 4, 8]),
    st.sampled_from([16, 40, 64]),
    st.sampled_from([None, "packed", "float"]),
    st.booleans(),
    SHAPES,
)
def test_matmul_n_bits(bits, columns, zero, biased, shapes):
    inputs, attributes = n_bits_inputs(4 if zero == "float" else bits, columns, zero)
    inputs += [None, randn(5)] * biased
    settings = {"fixed": range(1, 6), "shapes": shapes, **attributes}
    module = check_microsoft("MatMulNBits", *inputs, **settings)
    assert parameters(module) == [(5,)] * biased
    sizes = [t.numel() for t in module.state_dict().values() if t.dtype == torch.uint8]
    assert max(sizes) == inputs[1].size


def test_matmul_n_bits_with_reordered_blocks():
    """onnxruntime ignores packed zero points here, so it is given them as floats."""
    (*inputs, packed), attributes = n_bits_inputs(4, 64, "packed")
    floats = np.stack([packed % 16, packed // 16], -1).reshape(5, 4).astype(np.float32)
    blocks = np.arange(64, dtype=np.int32) % 4
    cases = [
        microsoft("MatMulNBits", *inputs, z, blocks, **attributes)
        for z in (floats, packed)
    ]
    for case in cases:
        check(*case, expected=[run_onnxruntime(*cases[0])])


def test_matmul_n_bits_with_an_omitted_weight():
    inputs, attributes = n_bits_inputs(4, 32, None)
    inputs[1] = inputs[1][:0]
    check_microsoft("MatMulNBits", *inputs, None, randn(5), **attributes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 3}, "3 bits"),
        ({"weight_prepacked": 1}, "prepacked"),
        ({"K": 64}, "fit"),
    ],
)
def test_matmul_n_bits_refusals(change, message):
    inputs, attributes = n_bits_inputs(4, 32, None)
    model, _ = microsoft("MatMulNBits", *inputs, **attributes | change)
    with pytest.raises(onnx2fx.Error, match=message):
        onnx2fx.load(model)


INDICES = np.int64([[0, 19, -1], [7, -20, 20]])


@given(st.sampled_from([2, 4, 8]), st.booleans(), st.sampled_from([48, 64]), SHAPES)
def test_gather_packed(bits, zero, columns, shapes):
    blocks = columns // 16
    inputs = [codes(U8, 20, columns * bits // 8), INDICES, scales(20, blocks)]
    inputs += [codes(U8, 20, -(-blocks * bits // 8))] * zero
    settings = {"bits": bits, "block_size": 16, "fixed": [0, 2, 3], "shapes": shapes}
    assert not parameters(check_microsoft("GatherBlockQuantized", *inputs, **settings))


@given(
    st.sampled_from([T.INT4, T.UINT4, T.FLOAT8E4M3FN, T.FLOAT4E2M1]),
    st.integers(-2, 1),
    st.integers(-2, 1),
    st.booleans(),
)
def test_gather_of_small_types(elem_type, axis, block_axis, zero):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(elem_type)
    blocks = [20, 20]
    blocks[block_axis] = 2
    inputs = [(codes(U8, 20, 20) % 16).astype(dtype), INDICES, scales(*blocks)]
    if zero and elem_type in (T.INT4, T.UINT4):
        inputs.append((codes(U8, *blocks) % 16).astype(dtype))
    settings = {"gather_axis": axis, "quantize_axis": block_axis, "block_size": 16}
    check_microsoft("GatherBlockQuantized", *inputs, fixed=[0, 2, 3], **settings)


def lstm_inputs(dtype=np.int8, count=2, per_column=False, states=True):
    each = (count, 16) if per_column else (count,)
    inputs = [randn(5, 2, 6), weight(dtype, count, 6, 16), weight(dtype, count, 4, 16)]
    inputs += [randn(count, 32) / 2, None]
    inputs += [randn(count, 2, 4, seed=i) if states else None for i in (0, 1)]
    zero = np.full(each, 64 if dtype is U8 else 0, dtype)
    return [*inputs, None, scales(*each), zero, scales(*each, seed=1), zero]


@given(
    BYTE_TYPES,
    st.sampled_from(["forward", "reverse", "bidirectional"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([{}, {"clip": 0.8}, {"input_forget": 1}]),
)
def test_dynamic_lstm(dtype, direction, per_column, states, attributes):
    inputs = lstm_inputs(dtype, 1 + (direction == "bidirectional"), per_column, states)
    settings = {"hidden_size": 4, "direction": direction, "outputs": 3, **attributes}
    settings |= {"fixed": [1, 2, 3, *range(8, 12)], "shapes": "symbolic"}
    check_microsoft("DynamicQuantizeLSTM", *inputs, **settings)
