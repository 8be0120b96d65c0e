import numpy as np
import pytest

from onnx2fx.ir.nodes import info
from tests.passes.support import build, calls, find, randn

NUMBERS = {"zero": 0, "one": 1, "at0": [0], "at1": [1], "last": [-1]}
RANGES = """shape = Shape(m) b = Gather(shape, zero) n = Gather(shape, one)
    i = Range(zero, b, one) j = Range({start}, n, one)
    rows = Unsqueeze(i, after) columns = Unsqueeze(j, before) """
FLAT = """f = Flatten<axis=2>(m) o = Mul(rows, n) k = Add(columns, o) g = Gather(f, k)
    s = Shape(k) r = Reshape(g, last) y = Reshape(r, s)"""
STACKED = """k = Max(rows, columns) s = Shape(k) a = Expand(rows, s)
    c = Expand(columns, s) u = Unsqueeze(a, last) v = Unsqueeze(c, last)
    w = Concat<axis=-1>(u, v) y = GatherND(m, w)"""
MASKS = [{"m": randn(2, 5) > 0}, {"m": randn(1, 3) > 0}]


@pytest.mark.parametrize("body", [FLAT, STACKED])
@pytest.mark.parametrize(("start", "whole"), [("zero", True), ("one", False)])
def test_a_mask_indexed_by_whole_ranges(body, start, whole):
    body = RANGES.format(start=start) + body
    model = build("bool[B, N] m", body, after=[1, 2, 3], before=[0, 1, 2], **NUMBERS)
    assert (calls(model, *MASKS) == {"getitem": 1}) == whole


def test_ranges_in_another_order_transpose():
    body = RANGES.format(start="zero") + STACKED
    model = build("bool[B, N] m", body, after=[0], before=[1], **NUMBERS)
    assert "arange" in calls(model, *MASKS)


@pytest.mark.parametrize(("bound", "always"), [("zero", True), ("one", False)])
def test_a_comparison_that_always_holds(bound, always):
    body = RANGES.format(start="zero") + (
        f"t = GreaterOrEqual(rows, {bound}) e = Unsqueeze(m, at0) y = And(t, e)"
    )
    model = build("bool[B, N] m", body, after=[1, 2], before=[0], **NUMBERS)
    assert (calls(model, *MASKS) == {"unsqueeze": 1, "expand": 1}) == always


@pytest.mark.parametrize(("first", "counts"), [(0, True), (-1, False)])
def test_stored_positions(first, counts):
    body = """n = Shape<start=1, end=2>(x) p = Slice(ids, at0, n, at1)
        e = Gather(table_weight, p) y = Add(x, e)"""
    ids = np.arange(first, first + 80).clip(0)[None]
    model = build(
        "float[B, N, 3] x", body, ids=ids, table_weight=randn(80, 3), **NUMBERS
    )
    found = calls(model, {"x": randn(2, 80, 3)}, {"x": randn(2, 1, 3)})
    assert ("arange" in found) == counts


@pytest.mark.parametrize(("search", "inside"), [("m", True), ("wide", False)])
def test_one_element_per_row(search, inside):
    body = f"""shape = Shape(x) b = Gather(shape, zero) n = Gather(shape, one)
        wide = Concat<axis=1>(m, m) found = ArgMax<axis=1, keepdims=0>({search})
        i = Range(zero, b, one) o = Mul(i, n) k = Add(found, o) f = Flatten<axis=2>(x)
        y = Gather(f, k)"""
    model = build("float[B, N, 3] x, float[B, N] m", body, **NUMBERS)
    found = calls(model, {"x": randn(2, 5, 3), "m": randn(2, 5)})
    assert ("flatten" not in found) == inside


@pytest.mark.parametrize(("order", "name"), [(1, "reshape"), (-1, "getitem")])
def test_a_fixed_index_of_every_element(order, name):
    index = np.arange(12)[::order].reshape(3, 4)
    model = build("float[12] x", "y = Gather(x, index)", index=index)
    assert calls(model, {"x": randn(12)}) == {name: 1}


@pytest.mark.parametrize(("low", "count"), [(0, 2), (-2, 3)])
def test_clamped_indices_need_no_wrapping(low, count):
    body = "c = Clip(i, low, high) y = GatherElements(x, c)"
    model = build("float[4] x, int64[3] i", body, low=low, high=3)
    assert len(calls(model, {"x": randn(4), "i": np.array([-9, 1, 9])})) == count


def test_stacked_indices_of_a_scatter():
    body = """u = Unsqueeze(i, last) v = Unsqueeze(j, last) w = Concat<axis=-1>(u, v)
        y = ScatterND(x, w, z)"""
    model = build("float[3, 4] x, int64[2] i, int64[2] j, float[2] z", body, **NUMBERS)
    feeds = {"x": randn(3, 4), "i": np.array([0, -1]), "j": np.array([3, 1])}
    assert calls(model, feeds | {"z": randn(2)}) == {"index_put": 1}


def test_a_mask_is_computed_without_its_leading_axes():
    body = RANGES.format(start="zero") + (
        "d = Sub(rows, columns) a = Abs(d) y = LessOrEqual(a, one)"
    )
    model = build("bool[B, N] m", body, after=[0, 1, 3], before=[0, 1, 2], **NUMBERS)
    calls(model, *MASKS)
    assert [info(node).rank for node in find(model, "le")] == [2]


def test_an_image_mask_indexed_by_whole_ranges():
    body = "m = Flatten(image) " + RANGES.format(start="zero") + FLAT
    body = body.replace("n = Gather(shape, one)", "n = Mul(h, w)")
    sizes = "all = Shape(image) h = Gather(all, one) w = Gather(all, two) "
    axes = {"after": [1, 2, 3], "before": [0, 1, 2]}
    model = build("bool[B, H, W] image", sizes + body, two=2, **axes, **NUMBERS)
    assert "arange" not in calls(model, {"image": randn(2, 3, 5) > 0})


def test_an_expand_goes_once_the_positions_show_it_to_be_needless():
    body = """n = Shape<start=1, end=2>(x) p = Slice(ids, at0, n, at1)
        e = Gather(table_weight, p) a = Add(x, e) s = Shape(a) w = Expand(x, s)
        y = Concat<axis=2>(a, w)"""
    constants = {"ids": np.arange(80)[None], "table_weight": randn(80, 3), **NUMBERS}
    model = build("float[B, N, 3] x", body, **constants)
    assert "expand" not in calls(model, {"x": randn(2, 5, 3)}, {"x": randn(2, 1, 3)})
