import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper

from onnx2fx import backend
from onnx2fx.errors import InvalidModelError
from tests.support import check, code_of, parse, randn, single

SMALL_FLOATS = [
    T.FLOAT8E4M3FN,
    T.FLOAT8E4M3FNUZ,
    T.FLOAT8E5M2,
    T.FLOAT8E5M2FNUZ,
    T.FLOAT4E2M1,
    T.FLOAT6E2M3,
    T.FLOAT6E3M2,
]
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)


def cast(x, to, op="Cast", **attributes):
    model, feeds = single(op, x, opset=29, to=to, **attributes)
    return backend.run_model(model, feeds)[0].astype(np.float64)


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("to", SMALL_FLOATS, ids=T.DataType.Name)
def test_every_half_to_a_small_float(to, saturate):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    x, largest = EVERY_HALF[~np.isnan(EVERY_HALF)], float(ml_dtypes.finfo(dtype).max)
    expected = (
        (x.clip(-largest, largest) if saturate else x).astype(np.float32).astype(dtype)
    )
    np.testing.assert_array_equal(
        cast(x, to, saturate=saturate), expected.astype(np.float64)
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("up", [1, 2, 2, 0.5]), ("down", [1, 1, 1, 0.25]), ("nearest", [1, 1, 2, 0.25])],
)
def test_rounding_to_a_power_of_two(mode, expected):
    x = np.float32([1, 1.25, 1.5, 0.3])
    assert cast(x, T.FLOAT8E8M0, round_mode=mode).tolist() == expected


def test_integers_lose_their_high_bits():
    x = np.int16([200, -9, 7, 8])
    assert cast(x, T.INT8).tolist() == [-56, -9, 7, 8]
    assert cast(x, T.INT4).tolist() == [-8, 7, 7, -8]
    assert cast(x, T.UINT2).tolist() == [0, 3, 3, 0]


def test_a_widened_type_is_remembered():
    model = parse(
        """g (int32[2] x) => (y) {
            narrow = Cast <to = 22> (x)
            wide = Cast <to = 3> (narrow)
            wrapped = CastLike(x, narrow)
            kept = CastLike(x, wide)
            back = Cast <to = 3> (wrapped)
            y = Concat <axis = 0> (back, kept)
        }""",
        opset=21,
    )
    check(model, {"x": np.int32([3, 9])}, expected=[[np.int8([3, -7, 3, 9])]])


def test_bits_of_a_four_bit_float():
    codes = np.arange(16, dtype=np.uint8)
    floats = codes.view(ml_dtypes.float4_e2m1fn)
    got = cast(codes.astype(ml_dtypes.uint4), T.FLOAT4E2M1, "BitCast")
    np.testing.assert_array_equal(got, floats.astype(np.float64))
    np.testing.assert_array_equal(cast(floats, T.UINT4, "BitCast"), codes)


def test_bit_cast_keeps_the_width():
    with pytest.raises(InvalidModelError, match="32 bits as 64"):
        cast(randn(2), T.INT64, "BitCast")


def test_opset_1_names_the_type():
    model, feeds = single("Cast", np.float32([-1.7, 2.7]), opset=1, to="INT32")
    check(model, feeds, expected=[[np.int32([-1, 2])]])


def test_a_cast_to_the_same_type_prints_nothing():
    assert "return x0\n" in code_of(single("Cast", randn(2), to=T.FLOAT)[0])


def test_numbers_cast_like_a_tensor_stay_numbers():
    model = parse(
        """g (float[N] x) => (y) {
            two = Constant <value_int = 2> ()
            factor = CastLike(two, x)
            size = Size(x)
            count = CastLike(size, x)
            doubled = Mul(x, factor)
            y = Div(doubled, count)
        }"""
    )
    check(model, {"x": randn(3)})
    assert "torch.tensor" not in code_of(model)
