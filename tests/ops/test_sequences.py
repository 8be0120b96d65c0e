"""Sequences and optionals."""

import numpy as np
import pytest

from onnx2fx.errors import InvalidModelError
from tests.support import check, code_of, parse, randn, single

ITEMS = [randn(1, 2), randn(2, 2), randn(3, 2)]
SOURCES = {
    "input": ("seq(float[?,2]) s", "", {"s": ITEMS}),
    "constructed": (
        "float[1,2] a, float[N,2] b, float[3,2] c",
        "s = SequenceConstruct(a, b, c)",
        dict(zip("abc", ITEMS, strict=True)),
    ),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("position", [-3, -1, 0, 1, 2, "p"])
def test_insert_erase_and_read(source, position):
    inputs, construction, feeds = SOURCES[source]
    place = "Identity(p)" if position == "p" else f"Constant<value_int={position}>()"
    model = parse(f"""g ({inputs}, float[4,2] x, int64 p) => (t, u, v, w, y, z, n) {{
        {construction}  q = {place}
        t = SequenceInsert(s, x, q)  u = SequenceErase(s, q)  item = SequenceAt(t, q)
        v = SequenceInsert(s, x)  w = SequenceErase(s)  y = Shape(item)
        z = ConcatFromSequence<axis=-2>(t)  n = SequenceLength(u) }}""")
    check(model, *({**feeds, "x": randn(4, 2), "p": np.array(p)} for p in (-3, -1, 2)))


@pytest.mark.parametrize("shapes", ["static", "symbolic", "unranked"])
@pytest.mark.parametrize("fixed", [(), (1,)])
@pytest.mark.parametrize(
    ("length", "split", "keepdims"),
    [
        (3, None, 0),
        (20, None, 0),
        (20, None, 1),
        (0, None, 1),
        (5, 2, 1),
        (0, 2, 1),
        (5, [1, 0, 4], 0),
    ],
)
def test_split(length, split, keepdims, fixed, shapes):
    sizes = None if split is None else np.int64(split)
    options = {"fixed": fixed, "shapes": shapes, "keepdims": keepdims, "axis": -1}
    check(*single("SplitToSequence", randn(2, length), sizes, **options))


def test_parts_of_unequal_size_are_not_taken_to_be_equal():
    model = parse("""g (float[N] x) => (y) {
        two = Constant<value_int=2>()  last = Constant<value_int=-1>()
        zero = Constant<value_int=0>()  s = SplitToSequence(x, two)
        a = SequenceAt(s, zero)  b = SequenceAt(s, last)
        p = Shape(a)  q = Shape(b)  y = Sub(p, q) }""")
    check(model, {"x": randn(5)}, {"x": randn(4)})


def test_a_list_that_is_only_taken_apart_is_not_built():
    model = parse("""g (float[2,3] x) => (y) {
        zero = Constant<value_int=0>()  one = Constant<value_int=1>()
        s = SplitToSequence<keepdims=0>(x)
        a = SequenceAt(s, zero)  b = SequenceAt(s, one)  y = Sub(a, b) }""")
    check(model, {"x": randn(2, 3)})
    assert "[" not in code_of(model).partition("def forward")[2]


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_sequence_built_by_a_loop(axis, new_axis):
    model = parse(f"""g (float[N,3] x, int64 n) => (y, size, s) {{
        empty = SequenceEmpty()
        s = Loop(n, "", empty) <body = b (int64 i, bool go, seq(float[]) t)
            => (more, u) {{
            more = Identity(go)  f = Cast<to=1>(i)  item = Add(x, f)
            u = SequenceInsert(t, item) }}>
        y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(s)
        size = Shape(y) }}""")
    check(model, *({"x": randn(2, 3), "n": np.array(n)} for n in (1, 3)))


def test_an_optional_from_a_branch():
    model = parse("""g (float[3] x, bool c) => (has, y) {
        o = If(c) <then_branch = t () => (a) { a = Optional(x) },
                   else_branch = e () => (b) { b = Optional<type=float[3]>() }>
        has = OptionalHasElement(o)
        y = If(has) <then_branch = t () => (p) {
            v = OptionalGetElement(o) p = Mul(v, v) },
                     else_branch = e () => (q) { q = Neg(x) }> }""")
    x = randn(3)
    feeds = [{"x": x, "c": np.array(c)} for c in (True, False)]
    check(model, *feeds, expected=[[np.array(True), x * x], [np.array(False), -x]])


def test_an_optional_input_may_be_none():
    model = parse("""g (optional(float[N]) o) => (has, same) {
        has = OptionalHasElement(o)  same = Identity(o) }""")
    expected = [[np.array(False), None], [np.array(True), randn(2)]]
    check(model, {"o": None}, {"o": randn(2)}, expected=expected)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "no position 1"),
        ("s = SequenceEmpty() y = SequenceErase(s)", "no position -1"),
        ("y = SequenceLength(x)", "expected a sequence"),
        ("y = SequenceConstruct(x, one)", "float32 and int64"),
        ("o = Optional<type=float[3]>() y = OptionalGetElement(o)", "is empty"),
    ],
)
def test_bad_nodes_are_refused(nodes, message):
    model = parse(f"g (float[3] x) => (y) {{ one = Constant<value_int=1>() {nodes} }}")
    with pytest.raises(InvalidModelError, match=message):
        code_of(model)
