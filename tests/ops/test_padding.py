import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.ops.geometry import declared_shapes, numbers
from tests.support import check, code_of, parse, randn, single


@given(st.data(), st.sampled_from([2, 11, 13, 18, 19, 25]), declared_shapes)
def test_pad(data, opset, shapes):
    rank = data.draw(st.integers(1, 5))
    x = randn(*data.draw(numbers(rank, 3, 4)))
    modes = ["constant", "reflect", "edge"] + ["wrap"] * (opset >= 19)
    mode = data.draw(st.sampled_from(modes))
    axes = list(range(rank))
    chosen = opset >= 18 and data.draw(st.booleans())
    if chosen:
        axes = data.draw(st.permutations(axes))[: data.draw(st.integers(1, rank))]
        axes = [axis - rank * data.draw(st.integers(0, 1)) for axis in axes]
    untouched = data.draw(st.integers(0, min(len(axes), 2)))
    begins, ends = [0] * untouched, [0] * untouched
    for axis in axes[untouched:]:
        pair = data.draw(numbers(2, -1, 5))
        if mode == "reflect":  # onnxruntime reflects only once
            left = x.shape[axis] + sum(min(n, 0) for n in pair)
            pair = [min(n, left - 1) for n in pair]
        begins.append(pair[0])
        ends.append(pair[1])
    attrs = {"opset": opset, "shapes": shapes, "mode": mode}
    if opset == 2:
        check(*single("Pad", x, pads=begins + ends, value=1.5, **attrs))
        return
    dtype = data.draw(st.sampled_from([np.float32, np.float64, np.int32]))
    value = dtype(-2.5) if data.draw(st.booleans()) else None
    fixed = data.draw(st.sampled_from([(1, 2, 3), (1, 3), (3,), ()]))
    inputs = [(x * 9).astype(dtype), begins + ends, value] + [axes] * chosen
    check(*single("Pad", *inputs, fixed=fixed, **attrs))


@pytest.mark.parametrize("mode", ["reflect", "wrap", "edge"])
@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.uint8])
def test_pads_longer_than_the_axis(mode, dtype):
    x = (np.arange(6) % 4).reshape(1, 2, 3).astype(dtype)
    model, feeds = single("Pad", x, [0, 3, 7, 0, 0, 4], fixed=[1], opset=19, mode=mode)
    check(model, feeds, expected=[[np.pad(x, [(0, 0), (3, 0), (7, 4)], mode)]])


def test_large_integer_value_is_exact():
    check(*single("Pad", np.arange(3), [1, 1], np.int64(2**62 + 1), fixed=[1, 2]))


def test_opset_1():
    x = randn(2, 3)
    model, feeds = single("Pad", x, opset=1, paddings=[0, 2, 1, 0], value=3.0)
    check(model, feeds, expected=[[np.pad(x, [(0, 1), (2, 0)], constant_values=3)]])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_pads_computed_from_the_shape(mode):
    model = parse(f"""g (float[1,2,N] x) => (y, shape)
        <int64[1] four = {{4}}, int64[5] zeros = {{0, 0, 0, 0, 0}}> {{
        n = Shape <start = 2> (x)
        over = Mod (n, four)
        more = Sub (four, over)
        pads = Concat <axis = 0> (zeros, more)
        y = Pad <mode = "{mode}"> (x, pads)
        shape = Shape (y)
    }}""")
    check(model, {"x": randn(1, 2, 5)}, {"x": randn(1, 2, 8)})


@pytest.mark.parametrize(
    ("mode", "pads", "printed"),
    [
        ("constant", [0, 0, 0, 0, 0, 0, 1, 1], "F.pad(x0, (0, 1, 0, 1))"),
        ("reflect", [0, 0, 1, 2, 0, 0, 1, 2], '(x0, (2, 2, 1, 1), mode="reflect")'),
        ("edge", [0, 0, 0, 2, 0, 0, 0, 1], '(x0, (2, 1, 0, 0), mode="replicate")'),
    ],
)
def test_prints_plainly(mode, pads, printed):
    x = randn(1, 2, 4, 4)
    model, _ = single("Pad", x, pads, fixed=[1], shapes="symbolic", mode=mode)
    assert printed in code_of(model)


@pytest.mark.parametrize(
    ("pads", "mode", "message"),
    [
        ([1, 1], "constant", "2 pads don't fit"),
        ([0, -3, 0, -1], "constant", "remove more than"),
        ([0, 1, 0, 1], "mirror", "mode can't be 'mirror'"),
    ],
)
def test_bad_input(pads, mode, message):
    with pytest.raises(InvalidModelError, match=message):
        code_of(single("Pad", randn(2, 3), pads, fixed=[1], mode=mode)[0])


@pytest.mark.parametrize("fixed", [(), (1,)])
@pytest.mark.parametrize("shapes", ["static", "symbolic"])
def test_center_crop_pad(fixed, shapes):
    x = randn(7, 2, 4)
    check(*single("CenterCropPad", x, [7, 4], axes=[-1, 0], fixed=fixed, shapes=shapes))
