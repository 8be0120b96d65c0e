"""What genai's builder does to the operands of its fused attention."""

import numpy as np
import pytest

from tests.passes.support import build, calls, randn, x_of


@pytest.mark.parametrize(
    ("to", "left"), [("int32", {"to": 1}), ("bool", {"sub": 1, "to": 2, "add": 1})]
)
def test_one_taken_away_and_added_again(to, left):
    casts = (
        "c = Cast<to=6>(b)" if to == "int32" else "f = Cast<to=9>(b) c = Cast<to=6>(f)"
    )
    body = f"b = Sub(x, one) {casts} y = Add(c, narrow)"
    model = build("int64[N] x", body, one=1, narrow=np.int32(1))
    assert calls(model, {"x": np.array([0, 1, 7])}) == left


@pytest.mark.parametrize(("width", "reshapes"), [(4, 0), (2, 2)])
def test_heads_that_are_listed_for_their_norm(width, reshapes):
    """It declines where the norm is over half a head."""
    body = """r = Reshape(x, rows) n = RMSNormalization(r, norm_weight)
        q = Reshape(n, back)
        y = com.microsoft.MultiHeadAttention<num_heads=3>(q, x, x)"""
    constants = {
        "rows": [0, -1, width],
        "back": [0, -1, 12],
        "norm_weight": randn(width),
    }
    model = build("float[B, L, 12] x", body, opset=23, **constants)
    found = calls(model, x_of(2, 5, 12), x_of(1, 3, 12))
    assert found.get("reshape", 0) == reshapes
