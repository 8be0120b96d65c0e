import pytest

from tests.passes.support import build, calls, find, randn, x_of


@pytest.mark.parametrize(
    ("pads", "mode", "value", "merges"),
    [
        ([0, 0, 1, 2, 0, 0, 1, 2], "constant", 0.0, True),
        ([0, 0, 0, 1, 0, 0, 0, 1], "constant", 0.0, True),
        ([0, 0, 0, 0, 0, 0, 1, 1], "constant", 0.0, False),
        ([0, 0, -1, 0, 0, 0, -1, 0], "constant", 0.0, False),
        ([1, 0, 1, 1, 1, 0, 1, 1], "constant", 0.0, False),
        ([0, 0, 1, 1, 0, 0, 1, 1], "constant", 1.0, False),
        ([0, 0, 1, 1, 0, 0, 1, 1], "reflect", 0.0, False),
    ],
)
def test_padding_joins_a_convolution(pads, mode, value, merges):
    body = f"""p = Pad<mode="{mode}">(x, pads, value)
        y = Conv<pads=[1, 0, 1, 0], strides=[2, 1]>(p, conv_weight)"""
    weight = randn(3, 2, 3, 3)
    model = build(
        "float[N, 2, H, W] x", body, pads=pads, value=value, conv_weight=weight
    )
    assert (calls(model, x_of(1, 2, 6, 5)) == {"conv2d": 1}) == merges


@pytest.mark.parametrize(
    ("first", "pool", "size", "merges"),
    [
        ("Relu", "MaxPool", 1, True),
        ("Tanh", "MaxPool", 1, False),
        ("Relu", "MaxPool", 2, False),
        ("Tanh", "AveragePool", 1, True),
    ],
)
def test_padding_joins_a_pool(first, pool, size, merges):
    body = f"""a = {first}(x) p = Pad(a, pads)
        y = {pool}<kernel_shape=[3, 3], strides=[2, 2]>(p)"""
    model = build("float[N, 2, H, W] x", body, pads=[0, 0, size, size] * 2)
    assert ("pad" not in calls(model, x_of(2, 2, 6, 5))) == merges


def cropped(starts, ends):
    body = f"""u = ConvTranspose<strides=[2, 2]>(x, w) {ends}
        y = Slice(u, starts, ends, axes)"""
    constants = {"w": randn(2, 3, 3, 3), "starts": starts, "axes": [2, 3]}
    return build("float[N, 2, H, W] x", body, **constants)


@pytest.mark.parametrize(
    ("starts", "ends", "merges"),
    [
        ([1, 1], "-1, -1", True),
        ([2, 1], "-1, -1", True),
        ([0, 0], "-1, -1", False),
        ([3, 1], "-1, -1", False),
        ([1, 1], "4, 4", False),
    ],
)
def test_a_crop_joins_a_transposed_convolution(starts, ends, merges):
    model = cropped(starts, f"ends = Constant<value_ints=[{ends}]>()")
    assert ("getitem" not in calls(model, x_of(2, 2, 4, 5))) == merges


@pytest.mark.parametrize(("factor", "fixed"), [(2, True), (1, False)])
def test_a_computed_crop_counts_from_the_end(factor, fixed):
    ends = f"""s = Shape<start=2>(x) n = Constant<value_int={factor}>()
        ends = Mul(s, n)"""
    model = cropped([0, 0], ends)
    calls(model, x_of(2, 2, 4, 5), x_of(1, 2, 1, 1))
    assert (not find(model, "size")) == fixed
