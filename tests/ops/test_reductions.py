import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.ops.operands import arrays, axes_of, axis_of, check_anyhow, ints, shapes
from tests.support import check, code_of, parse, randn, single

NUMPY = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMean": np.mean,
    "ReduceMax": lambda x, **where: np.max(x, initial=-np.inf, **where),
    "ReduceMin": lambda x, **where: np.min(x, initial=np.inf, **where),
    "ReduceL1": lambda x, **where: np.sum(abs(x), **where),
    "ReduceL2": lambda x, **where: np.sqrt(np.sum(x * x, **where)),
    "ReduceSumSquare": lambda x, **where: np.sum(x * x, **where),
    "ReduceLogSum": lambda x, **where: np.log(np.sum(x, **where)),
    "ReduceLogSumExp": lambda x, **where: np.log(np.sum(np.exp(x), **where)),
}
FLAG = st.integers(0, 1)


@pytest.mark.parametrize("floats", [True, False])
@given(
    st.sampled_from(sorted(NUMPY)), st.sampled_from([7, 11, 13, 18]), FLAG, st.data()
)
def test_like_onnxruntime(floats, op, opset, keepdims, data):
    dtype = np.float32 if floats or "Log" in op else np.int32
    low, high = {"ReduceLogSum": (1, 9), "ReduceProd": (-1, 2)}.get(op, (-9, 9))
    x = data.draw(arrays(data.draw(shapes(max_size=3)), dtype, low, high))
    axes, settings = data.draw(axes_of(x.ndim)), {"opset": opset, "keepdims": keepdims}
    if opset >= (13 if op == "ReduceSum" else 18):
        check_anyhow(data.draw, op, x, ints(*axes), **settings)
    else:
        check_anyhow(data.draw, op, x, axes=axes or None, **settings)


@given(st.sampled_from(sorted(NUMPY)), FLAG, FLAG, st.data())
def test_like_numpy(op, keepdims, noop, data):
    dtype = data.draw(st.sampled_from([np.float32, np.float64]))
    low = 1 if op == "ReduceLogSum" else -2
    x = data.draw(arrays(data.draw(shapes(max_size=3)), dtype, low, 2))
    axes = data.draw(axes_of(x.ndim))
    axis = tuple(axes) if axes or noop else None
    expected = [np.asarray(NUMPY[op](x, axis=axis, keepdims=bool(keepdims)))]
    check_anyhow(
        data.draw,
        op,
        x,
        ints(*axes),
        keepdims=keepdims,
        noop_with_empty_axes=noop,
        expected=expected,
    )


@pytest.mark.parametrize("op", sorted(NUMPY.keys() - {"ReduceMean"}))
@pytest.mark.parametrize("fixed", [(), (1,)])
def test_nothing_reduces_to_the_neutral_element(op, fixed):
    x = randn(2, 0, 3)
    with np.errstate(divide="ignore"):
        expected = NUMPY[op](x, axis=(1, 2), keepdims=True)
    check(*single(op, x, ints(1, 2), fixed=fixed), expected=[[expected]])


@pytest.mark.parametrize(
    ("op", "axes", "keepdims", "text"),
    [
        ("ReduceMean", [-1], 1, "x0.mean(dim=-1, keepdim=True)"),
        ("ReduceSum", [0, 2], 0, "x0.sum(dim=(0, 2))"),
        ("ReduceMax", [], 0, "x0.amax()"),
    ],
)
def test_prints_the_plain_call(op, axes, keepdims, text):
    model, _ = single(
        op, randn(2, 3, 4), ints(*axes), fixed=[1], shapes="symbolic", keepdims=keepdims
    )
    assert f"return {text}\n" in code_of(model)


def test_an_axis_out_of_range_is_invalid():
    model, _ = single("ReduceSum", randn(2), ints(1), fixed=[1])
    with pytest.raises(InvalidModelError, match="axis 1 is out of range"):
        code_of(model)


@given(st.sampled_from(["ArgMax", "ArgMin"]), shapes(1), FLAG, FLAG, st.data())
def test_arg_extremes_break_ties_alike(op, shape, keepdims, last, data):
    x, axis = data.draw(arrays(shape, low=0, high=2)), data.draw(axis_of(len(shape)))
    check_anyhow(data.draw, op, x, axis=axis, keepdims=keepdims, select_last_index=last)


@given(st.sampled_from(["CumSum", "CumProd"]), shapes(1), FLAG, FLAG, st.data())
def test_running_totals(op, shape, exclusive, reverse, data):
    x = data.draw(arrays(shape, data.draw(st.sampled_from([np.float32, np.int32]))))
    axis = np.array(data.draw(axis_of(len(shape))))
    check_anyhow(data.draw, op, x, axis, opset=26, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize("keep", [0, 1])
def test_the_extreme_of_some_sizes_is_a_python_number(name, keep):
    model = parse(
        f"""g (float[A, B] x) => (y) {{ s = Shape(x) c = Concat<axis=0>(s, three)
        y = Reduce{name.title()}<keepdims={keep}>(c) }}""",
        three=np.array([3]),
    )
    check(model, *({"x": randn(*shape)} for shape in [(2, 5), (4, 4), (1, 0)]))
    assert f".a{name}(" not in code_of(model)
