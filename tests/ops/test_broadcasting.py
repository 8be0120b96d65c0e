import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from onnx2fx.errors import InvalidModelError
from tests.ops.operands import arrays, check_anyhow, ints, shapes
from tests.support import check, code_of, randn, single

BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Equal": np.equal,
    "Less": np.less,
    "Mod": np.mod,
    "GreaterOrEqual": np.greater_equal,
}
OPTIONS = st.fixed_dictionaries({"explicit_broadcast": st.booleans()})


def broadcastable(count):
    found = mutually_broadcastable_shapes(
        num_shapes=count, max_dims=3, min_side=0, max_side=3
    )
    return found.map(lambda each: each.input_shapes)


@given(st.sampled_from(sorted(BINARY)), broadcastable(2), OPTIONS, st.data())
def test_binary(op, sizes, options, data):
    dtype = data.draw(st.sampled_from([np.float32, np.float16, np.int64, np.int8]))
    a, b = data.draw(arrays(sizes[0], dtype)), data.draw(arrays(sizes[1], dtype, low=1))
    expected = [np.asarray(BINARY[op](a, b))]
    check_anyhow(data.draw, op, a, b, opset=28, expected=expected, options=options)


@given(broadcastable(3), OPTIONS, st.data())
def test_where(sizes, options, data):
    dtype = data.draw(
        st.sampled_from(
            [np.float32, np.float64, np.float16, np.int64, np.uint8, np.bool_]
        )
    )
    condition = data.draw(arrays(sizes[0], np.bool_, 0, 1))
    a, b = (data.draw(arrays(size, dtype, low=0)) for size in sizes[1:])
    expected = [np.where(condition, a, b)]
    check_anyhow(
        data.draw, "Where", condition, a, b, expected=expected, options=options
    )


@given(
    st.sampled_from(["Sum", "Mean", "Min", "Max"]),
    st.integers(1, 3).flatmap(broadcastable),
    OPTIONS,
    st.data(),
)
def test_variadic(op, sizes, options, data):
    inputs = [data.draw(arrays(size)) for size in sizes]
    expected = [
        np.asarray(getattr(np, op.lower())(np.broadcast_arrays(*inputs), axis=0))
    ]
    check_anyhow(data.draw, op, *inputs, expected=expected, options=options)


@given(st.sampled_from(["Add", "Sub", "Mul", "Less"]), shapes(1, 4), OPTIONS, st.data())
def test_legacy_axis(op, shape, options, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    end = data.draw(st.integers(axis, len(shape)))
    a, b = data.draw(arrays(shape)), data.draw(arrays(shape[axis:end]))
    expected = [BINARY[op](a, b.reshape(b.shape + (1,) * (len(shape) - end)))]
    check_anyhow(
        data.draw,
        op,
        a,
        b,
        opset=6,
        broadcast=1,
        axis=axis,
        expected=expected,
        options=options,
    )


@given(broadcastable(2), OPTIONS, st.data())
def test_expand(sizes, options, data):
    x = data.draw(arrays(sizes[0], data.draw(st.sampled_from([np.float32, np.int64]))))
    expected = [np.broadcast_to(x, np.broadcast_shapes(*sizes))]
    check_anyhow(
        data.draw, "Expand", x, ints(*sizes[1]), expected=expected, options=options
    )


@given(shapes(0, 4), OPTIONS, st.data())
def test_prelu(shape, options, data):
    trailing = shape[data.draw(st.integers(0, len(shape))) :]
    slope_shape = [size if data.draw(st.booleans()) else 1 for size in trailing]
    x, slope = data.draw(arrays(shape)), data.draw(arrays(slope_shape))
    expected = [np.where(x < 0, x * slope, x)]
    check_anyhow(data.draw, "PRelu", x, slope, expected=expected, options=options)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_size_that_varies_may_be_one(explicit):
    model, _ = single("Add", randn(1, 1), randn(1, 1), shapes="symbolic")
    pairs = [((1, 3), (2, 1)), ((2, 3), (2, 3)), ((2, 1), (1, 1)), ((0, 1), (1, 3))]
    feeds = [{"x0": randn(*a), "x1": randn(*b, seed=1)} for a, b in pairs]
    check(model, *feeds, explicit_broadcast=explicit)


def test_broadcasts_are_spelled_out_only_on_request():
    model, _ = single("Add", randn(2, 3), randn(3))
    assert "return x0 + x1\n" in code_of(model)
    assert "x1.expand" in code_of(model, explicit_broadcast=True)


def test_expand_to_another_size_is_invalid():
    model, _ = single("Expand", randn(2), ints(3), fixed=[1])
    with pytest.raises(InvalidModelError, match="size 2 to 3"):
        code_of(model)
