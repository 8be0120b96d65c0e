import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.ops.operands import (
    INT64_MAX,
    INT64_MIN,
    arrays,
    axes_of,
    axis_of,
    check_anyhow,
    ints,
    shapes,
)
from tests.support import check, code_of, run_onnxruntime, single

EXTREMES = [INT64_MIN, INT64_MIN + 1, INT64_MAX, -(2**31), 2**31 - 1, 100, -100]
BOUNDS = st.integers(-7, 7) | st.sampled_from(EXTREMES)
STEPS = st.sampled_from([1, -1, 2, -2, 3, -3, 9, -9, INT64_MAX, INT64_MIN])


def numpy_slice(x, starts, ends, axes, steps):
    key = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # The standard clamps the start into the axis, whichever way the slice goes.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


def counting(shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


@st.composite
def slices(draw, steps=STEPS, bounds=BOUNDS):
    x = counting(
        draw(shapes(1, 3, 0, 5)), draw(st.sampled_from([np.float32, np.int64]))
    )
    axes = draw(axes_of(x.ndim, min_size=1))
    starts, ends, strides = (
        [draw(each) for _ in axes] for each in (bounds, bounds, steps)
    )
    return x, starts, ends, axes, strides


@given(slices(), st.data())
def test_slice_like_numpy(case, data):
    x, *bounds = case
    operands = [ints(*each) for each in bounds]
    check_anyhow(data.draw, "Slice", x, *operands, expected=[numpy_slice(*case)])


@given(slices(st.integers(-3, 3).filter(bool), st.integers(-9, 9)), st.data())
def test_slice_like_onnxruntime(case, data):
    x, *bounds = case
    dtype = data.draw(st.sampled_from([np.int32, np.int64]))
    operands = [np.array(each, dtype) for each in bounds]
    operands = operands[: data.draw(st.integers(2, 4))]
    opset = data.draw(st.sampled_from([11, 13]))
    check_anyhow(data.draw, "Slice", x, *operands, opset=opset)


@given(slices(), st.sampled_from(["static", "symbolic", "unranked"]))
@example((counting([5]), [-1], [INT64_MIN], [0], [-1]), "symbolic")
@example((counting([2, 5]), [-1], [INT64_MIN + 1], [-1], [-2]), "symbolic")
@example((counting([5]), [-100], [INT64_MIN], [0], [-1]), "symbolic")
@example((counting([0]), [3], [INT64_MIN], [0], [-1]), "symbolic")
def test_fixed_bounds_print_as_indexing(case, declared):
    x, *bounds = case
    operands = [ints(*each) for each in bounds]
    model, feeds = single("Slice", x, *operands, fixed=range(1, 5), shapes=declared)
    check(model, feeds, expected=[[numpy_slice(*case)]])
    code = code_of(model)
    assert "strided_slice" not in code
    assert "922337" not in code


@given(slices(steps=st.just(1)), st.sampled_from([1, 6, 9]), st.data())
def test_slice_by_attributes(case, opset, data):
    x, starts, ends, axes, steps = case
    attributes = {"starts": starts, "ends": ends}
    if data.draw(st.booleans()):
        attributes["axes"] = axes
    else:
        axes = range(len(axes))
    expected = [numpy_slice(x, starts, ends, axes, steps)]
    check_anyhow(data.draw, "Slice", x, opset=opset, expected=expected, **attributes)


@pytest.mark.parametrize("step", [-2, -1, 1, 2])
def test_one_conversion_serves_all_run_time_bounds(step):
    x = counting([4])
    model, _ = single(
        "Slice",
        x,
        ints(0),
        ints(0),
        ints(0),
        ints(step),
        fixed=(3, 4),
        shapes="symbolic",
    )
    bounds = [*range(-6, 7), INT64_MIN, INT64_MAX]
    pairs = [(start, end) for start in bounds for end in bounds]
    feeds = [{"x0": x, "x1": ints(start), "x2": ints(end)} for start, end in pairs]
    expected = [[numpy_slice(x, [s], [e], [0], [step])] for s, e in pairs]
    check(model, *feeds, expected=expected)


def test_reversal_prints_as_flip():
    operands = ints(-1), ints(INT64_MIN), ints(1), ints(-1)
    model, feeds = single(
        "Slice", counting([2, 3]), *operands, fixed=range(1, 5), shapes="symbolic"
    )
    assert "return x0.flip(-1)\n" in code_of(model)
    assert run_onnxruntime(model, feeds)[0].tolist() == [[2, 1, 0], [5, 4, 3]]


def test_a_step_of_zero_is_invalid():
    operands = ints(0), ints(2), ints(0), ints(0)
    model, _ = single("Slice", counting([3]), *operands, fixed=range(1, 5))
    with pytest.raises(InvalidModelError, match="step is 0"):
        code_of(model)


@given(st.data())
def test_gather(data):
    dtype = data.draw(st.sampled_from([np.float32, np.int64, np.uint16, np.bool_]))
    x = data.draw(arrays(data.draw(shapes(1)), dtype, low=0))
    axis = data.draw(axis_of(x.ndim))
    size, index_type = x.shape[axis], data.draw(st.sampled_from([np.int64, np.int32]))
    indices = data.draw(
        arrays(data.draw(shapes(0, 2, 0, 3)), index_type, -size, size - 1)
    )
    check_anyhow(data.draw, "Gather", x, indices, axis=axis)
