import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2fx.errors import UnsupportedError
from tests.ops.geometry import at_two_sizes, declared_shapes, windows
from tests.support import check, code_of, parse, randn, run_onnxruntime, single


def draw_pool(data, opsets, ceil_since, dilated_since):
    opset = data.draw(st.sampled_from(opsets))
    attrs, sizes = data.draw(windows(dilated=opset >= dilated_since, pool=True))
    if attrs.get("auto_pad", "").startswith("SAME"):
        # Where the stride is longer, onnxruntime pads by a negative amount.
        attrs["strides"] = list(map(min, attrs["strides"], attrs["kernel_shape"]))
    if opset >= ceil_since:
        attrs["ceil_mode"] = data.draw(st.integers(0, 1))
    return randn(1, 2, *sizes), {**attrs, "opset": opset}


@given(st.data(), declared_shapes)
def test_max_pool(data, shapes):
    x, attrs = draw_pool(data, [7, 8, 10, 12, 22], ceil_since=10, dilated_since=10)
    if attrs["opset"] >= 8 and data.draw(st.booleans()):
        attrs.update(outputs=2, storage_order=data.draw(st.integers(0, 1)))
    if attrs["opset"] >= 12 and data.draw(st.booleans()):
        x = (x * 3).astype(np.int8)
    model, feeds = single("MaxPool", x, shapes=shapes, **attrs)
    check(model, *at_two_sizes(feeds, shapes))


@given(st.data(), declared_shapes, st.integers(0, 1))
def test_average_pool(data, shapes, count_include_pad):
    x, attrs = draw_pool(data, [7, 10, 11, 19, 22], ceil_since=10, dilated_since=19)
    attrs["count_include_pad"] = count_include_pad
    model, feeds = single("AveragePool", x, shapes=shapes, **attrs)
    check(model, *at_two_sizes(feeds, shapes))


@given(st.data(), declared_shapes, st.integers(1, 3))
def test_lp_pool(data, shapes, p):
    x, attrs = draw_pool(data, [11, 18, 22], ceil_since=18, dilated_since=18)
    model, feeds = single("LpPool", x, shapes=shapes, p=p, **attrs)
    check(model, *at_two_sizes(feeds, shapes))


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shapes", ["symbolic", "unranked"])
@pytest.mark.parametrize("sizes", [(5,), (4, 3), (2, 3, 4)])
def test_global_pools(op, shapes, sizes):
    check(*single(op, randn(2, 3, *sizes), shapes=shapes))


@pytest.mark.parametrize(
    ("op", "reduce"),
    [
        ("MaxPool", np.max),
        ("AveragePool", np.mean),
        ("LpPool", lambda x, axis: np.sqrt(np.sum(x * x, axis))),
    ],
)
def test_four_spatial_axes(op, reduce):
    x = randn(1, 2, 4, 2, 6, 2)
    model, feeds = single(op, x, kernel_shape=[2] * 4, strides=[2] * 4)
    blocks = x.reshape(1, 2, 2, 2, 1, 2, 3, 2, 1, 2)
    check(model, feeds, expected=[[reduce(blocks, (3, 5, 7, 9))]])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_half_precision(op, count):
    x = (randn(1, 2, *[4] * count) * 200).astype(np.float16)
    attrs = {"kernel_shape": [3] * count, "pads": [1] * 2 * count}
    [y] = run_onnxruntime(*single(op, x.astype(np.float32), **attrs))
    check(*single(op, x, **attrs), expected=[[y.astype(np.float16)]], rtol=2e-3)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("shapes", ["static", "symbolic"])
def test_input_smaller_than_the_window(op, shapes):
    attrs = {"kernel_shape": [3] * 3, "pads": [1] * 6}
    check(*single(op, randn(1, 1, 2, 1, 2), shapes=shapes, **attrs))


@pytest.mark.parametrize("shape", ["", ", shape"])
def test_unpool_inverts_pool(shape):
    model = parse(f"""g (float[N,2,H,W] x) => (y) {{
        shape = Shape (x)
        top, at = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
        y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (top, at{shape})
    }}""")
    check(model, {"x": randn(2, 2, 4, 6)}, {"x": randn(1, 2, 5 if shape else 6, 4)})


@pytest.mark.parametrize(
    ("op", "attrs", "printed"),
    [
        ("MaxPool", {"pads": [1] * 4}, "F.max_pool2d(x0, 3, stride=2, padding=1)"),
        ("MaxPool", {"ceil_mode": 1}, "F.max_pool2d(x0, 3, stride=2, ceil_mode=True)"),
        (
            "MaxPool",
            {"pads": [0, 0, 1, 1]},
            "F.max_pool2d(x0, 3, stride=2, ceil_mode=True)",
        ),
        (
            "AveragePool",
            {"pads": [1] * 4},
            "F.avg_pool2d(x0, 3, stride=2, padding=1, count_include_pad=False)",
        ),
        ("LpPool", {}, "F.lp_pool2d(x0, 2, 3, stride=2)"),
    ],
)
def test_prints_plainly(op, attrs, printed):
    attrs = {"kernel_shape": [3, 3], "strides": [2, 2], **attrs}
    assert printed in code_of(
        single(op, randn(1, 2, 8, 8), shapes="symbolic", **attrs)[0]
    )


def test_global_average_prints_plainly():
    model, _ = single("GlobalAveragePool", randn(1, 2, 8, 8))
    assert "F.adaptive_avg_pool2d(x0, 1)" in code_of(model)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("size", [5, 6, 7, 8])
def test_same_with_a_long_stride_is_refused_where_the_windows_may_move(size, auto_pad):
    attrs = {"kernel_shape": [1], "strides": [4], "auto_pad": auto_pad}
    model, feeds = single("AveragePool", randn(1, 1, size), opset=19, **attrs)
    if np.array_equal(run_onnxruntime(model, feeds)[0], feeds["x0"][..., ::4]):
        check(model, feeds)
    else:
        with pytest.raises(UnsupportedError, match="negative padding"):
            code_of(model)
