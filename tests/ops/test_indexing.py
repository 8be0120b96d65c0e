import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.ops.operands import arrays, axis_of, check_anyhow, ints, shapes
from tests.support import check, code_of, parse, randn, single

DTYPES = st.sampled_from([np.float32, np.int64, np.int32, np.uint32])
INDEX_TYPES = st.sampled_from([np.int64, np.int32])
REDUCTIONS = st.sampled_from(["none", "add", "mul", "max", "min"])


def either_end(draw, indices, sizes):
    return np.asarray(indices - sizes * draw(arrays(indices.shape, np.int64, 0, 1)))


@st.composite
def elements(draw, distinct):
    """Data, an axis, and indices that may be smaller than the data along the others."""
    x = draw(arrays(draw(shapes(1)), draw(DTYPES), low=0))
    axis = draw(axis_of(x.ndim))
    shape, size = [draw(st.integers(1, size)) for size in x.shape], x.shape[axis]
    if distinct:
        indices = draw(arrays(shape)).argsort(axis) + size - shape[axis]
    else:
        shape[axis] = draw(st.integers(1, 5))
        indices = draw(arrays(shape, np.int64, 0, size - 1))
    return x, either_end(draw, indices, size).astype(draw(INDEX_TYPES)), axis


@given(elements(distinct=False), st.data())
def test_gather_elements(case, data):
    x, indices, axis = case
    check_anyhow(data.draw, "GatherElements", x, indices, axis=axis)


@given(REDUCTIONS, st.data())
def test_scatter_elements(reduction, data):
    x, indices, axis = data.draw(elements(distinct=reduction == "none"))
    updates = data.draw(arrays(indices.shape, x.dtype, 0, 5))
    op, settings = "ScatterElements", {"reduction": reduction}
    if reduction == "none":
        op, opset = data.draw(st.sampled_from([("Scatter", 9), (op, 11), (op, 18)]))
        settings = {"opset": opset}
    check_anyhow(data.draw, op, x, indices, updates, axis=axis, **settings)


@given(st.data())
def test_gather_nd(data):
    x = data.draw(arrays(data.draw(shapes(1, 4)), data.draw(DTYPES), low=0))
    batch = data.draw(st.integers(0, x.ndim - 1))
    sizes = ints(*x.shape[batch : data.draw(st.integers(batch + 1, x.ndim))])
    shape = (*x.shape[:batch], *data.draw(shapes(0, 2)), len(sizes))
    indices = either_end(
        data.draw, data.draw(arrays(shape, np.int64, 0)) % sizes, sizes
    )
    check_anyhow(data.draw, "GatherND", x, indices, batch_dims=batch)


@given(REDUCTIONS, st.data())
def test_scatter_nd(reduction, data):
    x = data.draw(arrays(data.draw(shapes(1)), data.draw(DTYPES), low=0))
    sizes = ints(*x.shape[: data.draw(st.integers(1, x.ndim))])
    shape = (*data.draw(shapes(0, 2, 1, 3)), len(sizes))
    indices = data.draw(arrays(shape, np.int64, 0)) % sizes
    if reduction == "none" and indices.ndim > 1:
        indices = np.unique(indices.reshape(-1, len(sizes)), axis=0)
    updates = data.draw(
        arrays(indices.shape[:-1] + x.shape[len(sizes) :], x.dtype, 0, 3)
    )
    indices = either_end(data.draw, indices, sizes)
    check_anyhow(data.draw, "ScatterND", x, indices, updates, reduction=reduction)


@pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])
def test_mean_of_small_integers_rounds_down_and_does_not_overflow(op):
    x, updates = np.int8([120, -4, 7]), np.int8([120, 123, -1])
    indices = ints(0, 0, 1) if op == "ScatterElements" else ints(0, 0, 1)[:, None]
    model, feeds = single(op, x, indices, updates, opset=29, reduction="mean")
    check(model, feeds, expected=[[np.int8([121, -3, 7])]])


@given(shapes(2, 3), st.booleans(), st.data())
def test_reverse_sequence(shape, batch_first, data):
    batch, time = (0, 1) if batch_first else (1, 0)
    x = data.draw(arrays(shape))
    lengths = data.draw(arrays([shape[batch]], np.int64, 1, shape[time]))
    check_anyhow(
        data.draw, "ReverseSequence", x, lengths, batch_axis=batch, time_axis=time
    )


@given(shapes(2, 4), st.sampled_from(["linear", "circular"]), st.data())
def test_tensor_scatter(shape, mode, data):
    axis = data.draw(st.integers(1, len(shape) - 1))
    size, count = shape[axis], data.draw(st.integers(1, shape[axis]))
    cache = data.draw(arrays(shape))
    update = data.draw(
        arrays((*shape[:axis], count, *shape[axis + 1 :]), low=10, high=99)
    )
    starts = data.draw(
        arrays(shape[:1], np.int64, 0, 9 if mode == "circular" else size - count)
    )
    expected = cache.copy()
    for sample, start in enumerate(starts):
        places = (start + np.arange(count)) % size
        expected[sample].swapaxes(0, axis - 1)[places] = update[sample].swapaxes(
            0, axis - 1
        )
    axis -= len(shape) * data.draw(st.booleans())
    check_anyhow(
        data.draw,
        "TensorScatter",
        cache,
        update,
        starts,
        opset=24,
        axis=axis,
        mode=mode,
        expected=[expected],
    )


def test_indices_that_cannot_be_negative_are_not_wrapped():
    model = parse(
        """g (float[N,5] x) => (y) {
            best = ArgMax <axis = 1> (x)
            y = GatherElements <axis = 1> (x, best)
        }"""
    )
    check(model, {"x": randn(3, 5)})
    assert "wrap_negative" not in code_of(model)


def test_a_scatter_into_an_expanded_tensor_changes_one_element():
    model = parse(
        "g (float[1] x, float[1] u) => (y) { e = Expand(x, s) y = ScatterND(e, i, u) }",
        s=ints(2, 3),
        i=ints(1, 2)[None],
    )
    check(model, {"x": randn(1), "u": randn(1, seed=1)})


def test_an_unknown_reduction_is_invalid():
    model, _ = single("ScatterElements", randn(2), ints(0), randn(1), reduction="xor")
    with pytest.raises(InvalidModelError, match="reduction can't be 'xor'"):
        code_of(model)
