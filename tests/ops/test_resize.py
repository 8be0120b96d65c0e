import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnx2fx.errors import InvalidModelError
from tests.ops.geometry import at_two_sizes, declared_shapes, numbers
from tests.support import (
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
    single,
    to_torch,
)

COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
SCALES = [0.25, 1 / 3, 0.5, 0.6, 0.7, 0.75, 1, 1.25, 1.5, 1.7, 2, 2, 3, 4]


def floats(*values):
    return np.array(values, dtype=np.float32)


def draw_scales(data, sizes, choices=SCALES):
    scales = [data.draw(st.sampled_from(choices)) for _ in sizes]
    if data.draw(st.booleans()):
        scales = scales[:1] * len(sizes)
    assume(all(n * scale >= 1 for n, scale in zip(sizes, scales, strict=True)))
    # onnxruntime skips an axis, on some paths only, if its size stays the same.
    for n, scale in zip(sizes, scales, strict=True):
        assume(scale == 1 or abs(n * scale - n) >= 1)
    return scales


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@given(st.data(), st.sampled_from([11, 13, 18, 19]), declared_shapes)
def test_resize(mode, data, opset, shapes):
    count = data.draw(
        st.sampled_from({"nearest": [2, 1, 3], "linear": [2, 3]}.get(mode, [2]))
    )
    sizes = data.draw(numbers(count, 1, 12 if count < 3 else 5))
    rules = COORDINATES + ["half_pixel_symmetric"] * (opset >= 19)
    rules += ["tf_half_pixel_for_nn"] * (opset == 11) + ["tf_crop_and_resize"]
    rule = data.draw(st.sampled_from(rules))
    attrs = {"mode": mode, "coordinate_transformation_mode": rule}
    if mode == "nearest":
        attrs["nearest_mode"] = data.draw(st.sampled_from(ROUNDINGS))
    elif opset >= 18 and count == 2 and rule in COORDINATES:
        attrs["antialias"] = data.draw(st.integers(0, 1))
    if mode == "cubic" or attrs.get("antialias"):
        attrs["exclude_outside"] = data.draw(st.integers(0, 1))
        attrs["cubic_coeff_a"] = data.draw(st.sampled_from([-0.75, -0.5]))
    lead = 2
    if opset >= 18 and shapes != "unranked" and data.draw(st.booleans()):
        lead, attrs["axes"] = 0, data.draw(st.permutations(range(2, 2 + count)))
    along = [sizes[axis - 2] for axis in attrs.get("axes", range(2, 2 + count))]
    roi = scales = floats() if opset == 11 else None
    wanted = None
    if rule == "tf_crop_and_resize":
        starts = [data.draw(st.sampled_from([0.1, 0.3, -0.23])) for _ in sizes]
        ends = [data.draw(st.sampled_from([0.6, 0.9, 1.37])) for _ in sizes]
        roi = floats(*[0] * lead, *starts, *[1] * lead, *ends)
        attrs["extrapolation_value"] = 7.0
    if rule != "tf_crop_and_resize" and data.draw(st.booleans()):
        scales = floats(*[1] * lead, *draw_scales(data, along))
    else:
        wanted = [1, 2][:lead] + data.draw(numbers(count, 1, 20 if count < 3 else 7))
        assume(rule in COORDINATES or all(map(int.__ne__, wanted[lead:], along)))
        if not lead and rule in COORDINATES:
            policies = st.sampled_from(["stretch", "not_larger", "not_smaller"])
            attrs["keep_aspect_ratio_policy"] = data.draw(policies)
    fixed = data.draw(st.sampled_from([(1, 2, 3), (1, 2, 3), ()]))
    inputs = randn(1, 2, *sizes), roi, scales, wanted
    attrs.update(opset=opset, fixed=fixed)
    model, feeds = single("Resize", *inputs, shapes=shapes, **attrs)
    all_feeds = at_two_sizes(feeds, "static" if wanted else shapes)
    # onnxruntime refuses `sizes` of symbolic length.
    oracle, _ = single("Resize", *inputs, shapes="unranked", **attrs)
    expected = [run_onnxruntime(oracle, each) for each in all_feeds]
    check(model, *all_feeds, expected=expected, atol=1e-4)


@given(st.data(), st.sampled_from([7, 9, 10]), declared_shapes)
def test_before_opset_11(data, opset, shapes):
    sizes = data.draw(numbers(2, 1, 12))
    choices = [scale for scale in SCALES if scale >= 1 or opset == 10]
    scales = floats(1, 1, *draw_scales(data, sizes, choices))
    mode = data.draw(st.sampled_from(["nearest", "linear"]))
    x, attrs = randn(1, 2, *sizes), {"opset": opset, "shapes": shapes, "mode": mode}
    if opset == 7:
        model, feeds = single("Upsample", x, scales=scales.tolist(), **attrs)
    else:
        op, fixed = "Upsample" if opset == 9 else "Resize", data.draw(numbers(1, 1, 2))
        model, feeds = single(op, x, scales, fixed=fixed, **attrs)
    check(model, *at_two_sizes(feeds, shapes), atol=1e-4)


def test_upsample_1():
    x = randn(1, 1, 2, 3)
    model, feeds = single("Upsample", x, opset=1, height_scale=2.0, width_scale=3.0)
    check(model, feeds, expected=[[x.repeat(2, axis=2).repeat(3, axis=3)]])


def resized_like(attributes):
    """`x` resized to the size of `other`, as torch exports it."""
    return parse(f"""g (float[N,1,H,W] x, float[N,1,A,B] other) => (y) {{
        front = Shape <end = 2> (x)
        back = Shape <start = 2> (other)
        sizes = Concat <axis = 0> (front, back)
        y = Resize <{attributes}> (x, "", "", sizes)
    }}""")


@pytest.mark.parametrize(
    "attributes",
    [
        'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"',
        'nearest_mode = "round_prefer_floor"',
        'nearest_mode = "round_prefer_ceil"',
        'nearest_mode = "ceil"',
        'mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"',
        'mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel"',
    ],
)
def test_every_pair_of_sizes(attributes):
    """Float32 rounding decides the ties, and torch's differs at a few sizes."""
    feeds = [
        {"x": randn(1, 1, h, h + 1), "other": randn(1, 1, a, a + 27)}
        for h in range(2, 30, 4)
        for a in range(1, 28, 2)
    ]
    check(resized_like(attributes), *feeds, atol=1e-4)


def test_sizes_from_scales_round_as_float32():
    x = randn(1, 1, 10, 30)
    for shapes in ("static", "symbolic"):
        scales = floats(1, 1, 0.7, 0.9)
        model, feeds = single("Resize", x, None, scales, fixed=[2], shapes=shapes)
        assert check(model, feeds)(to_torch(x)).shape == (1, 1, 7, 27)


def test_scales_computed_from_sizes():
    text = """g (float[1,1,H,W] x, float[1,1,A,B] other) => (y) {
        a = Shape (x)
        b = Shape (other)
        before = Cast <to = 1> (a)
        after = Cast <to = 1> (b)
        scales = Div (after, before)
        y = Upsample (x, scales)
    }"""
    feeds = [
        {"x": randn(1, 1, h, h + 2), "other": randn(1, 1, a, a + 9)}
        for h in (3, 7, 11)
        for a in range(11, 32)
    ]
    check(parse(text, opset=9), *feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_integers(dtype, mode):
    x = np.abs(randn(1, 2, 3, 4) * 30).astype(dtype)
    check(*single("Resize", x, None, floats(1, 1, 2, 4), fixed=[2], mode=mode))


def test_aspect_ratio_rounds_sizes_up():
    attrs = {"axes": [2, 3], "keep_aspect_ratio_policy": "not_larger", "fixed": [3]}
    attrs["coordinate_transformation_mode"] = "asymmetric"
    check(*single("Resize", randn(1, 1, 8, 5), None, None, [4, 4], **attrs))


def test_channels_last():
    scales = floats(1, 2, 1.5, 1)
    check(*single("Resize", randn(2, 3, 4, 3), None, scales, fixed=[2], mode="linear"))


@pytest.mark.parametrize(
    ("attrs", "printed"),
    [
        ({}, ""),
        ({"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}, ""),
        ({"mode": "linear"}, ', mode="bilinear"'),
        (
            {"mode": "cubic", "coordinate_transformation_mode": "pytorch_half_pixel"},
            ', mode="bicubic"',
        ),
        (
            {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
            ', mode="bilinear", align_corners=True',
        ),
    ],
)
def test_doubling_prints_plainly(attrs, printed):
    inputs = randn(1, 2, 3, 3), None, floats(1, 1, 2, 2)
    model, _ = single("Resize", *inputs, fixed=[2], shapes="symbolic", **attrs)
    assert f"F.interpolate(x0, scale_factor=2{printed})" in code_of(model)


def test_sizes_from_shapes_print_plainly():
    code = code_of(resized_like('mode = "linear"'))
    assert "F.interpolate(x, size=" in code
    assert "def resize" not in code


@pytest.mark.parametrize(
    ("scales", "attrs", "message"),
    [
        (None, {}, "exactly one of scales and sizes"),
        (floats(2), {}, r"can't take inputs of \[2, 3\] and \[1\]"),
        (floats(1, 0), {}, "not a positive number"),
        (floats(1, 2), {"mode": "area"}, "'area' is none of nearest, linear, cubic"),
    ],
)
def test_bad_input(scales, attrs, message):
    with pytest.raises(InvalidModelError, match=message):
        code_of(single("Resize", randn(2, 3), None, scales, fixed=[2], **attrs)[0])
