"""If, Loop, Scan and SequenceMap."""

import itertools

import numpy as np
import pytest
import torch

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from tests.support import check, code_of, parse, randn

YES, NO = np.array(True), np.array(False)


def count(n):
    return np.array(n, dtype=np.int64)


def test_a_known_condition_leaves_one_branch():
    model = parse("""g (float[N,3] x) => (y) {
        s = Shape<start=1>(x)  three = Constant<value_ints=[3]>()  c = Equal(s, three)
        y = If(c) <then_branch = t () => (a) { a = Sin(x) },
                   else_branch = e () => (b) { b = Cos(x) }> }""")
    check(model, {"x": randn(2, 3)})
    assert "return torch.sin(x)" in code_of(model)


SQUEEZE_IF_ONE = """
    s = Shape<start=-1>(x)  one = Constant<value_ints=[1]>()  c = Equal(s, one)
    h = If(c) <then_branch = t () => (a) { a = Squeeze(x, one) },
               else_branch = e () => (b) { b = Identity(x) }>"""


def test_branches_of_different_rank():
    model = parse(
        f"""g (float[N,M] x) => (h, y, z) {{ {SQUEEZE_IF_ONE}
        y = Shape(h) z = Softmax(h) }}"""
    )
    check(model, {"x": randn(3, 1)}, {"x": randn(3, 2)}, {"x": randn(1, 1)})


def test_a_condition_on_shapes_compiles_into_one_graph():
    module = onnx2fx.load(parse(f"g (float[N,M] x) => (h) {{ {SQUEEZE_IF_ONE} }}"))
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert compiled(torch.ones(3, 1)).shape == (3,)
    assert compiled(torch.ones(3, 2)).shape == (3, 2)


def test_branches_of_different_size():
    model = parse("""g (float[2,3] x, bool c) => (y) {
        h = If(c) <then_branch = t () => (a) { a = Concat<axis=0>(x, x) },
                   else_branch = e () => (b) { b = Neg(x) }>
        y = Shape(h) }""")
    check(model, *({"x": randn(2, 3), "c": c} for c in (YES, NO)))


def test_shapes_pass_through_a_branch_as_numbers():
    model = parse("""g (float[N,6] x, bool[1] c) => (y) {
        s = If(c) <then_branch = t () => (a) { a = Constant<value_ints=[-1,2]>() },
                   else_branch = e () => (b) { b = Shape(x) }>
        y = Reshape(x, s) }""")
    check(model, *({"x": randn(2, 6), "c": c[None]} for c in (YES, NO)))
    assert "tolist" not in code_of(model)


def test_a_zero_from_a_branch_still_keeps_the_size():
    model = parse("""g (float[2,6] x, bool c) => (y) {
        s = If(c) <then_branch = t () => (a) { a = Constant<value_ints=[0,6]>() },
                   else_branch = e () => (b) { b = Constant<value_ints=[3,4]>() }>
        y = Reshape(x, s) }""")
    check(model, *({"x": randn(2, 6), "c": c} for c in (YES, NO)))


@pytest.mark.parametrize("bad", ["then", "else"])
def test_a_branch_for_another_rank_fails_only_when_taken(bad, tmp_path):
    good = {"then": "else", "else": "then"}[bad]
    model = parse(f"""g (float[2,3] x, bool c) => (y) {{
        h = If(c) <{bad}_branch = t () => (a) {{ a = Transpose<perm=[2,0,1]>(x) }},
                   {good}_branch = e () => (b) {{ b = Neg(x) }}>
        y = Exp(h) }}""")
    x, taken = randn(2, 3), np.array(bad == "then")
    module = check(model, {"x": x, "c": ~taken}, expected=[[np.exp(-x)]])
    for runnable in (module, onnx2fx.to_fx(model)):
        with pytest.raises(
            RuntimeError, match=f"the {bad} branch .* not a permutation"
        ):
            runnable(torch.tensor(x), torch.tensor(taken))
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert f"the {bad} branch" in warning


@pytest.mark.parametrize(
    ("first", "second", "error", "message"),
    [
        (
            "Transpose<perm=[0]>",
            "Transpose<perm=[0]>",
            InvalidModelError,
            "permutation",
        ),
        ("Cast<to=7>", "Neg", InvalidModelError, "float32 or int64"),
        ("SequenceConstruct", "Neg", InvalidModelError, "sequence on one path"),
        ("Neg<strange=1>", "Neg", UnsupportedError, "strange"),
    ],
)
def test_bad_branches_are_refused(first, second, error, message):
    model = parse(f"""g (float[2,3] x, bool c) => (y) {{
        y = If(c) <then_branch = t () => (a) {{ a = {first}(x) }},
                   else_branch = e () => (b) {{ b = {second}(x) }}> }}""")
    with pytest.raises(error, match=message):
        code_of(model)


def test_random_branches_are_not_merged():
    branch = """If(c) <then_branch = t () => (a) { a = RandomNormalLike(x) },
                       else_branch = e () => (b) { b = Neg(x) }>"""
    model = parse(f"g (float[9] x, bool c) => (y, z) {{ y = {branch} z = {branch} }}")
    y, z = onnx2fx.load(model)(torch.ones(9), torch.tensor(True))
    assert not torch.equal(y, z)


@pytest.mark.parametrize("trips", ["n", '""'])
@pytest.mark.parametrize("start", ["c", "yes", '""'])
def test_every_way_to_end_a_loop(trips, start):
    model = parse(f"""g (float[3] x, int64 n, bool c) => (y, ys) {{
        yes = Constant<value=bool{{1}}>()  limit = Constant<value_float=20.0>()
        y, ys = Loop({trips}, {start}, x) <body = b (int64 i, bool go, float[3] v)
            => (bool more, float[3] w, float[3] item) {{
            f = Cast<to=1>(i)  item = Add(v, f)  w = Add(item, v)
            total = ReduceSum<keepdims=0>(w)  more = Less(total, limit) }}> }}""")
    x = np.float32([0.5, 0.25, 0.25])
    options = itertools.product([-1, 0, 1, 2, 9], [YES, NO])
    check(model, *({"x": x, "n": count(n), "c": c} for n, c in options))


def test_heeding_a_condition_that_the_standard_ignores_warns(tmp_path):
    model = parse("""g (float[1] x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[1] v) => (more, w) {
            more = Not(go)  w = Add(v, v) }> }""")
    check(model, {"x": randn(1), "n": count(4)})
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert "no initial condition" in warning


@pytest.mark.parametrize(
    "update",
    [
        "w = Concat<axis=0>(v, x)",
        "w = Transpose(v)",
        "w = Unsqueeze(v, zero)",
        "w = ReduceSum(v, zero)",
        "w = ReduceSum<keepdims=0>(v)",
    ],
)
@pytest.mark.parametrize("declared", ["2,3", "N,M"])
def test_a_carried_value_changes_shape(update, declared):
    model = parse(f"""g (float[{declared}] x, int64 n) => (y, s, sizes) {{
        zero = Constant<value_ints=[0]>()
        y, sizes = Loop(n, "", x) <body = b (int64 i, bool go, float[] v)
            => (bool more, float[] w, int64 size) {{
            more = Identity(go)  {update}  size = Size(v) }}>
        s = Shape(y) }}""")
    check(model, *({"x": randn(2, 3), "n": count(n)} for n in range(4)))


def test_a_change_that_takes_several_trips_to_show():
    model = parse("""g (float[1] x, int64 n) => (s) {
        p, q, r = Loop(n, "", x, x, x)
            <body = b (int64 i, bool go, float[?] a, float[?] b, float[?] c)
            => (more, a2, b2, c2) { more = Identity(go)
            a2 = Identity(b)  b2 = Identity(c)  c2 = Concat<axis=0>(c, c) }>
        s = Shape(p) }""")
    check(model, *({"x": randn(1), "n": count(n)} for n in range(6)))


def test_zero_trips_give_the_shape_that_an_item_would_have():
    model = parse("""g (float[N,3] x, int64 n) => (ys, s) {
        ys = Loop(n, "") <body = b (int64 i, bool go) => (more, item) {
            more = Identity(go)  item = Cast<to=6>(x) }>
        s = Shape(ys) }""")
    expected = [[np.zeros((0, 2, 3), np.int32), np.int64([0, 2, 3])]]
    check(model, {"x": randn(2, 3), "n": count(0)}, expected=expected)
    check(model, {"x": randn(2, 3), "n": count(2)})


def test_a_size_from_inside_the_loop_is_read_again_outside():
    model = parse("""g (float[N] x, int64 n) => (s) {
        ys = Loop(n, "") <body = b (int64 i, bool go) => (more, int64[1,?] item) {
            more = Identity(go)  item = NonZero(x) }>
        s = Shape(ys) }""")
    check(model, *({"x": np.float32([1, 0, 2]), "n": count(n)} for n in (0, 2)))


@pytest.mark.parametrize("operation", ["Add", "Sub"])
def test_a_counter_stays_a_python_number(operation):
    model = parse(f"""g (float[N] x, int64 n) => (y, ys) {{
        zero = Constant<value_int=0>()  two = Constant<value_int=2>()
        three = Constant<value_int=3>()
        y, ys = Loop(n, "", zero) <body = b (int64 i, bool go, int64 k)
            => (more, k2, float item) {{ more = Identity(go)
            k2 = {operation}(k, two)  j = Div(k2, three)  item = Gather(x, j) }}> }}""")
    check(model, *({"x": randn(5), "n": count(n)} for n in (0, 1, 5)))
    assert "count = 0" in code_of(model)


def test_a_counter_that_meets_data_becomes_a_tensor():
    model = parse("""g (int64[N] x, int64 n) => (y) {
        zero = Constant<value_int=0>()
        y = Loop(n, "", zero) <body = b (int64 i, bool go, int64 k) => (more, k2) {
            more = Identity(go)  item = Gather(x, i)  k2 = Add(k, item) }> }""")
    check(model, *({"x": np.int64([4, -9, 2]), "n": count(n)} for n in (0, 3)))


def test_gradients_reach_a_weight_inside_a_loop():
    model = parse(
        """g (float[1,3] x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[1,3] v) => (more, w) {
            more = Identity(go)  w = MatMul(v, weight) }> }""",
        weight=randn(3, 3),
    )
    module = check(model, {"x": randn(1, 3), "n": count(3)})
    module(torch.ones(1, 3), torch.tensor(3)).sum().backward()
    [parameter] = module.parameters()
    assert parameter.grad.abs().min() > 0


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions=[1,0], scan_output_directions=[0,1]",
        ", scan_input_axes=[-1,1], scan_output_axes=[1,-1]",
        ", scan_input_axes=[1,0], scan_input_directions=[1,1], scan_output_axes=[-2,1],"
        " scan_output_directions=[1,1]",
    ],
)
@pytest.mark.parametrize("declared", ["3,3", "N,M"])
def test_scan(attributes, declared):
    model = parse(f"""g (float[3] s, float[{declared}] a, float[{declared}] b)
        => (t, ys, zs) {{
        t, ys, zs = Scan(s, a, b) <num_scan_inputs=2 {attributes},
            body = f (float[3] v, float[3] p, float[3] q) => (w, y, z) {{
            y = Mul(v, p)  w = Add(y, q)  z = Neg(w) }}> }}""")
    check(model, {"s": randn(3), "a": randn(3, 3), "b": randn(3, 3, seed=1)})


def test_scan_of_nothing():
    model = parse("""g (float[3] s, float[T,3] a) => (t, ys) {
        t, ys = Scan(s, a) <num_scan_inputs=1, scan_output_axes=[1],
            body = f (v, p) => (w, y) { w = Add(v, p)  y = Neg(w) }> }""")
    check(model, {"s": randn(3), "a": randn(0, 3)}, expected=[[randn(3), randn(3, 0)]])


@pytest.mark.parametrize("lengths", ['""', "lengths"])
@pytest.mark.parametrize("direction", [0, 1])
def test_scan_in_opset_8(lengths, direction):
    model = parse(
        f"""g (int64[B] lengths, float[B,2] s, float[B,T,2] a) => (t, ys) {{
        t, ys = Scan({lengths}, s, a) <num_scan_inputs=1, directions=[{direction}],
            body = f (float[2] v, float[2] p) => (float[2] w, float[2] y) {{
            y = Mul(v, p)  w = Add(y, p) }}> }}""",
        opset=8,
    )
    check(
        model, {"lengths": np.int64([4, 1, 2]), "s": randn(3, 2), "a": randn(3, 4, 2)}
    )


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("num_scan_inputs=2", "differ in length"),
        ("num_scan_inputs=3", "can't scan 3 of 2"),
        ("num_scan_inputs=2, scan_input_axes=[0]", "should have 2 entries"),
    ],
)
def test_bad_scans_are_refused(attributes, message):
    model = parse(f"""g (float[2] a, float[3] b) => (ys) {{
        ys = Scan(a, b) <{attributes}, body = f (p, q) => (y) {{
            y = Add(p, q) }}> }}""")
    with pytest.raises(InvalidModelError, match=message):
        code_of(model)


def test_sequence_map_over_items_of_different_size():
    model = parse("""g (seq(float[?]) xs, float[1] k) => (ys, sizes) {
        ys, sizes = SequenceMap(xs, k) <body = f (float[?] x, float[1] scale)
            => (float[?] y, int64[1] s) { y = Mul(x, scale)  s = Shape(x) }> }""")
    check(model, *({"xs": xs, "k": randn(1)} for xs in ([randn(2), randn(5)], [])))


def test_a_loop_that_only_gathers_still_tests_its_condition():
    model = parse("""g (float[3] x, int64 n, bool c) => (ys) {
        ys = Loop(n, c) <body = b (int64 i, bool go) => (more, float[3] item) {
            more = Identity(c)  item = Neg(x) }> }""")
    check(model, *({"x": randn(3), "n": count(2), "c": c} for c in (YES, NO)))
