import pytest

from tests.passes.support import build, calls, randn, x_of


@pytest.mark.parametrize(
    ("blocks", "order", "after", "name"),
    [
        ([0, 2, 2, 2, 4, 6], [0, 1, 4, 2, 5, 3], [0, 2, 8, 12], "pixel_shuffle"),
        ([0, 8, 2, 2, 3, 2], [0, 1, 3, 5, 2, 4], [0, 32, 2, 3], "pixel_unshuffle"),
        ([0, 2, 2, 2, 6, 4], [0, 1, 4, 2, 5, 3], [0, 2, 12, 8], "permute"),
        ([0, 2, 2, 2, 4, 6], [0, 1, 4, 2, 5, 3], [0, 2, 12, 8], "permute"),
        ([0, 1, 4, 2, 4, 6], [0, 1, 4, 2, 5, 3], [0, 1, 16, 12], "permute"),
        ([0, 8, 3, 2, 2, 2], [0, 1, 3, 5, 2, 4], [0, 32, 3, 2], "permute"),
    ],
)
def test_shuffles(blocks, order, after, name):
    body = (
        f"a = Reshape(x, blocks) b = Transpose<perm={order}>(a) y = Reshape(b, after)"
    )
    model = build("float[N, 8, 4, 6] x", body, blocks=blocks, after=after)
    assert name in calls(model, x_of(2, 8, 4, 6))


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
