import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from tests.ops.operands import arrays, axis_of, check_anyhow, ints, shapes
from tests.support import check, code_of, parse, randn

DTYPES = st.sampled_from([np.float32, np.float64, np.int32, np.int64])


@given(
    DTYPES,
    st.integers(-9, 9),
    st.integers(-9, 9),
    st.integers(-4, 4).filter(bool),
    st.data(),
)
def test_range(dtype, start, limit, delta, data):
    scale = (
        1 if np.dtype(dtype).kind == "i" else data.draw(st.sampled_from([1, 0.5, 0.1]))
    )
    bounds = [np.array(number * scale, dtype) for number in (start, limit, delta)]
    check_anyhow(data.draw, "Range", *bounds)


def test_range_up_to_a_size_is_arange():
    model = parse(
        "g (float[N] x) => (y) { n = Size(x) y = Range(zero, n, one) }",
        zero=np.int64(0),
        one=np.int64(1),
    )
    check(model, {"x": randn(3)}, {"x": randn(0)})
    assert re.search(
        r"return torch\.arange\([\w.\[\]]+, device=x\.device\)", code_of(model)
    )


@given(
    shapes(min_size=0),
    st.sampled_from([np.float32, np.float16, np.int64, np.uint16, np.bool_]),
    st.sampled_from([0, 1, 7]),
    st.data(),
)
def test_constant_of_shape(shape, dtype, number, data):
    value = numpy_helper.from_array(np.array([number], dtype))
    expected = [np.full(shape, number, dtype)]
    check_anyhow(
        data.draw, "ConstantOfShape", ints(*shape), value=value, expected=expected
    )


@given(shapes(), st.integers(1, 4), st.sampled_from([(0, 1), (-2, 5)]), st.data())
def test_one_hot(shape, depth, values, data):
    indices = data.draw(arrays(shape, data.draw(DTYPES), -5, 5))
    axis = data.draw(axis_of(len(shape) + 1))
    hits = (indices[..., None] == np.arange(depth)) | (
        indices[..., None] == np.arange(-depth, 0)
    )
    expected = [np.moveaxis(np.float32(np.where(hits, values[1], values[0])), -1, axis)]
    depth = np.array(depth, data.draw(DTYPES))
    check_anyhow(
        data.draw,
        "OneHot",
        indices,
        depth,
        np.float32(values),
        axis=axis,
        expected=expected,
    )


@given(shapes(2, 3), st.integers(-5, 5), st.integers(0, 1), st.data())
def test_trilu(shape, k, upper, data):
    check_anyhow(data.draw, "Trilu", data.draw(arrays(shape)), np.array(k), upper=upper)


@pytest.mark.parametrize("k", [-1, 0, 5])
def test_eye_like(k):
    model = parse(f"g (float[N,M] x) => (y) {{ y = EyeLike <k = {k}, dtype = 7> (x) }}")
    check(model, {"x": randn(2, 3)}, {"x": randn(4, 1)})
