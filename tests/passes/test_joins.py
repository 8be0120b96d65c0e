import pytest

from tests.passes.support import build, calls, exported, randn, x_of
from tests.support import code_of

CUT = """a = Slice(x, start, end, one) b = Slice(x, zero, stop, one)
    y = Concat<axis=1>(a, b)"""
NUMBERS = {"end": [2**62], "one": [1], "zero": [0]}


@pytest.mark.parametrize(
    ("size", "start", "stop", "shift"),
    [
        (7, 2, 2, -2),
        (7, -2, 5, 2),
        (7, 2, 3, None),
        ("N", -1, -1, 1),
        ("N", 3, 3, None),  # two elements aren't rolled by it
    ],
)
def test_two_slices_that_swap_places(size, start, stop, shift):
    model = build(f"float[2, {size}, 3] x", CUT, start=[start], stop=[stop], **NUMBERS)
    found = calls(model, x_of(2, 7, 3), *[x_of(2, 2, 3)] * (size == "N"))
    assert ("roll" in found) == bool(shift)
    assert not shift or f"x.roll({shift}, dims=1)" in code_of(model)


@pytest.mark.parametrize(("axis", "name"), [(1, "roll"), (0, "cat")])
def test_a_cut_that_wraps_around_the_length(axis, name):
    body = f"n = Shape<start={axis}, end={axis + 1}>(x) start = Mod(three, n) "
    body += CUT.replace("stop", "start")
    model = build("float[B, N] x", body, three=[3], **NUMBERS)
    assert name in calls(model, x_of(2, 7), x_of(4, 2))


@pytest.mark.parametrize(
    ("sizes", "axis", "shift"),
    [([2, 5], 1, -2), ([6, 1], -1, 1), ([3, 3], 1, None), ([2, 2], 0, None)],
)
def test_two_parts_of_a_split_that_swap_places(sizes, axis, shift):
    body = f"a, b = Split<axis=1>(x, sizes) y = Concat<axis={axis}>(b, a)"
    model = build(f"float[2, {sum(sizes)}] x", body, sizes=sizes)
    assert ("roll" in calls(model, x_of(2, sum(sizes)))) == bool(shift)
    assert not shift or f"x.roll({shift}, dims=" in code_of(model)


@pytest.mark.parametrize(("axes", "count"), [((1, 2), 1), ((1, 1), 2)])
def test_rolls_along_several_axes(axes, count):
    model = exported(lambda x: x.roll((-3, 1), axes), randn(2, 7, 7, 3))
    assert calls(model, x_of(2, 7, 7, 3)) == {"roll": count}


@pytest.mark.parametrize(
    ("axis", "outputs", "count"), [(-1, "y", 1), (0, "y", 2), (1, "y, j", 2)]
)
def test_joins_within_joins(axis, outputs, count):
    body = f"""a = Exp(x) b = Sin(x) i = Concat<axis=1>(a, b) j = Concat<axis=1>(i, x)
        y = Concat<axis={axis}>(z, j)"""
    model = build("float[2, 3] x, float[2, 9] z", body, outputs)
    assert calls(model, x_of(2, 3) | {"z": randn(2, 9)})["cat"] == count


@pytest.mark.parametrize(("axis", "name"), [(1, "stack"), (2, "cat")])
def test_slices_with_a_new_axis_are_stacked(axis, name):
    body = f"""s = Slice(x, one, end, one) a = Unsqueeze(s, one) b = Unsqueeze(z, one)
        y = Concat<axis={axis}>(a, b)"""
    model = build("float[2, 4] x, float[2, 3] z", body, **NUMBERS)
    assert name in calls(model, x_of(2, 4) | {"z": randn(2, 3)})


@pytest.mark.parametrize(("step", "count"), [(2, 2), (1, 3)])
def test_each_quarter_of_an_image_is_one_slice(step, count):
    def quarters(x):
        rows = x[:, 1::step]
        return rows[:, :, ::2] + rows[:, :, 1::2]

    model = exported(quarters, randn(1, 4, 4))
    assert calls(model, x_of(1, 4, 4))["getitem"] == count


@pytest.mark.parametrize("sign", ["Identity", "Neg"])
@pytest.mark.parametrize(("axis", "name"), [(1, "roll"), (0, "cat")])
def test_a_cut_at_a_part_of_the_length(axis, name, sign):
    body = f"""n = Shape<start={axis}, end={axis + 1}>(x) part = Div(n, three)
        start = {sign}(part) {CUT.replace("stop", "start")}"""
    model = build("float[B, N] x", body, three=[3], **NUMBERS)
    assert name in calls(model, x_of(3, 7), x_of(9, 2))
