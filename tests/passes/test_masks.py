import numpy as np
import pytest

from tests.passes.support import build, calls, randn

ATTEND = """t = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, t) z = Add(s, m)
    p = Softmax(z) y = MatMul(p, k)"""
CUT = "n = Shape<start=2, end=3>(k) m = Slice(mask, first, n, last) "


@pytest.mark.parametrize(("width", "size", "cuts"), [("K", 5, 0), ("W", 7, 1)])
def test_a_mask_that_is_cut_to_the_keys(width, size, cuts):
    inputs = f"float[B, 2, N, 4] q, float[B, 2, K, 4] k, float[B, 1, N, {width}] mask"
    model = build(inputs, CUT + ATTEND, first=[0], last=[-1])
    feeds = {"q": randn(2, 2, 3, 4), "k": randn(2, 2, 5, 4)}
    feeds["mask"] = randn(2, 1, 3, size)
    assert calls(model, feeds).get("getitem", 0) == cuts


def test_a_cut_stays_where_nothing_would_notice_another_length():
    inputs = "float[B, 2, K, 4] k, float[B, K] mask"
    model = build(inputs, CUT + "y = Neg(m)", first=[0], last=[-1])
    feeds = {"k": randn(2, 2, 5, 4), "mask": np.ones((2, 5), np.float32)}
    assert calls(model, feeds)["getitem"] == 1
