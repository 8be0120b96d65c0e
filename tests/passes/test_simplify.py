import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.passes.support import build, calls, find, randn, tensors_of, x_of

CONSTANTS = {
    **{f"at{i}": [i] for i in range(7)},
    **{"zero": 0.0, "half": 0.5, "one": 1.0, "nearly": 1.000001, "ones": [[[[1.0]]]]},
    **{"flat": [-1], "same": [0, 4, 6], "wide": [0, 24], "thirds": [2, 2, 2]},
}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Mul(x, one) b = Add(zero, a) c = Div(b, one) y = Abs(c)", {"abs": 1}),
        ("y = Mul(x, nearly)", {"mul": 1}),
        ("y = Mul(x, ones)", {"mul": 1}),
        ("y = Sub(zero, x)", {"sub": 1}),
        ("a = Cast<to=11>(x) b = Cast<to=1>(a) y = Abs(b)", {"abs": 1}),
        ("a = Cast<to=6>(x) y = Cast<to=1>(a)", {"to": 2}),
        ("y = Transpose<perm=[0, 2, 1]>(x)", {"transpose": 1}),
        (
            "a = Transpose<perm=[1, 2, 0]>(x) y = Transpose<perm=[1, 2, 0]>(a)",
            {"permute": 1},
        ),
        ("a = Transpose(x) b = Transpose(a) y = Abs(b)", {"abs": 1}),
        ("a = Reshape(x, same) y = Abs(a)", {"abs": 1}),
        ("a = Reshape(x, wide) y = Reshape(a, flat)", {"reshape": 1}),
        ("a = Unsqueeze(x, at1) y = Unsqueeze(a, at2)", {"getitem": 1}),
        ("a = Unsqueeze(x, at1) b = Squeeze(a, at1) y = Abs(b)", {"abs": 1}),
        ("a = Slice(x, at1, at3, at1) y = Slice(a, at1, at5, at2)", {"getitem": 1}),
        ("a = Slice(x, at1, at3, at0) y = Slice(a, at1, at5, at0)", {"getitem": 2}),
        ("a = Abs(x) b = Abs(x) y = Add(a, b)", {"abs": 1, "add": 1}),
        ("m = Less(x, zero) y = Where(m, half, x)", {"lt": 1, "masked_fill": 1}),
        ("a = Max(x, half) y = Min(a, one)", {"clamp": 1}),
        ("a = Min(x, half) y = Max(a, one)", {"clamp": 2}),
        (
            """a = Slice(x, at0, at1, at1) m = Less(a, zero) s = Shape(x)
            e = Expand(m, s) y = Where(e, half, one)""",
            {"getitem": 1, "lt": 1, "where": 1, "to": 1, "expand": 1},
        ),
        ("a = Abs(x) r = Sqrt(a) y = Div(one, r)", {"abs": 1, "rsqrt": 1}),
        (
            "a = Slice(x, at0, at1, at1) s = Shape(x) e = Expand(a, s) y = Mul(x, e)",
            {"getitem": 1, "mul": 1},
        ),
        (
            "a = Slice(x, at0, at1, at1) s = Shape(x) e = Expand(a, s) y = Mul(a, e)",
            {"getitem": 1, "expand": 1, "mul": 1},
        ),
        (
            "a = Unsqueeze(x, at1) y = Concat<axis=1>(a, a)",
            {"stack": 1},
        ),
        (
            "a = Unsqueeze(x, at1) y = Concat<axis=2>(a, a)",
            {"unsqueeze": 1, "cat": 1},
        ),
        (
            "a = Slice(x, at3, at6, at2) b = Slice(x, at0, at3, at2) y = Sub(a, b)",
            {"chunk": 1, "getitem": 2, "sub": 1},
        ),
        (
            "a = Slice(x, at0, at1, at2) b = Slice(x, at1, at6, at2) y = Sub(a, b)",
            {"split": 1, "getitem": 2, "sub": 1},
        ),
        (
            "a = Slice(x, at0, at3, at2) b = Slice(x, at2, at5, at2) y = Sub(a, b)",
            {"getitem": 2, "sub": 1},
        ),
        (
            """a, b, c, d = Split<axis=1, num_outputs=4>(x) e = Squeeze(a, at1)
            f = Squeeze(b, at1) g = Squeeze(c, at1) h = Squeeze(d, at1)
            y = Concat<axis=0>(h, e, g, f)""",
            {"unbind": 1, "getitem": 4, "cat": 1},
        ),
        (
            "a = Abs(x) c = Concat<axis=2>(a, x) y = Slice(c, at0, at6, at2)",
            {"abs": 1},
        ),
        (
            "a = Abs(x) c = Concat<axis=2>(a, x) y = Slice(c, at0, at5, at2)",
            {"abs": 1, "cat": 1, "getitem": 1},
        ),
        (
            """b = Abs(x) w = Sigmoid(x) d = Sub(b, x) m = Less(w, half) p = Mul(w, d)
            l = Add(x, p) r = Sub(one, w) q = Mul(d, r) h = Sub(b, q)
            y = Where(m, l, h)""",
            {"abs": 1, "sigmoid": 1, "lerp": 1},
        ),
    ],
)
def test_simplifies(body, expected):
    model = build("float[N, 4, 6] x", body, **CONSTANTS)
    assert calls(model, x_of(3, 4, 6), x_of(1, 4, 6)) == expected


def test_random_draws_are_not_shared():
    body = "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"
    assert len(find(build("float[3] x", body), "randn_like")) == 2


def test_zeros_of_either_sign_are_not_shared():
    body = "a = Div(x, plus) b = Div(x, minus) y = Concat<axis=0>(a, b)"
    model = build("float[3] x", body, plus=0.0, minus=-0.0)
    assert calls(model, x_of(3))["truediv"] == 2


def test_equal_parameters_are_not_shared():
    body = "a = Mul(x, a_weight) b = Mul(x, b_weight) y = Add(a, b)"
    model = build("float[3] x", body, a_weight=randn(3), b_weight=randn(3))
    assert calls(model, x_of(3))["mul"] == 2


@pytest.mark.parametrize(("second", "count"), [("layer.0", 0), ("layer.1", 2)])
def test_views_do_not_merge_across_repeated_blocks(second, count):
    model = build("float[2, 3] x", "a = Transpose(x) b = Transpose(a) y = Abs(b)")
    model.graph.node[0].name = "/layer.0/Transpose"
    model.graph.node[1].name = f"/{second}/Transpose_1"
    assert calls(model, x_of(2, 3)).get("transpose", 0) == count


def test_simplifies_inside_a_branch():
    body = """y = If(c) <
        then_branch = a () => (float[3] p) { s = Sigmoid(x) p = Mul(x, s) },
        else_branch = b () => (float[3] q) { q = Neg(x) }>"""
    model = build("float[3] x, bool c", body)
    found = calls(model, *({**x_of(3), "c": np.array(c)} for c in (True, False)))
    assert "silu" in found


@pytest.mark.parametrize(("size", "folds"), [(100, True), (1000, False)])
def test_folds_a_grid_unless_it_is_large(size, folds):
    body = """r = Range(zero, size, one) c = Unsqueeze(r, at1) s = Add(r, c) g = Sqrt(s)
        y = Add(x, g)"""
    model = build("float[1] x", body, size=float(size), **CONSTANTS)
    assert (calls(model, x_of(1)) == {"add": 1}) == folds
    assert max((data.numel for data in tensors_of(model)), default=0) <= 100**2


def test_a_plain_range_is_not_folded():
    body = "r = Range(zero, size, one) y = Add(x, r)"
    model = build("float[1] x", body, size=100.0, **CONSTANTS)
    assert calls(model, x_of(1)) == {"arange": 1, "add": 1}


def test_quantised_weights_are_not_folded():
    body = "w = DequantizeLinear(q, half) y = MatMul(x, w)"
    weights = np.arange(120, dtype=np.int8).reshape(10, 12)
    model = build("float[2, 10] x", body, q=weights, half=0.5)
    calls(model, x_of(2, 10))
    assert [data.dtype.itemsize for data in tensors_of(model) if data.numel > 1] == [1]


@given(st.data())
def test_chains_of_views(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    varies = data.draw(st.lists(st.booleans(), min_size=3, max_size=3))
    declared = [f"d{a}" if varies[a] else str(size) for a, size in enumerate(shape)]
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    value, lines, constants = x, ["v0 = Identity(x)"], {}
    for step in range(data.draw(st.integers(2, 6))):
        value, op, operands = draw_view(data, value)
        names = [f"c{step}_{i}" for i in range(len(operands))]
        constants.update(zip(names, map(np.int64, operands), strict=True))
        lines.append(f"v{step + 1} = {op}({', '.join([f'v{step}', *names])})")
    outputs = {len(lines) - 1, data.draw(st.integers(1, len(lines) - 1))}
    model = build(
        f"float[{', '.join(declared)}] x",
        " ".join(lines),
        ", ".join(f"v{step}" for step in sorted(outputs)),
        **constants,
    )
    calls(model, {"x": x})


def draw_view(data, x):
    kinds = ["Unsqueeze", *["Slice", "Gather", "Transpose", "Reshape"] * bool(x.ndim)]
    kind = data.draw(st.sampled_from([*kinds, *["Squeeze"] * (1 in x.shape)]))
    if kind == "Unsqueeze":
        axis = data.draw(st.integers(-x.ndim - 1, x.ndim))
        return np.expand_dims(x, axis), kind, [[axis]]
    if kind == "Squeeze":
        return x.squeeze(x.shape.index(1)), kind, [[x.shape.index(1)]]
    order = data.draw(st.permutations(range(x.ndim)))
    if kind == "Transpose":
        return x.transpose(order), f"Transpose<perm={list(order)}>", []
    if kind == "Reshape":
        sizes = [-1, *(x.shape[axis] for axis in order[data.draw(st.integers(1, 2)) :])]
        return x.reshape(sizes), kind, [sizes]
    axis, size = order[0], x.shape[order[0]]
    start = data.draw(st.integers(-size, size - 1))
    if kind == "Gather":
        return x.take(start, axis), f"Gather<axis={axis}>", [start]
    stop, step = (
        data.draw(st.integers(start % size + 1, 5 * size)),
        data.draw(st.integers(1, 2)),
    )
    picks = range(size)[start:stop:step]
    return x.take(picks, axis), kind, [[start], [stop], [axis], [step]]


@pytest.mark.parametrize("op", ["Min", "Max"])
@pytest.mark.parametrize(("like", "clamps"), [("x", True), ("wide", False)])
def test_a_filled_tensor_as_a_bound_is_a_clamp(op, like, clamps):
    body = f"""s = Shape({like}) c = ConstantOfShape<value = int64[1] {{2}}>(s)
        y = {op}(x, c)"""
    model = build("int64[N] x, int64[M, N] wide", body)
    feeds = {"x": np.arange(5), "wide": np.zeros((3, 5), np.int64)}
    assert (calls(model, feeds) == {"clamp": 1}) == clamps
