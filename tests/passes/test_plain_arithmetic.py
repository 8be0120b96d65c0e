"""Small arithmetic that no person would type."""

import numpy as np
import pytest

from tests.passes.support import build, calls, randn, x_of
from tests.support import code_of


@pytest.mark.parametrize(
    ("op", "number", "printed"),
    [("Add", -0.5, "x - 0.5"), ("Sub", -0.5, "x + 0.5"), ("Add", 0.5, "x + 0.5")],
)
def test_the_sign_of_a_term(op, number, printed):
    model = build("float[N] x", f"y = {op}(x, c)", c=number)
    calls(model, x_of(3))
    assert f"return {printed}\n" in code_of(model)


@pytest.mark.parametrize(
    ("op", "fill", "width", "goes"),
    [
        ("Mul", [1, 1, 1], 3, True),
        ("Add", [0, 0, 0], 3, True),
        ("Add", [1, 1, 1], 3, False),
        ("Mul", [1, 0, 1], 3, False),
        ("Mul", [1, 1, 1], 1, False),  # it broadcasts `x`
    ],
)
def test_a_fixed_tensor_that_changes_nothing(op, fill, width, goes):
    body = f"""c = Constant<value=float[3, 1] {{{str(fill)[1:-1]}}}>()
        h = Relu(x) y = {op}(h, c)"""
    model = build(f"float[N, {width}, 2] x", body)
    assert (calls(model, x_of(2, width, 2)) == {"relu": 1}) == goes


@pytest.mark.parametrize(("like", "goes"), [("x", True), ("wide", False)])
def test_a_product_with_ones_that_are_made_for_the_call(like, goes):
    body = f"""s = Shape({like})  ones = ConstantOfShape <value = float[1] {{1}}> (s)
        h = Mul(x, ones)  y = Tanh(h)"""
    model = build("float[N, 3] x, float[2, N, 3] wide", body)
    found = calls(model, x_of(4, 3) | {"wide": randn(2, 4, 3)})
    assert ("mul" not in found) == goes


def test_a_parameter_of_ones_stays():
    model = build("float[N, 3] x", "y = Mul(x, a_weight)", a_weight=[1.0] * 3)
    assert calls(model, x_of(2, 3)) == {"mul": 1}


@pytest.mark.parametrize(
    ("op", "bound", "goes"),
    [("Max", -np.inf, True), ("Min", np.inf, True), ("Max", np.inf, False)],
)
def test_an_infinite_bound(op, bound, goes):
    model = build("float[N] x", f"h = Tanh(x) y = {op}(h, c)", c=bound)
    assert (calls(model, x_of(3)) == {"tanh": 1}) == goes


@pytest.mark.parametrize(("end", "goes"), [(10**9, True), (10**7, False)])
def test_a_slice_to_a_billion(end, goes):
    model = build("float[N] x", "h = Tanh(x) y = Slice(h, a, b)", a=[0], b=[end])
    assert (calls(model, x_of(3)) == {"tanh": 1}) == goes


COUNT = "n = Shape<start={}, end={}>(x) f = Cast<to=1>(n) y = Div(s, f)"


@pytest.mark.parametrize(
    ("axes", "body", "fuses"),
    [
        ([2], "y = Mul(s, quarter)", True),
        ([2], "y = Div(s, four)", True),
        ([2], "y = Mul(s, four)", False),
        ([1], "y = Div(s, four)", False),
        ([1], COUNT.format(1, 2), True),
        ([1], COUNT.format(0, 1), False),
        (
            [1, 2],
            "d = Shape<start=1>(x) n = ReduceProd(d) f = Cast<to=1>(n) y = Div(s, f)",
            True,
        ),
    ],
)
@pytest.mark.parametrize("keep", [0, 1])
def test_a_sum_over_its_count(axes, body, fuses, keep):
    body = f"s = ReduceSum<keepdims={keep}>(x, axes) {body}"
    model = build("float[B, N, 4] x", body, axes=axes, four=4.0, quarter=0.25)
    assert (calls(model, x_of(2, 3, 4)) == {"mean": 1}) == fuses


@pytest.mark.parametrize(("place", "fuses"), [(1, True), (2, False)])
def test_a_reduced_axis_that_is_put_back(place, fuses):
    body = "s = ReduceSum<keepdims=0>(x, axes) y = Unsqueeze(s, place)"
    model = build("float[N, 3, 3] x", body, axes=[1], place=[place])
    assert (calls(model, x_of(2, 3, 3)) == {"sum": 1}) == fuses


@pytest.mark.parametrize(("axis", "fuses"), [(-1, True), (1, False)])
def test_a_softmax_as_jax_writes_it(axis, fuses):
    body = """a = ReduceMax<keepdims=0>(x, last) b = Max(a, low) m = Unsqueeze(b, last)
        d = Sub(x, m) e = Exp(d) s = ReduceSum(e, axis) y = Div(e, s)"""
    model = build("float[N, 3, 3] x", body, last=[2], axis=[axis], low=-np.inf)
    assert (calls(model, x_of(2, 3, 3)) == {"softmax": 1}) == fuses


@pytest.mark.parametrize(
    ("flags", "goes"), [("bool {1}", True), ("bool[3] {1, 0, 1}", False)]
)
def test_a_choice_that_is_fixed(flags, goes):
    body = f"m = Constant<value={flags}>() h = Tanh(x) y = Where(m, h, x)"
    assert (calls(build("float[3] x", body), x_of(3)) == {"tanh": 1}) == goes


@pytest.mark.parametrize(("flag", "goes"), [(1, True), (0, False)])
def test_flags_that_are_broadcast_by_a_conjunction(flag, goes):
    body = f"""t = Constant<value=bool {{{flag}}}>() s = Shape(x) e = Expand(t, s)
        r = ReduceMax(x, axes) m = Greater(r, one) y = And(e, m)"""
    model = build("float[N, 3] x", body, axes=[1], one=1.0)
    assert ("and_" not in calls(model, x_of(8, 3))) == goes


@pytest.mark.parametrize(("outputs", "fuses"), [("y", True), ("y, e", False)])
def test_not_equal(outputs, fuses):
    model = build("float[3] x", "e = Equal(x, one) y = Not(e)", outputs, one=1.0)
    x = np.array([1, 2, np.nan], np.float32)
    assert (calls(model, {"x": x}) == {"ne": 1}) == fuses


@pytest.mark.parametrize(("order", "fuses"), [("i, j", True), ("j, i", False)])
def test_a_triangle_from_running_sums(order, fuses):
    body = f"""one = Constant<value=int32 {{1}}>() s = Shape(x) e = Expand(one, s)
        i = CumSum(e, rows) j = CumSum(e, columns) y = GreaterOrEqual({order})"""
    model = build("float[1, M, N] x", body, rows=-2, columns=-1)
    assert ("tril" in calls(model, x_of(1, 3, 4))) == fuses


@pytest.mark.parametrize(("outputs", "fuses"), [("y", True), ("y, r", False)])
def test_spare_axes_that_are_dropped_at_once(outputs, fuses):
    body = "r = Reshape(x, sizes) y = Squeeze(r, axes)"
    model = build("float[N, 6] x", body, outputs, sizes=[-1, 2, 3, 1, 1], axes=[3, 4])
    assert (calls(model, x_of(2, 6)) == {"reshape": 1}) == fuses


def test_gelu_with_erfc_spelled_by_erf():
    body = """h = Mul(half, x) n = Neg(x) s = Mul(n, root) e = Erf(s) g = Sub(one, e)
        y = Mul(h, g)"""
    model = build("float[N] x", body, half=0.5, root=0.5**0.5, one=1.0)
    assert calls(model, x_of(5)) == {"gelu": 1}


@pytest.mark.parametrize(
    ("number", "printed"),
    [(1 / 255, "x / 255"), (1 / 127.5, "x / 127.5"), (0.00392, "x * 0.00392")],
)
def test_the_range_of_pixels(number, printed):
    model = build("float[N] x", "y = Mul(x, c)", c=number)
    calls(model, x_of(3))
    assert f"return {printed}\n" in code_of(model)
