import pytest

from tests.passes.support import build, calls, x_of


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
    ("body", "left"),
    [
        ("p = GlobalAveragePool(x) y = Squeeze(p, axes)", ["mean"]),
        ("p = GlobalMaxPool(x) y = Reshape(p, rows)", ["amax"]),
        ("p = ReduceSum(x, axes) y = Squeeze(p, axes)", ["sum"]),
        ("p = GlobalAveragePool(x) y = Flatten(p)", ["adaptive_avg_pool2d", "flatten"]),
        ("p = GlobalMaxPool(x) y = Reshape(p, pairs)", ["amax", "reshape"]),
    ],
)
def test_pooled_axes_go_at_once(body, left):
    model = build("float[N, 8, H, W] x", body, axes=[2, 3], rows=[-1, 8], pairs=[-1, 2])
    assert list(calls(model, x_of(2, 8, 4, 6))) == left
