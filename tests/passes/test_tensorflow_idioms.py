"""How tf2onnx writes zeros, and the guard that Keras puts on an embedding."""

import numpy as np
import pytest
import torch

from tests.passes.support import build
from tests.support import check, code_of, randn


def test_an_expanded_zero_is_zeros_unless_it_has_a_sign():
    for zero in (0.0, -0.0):
        model = build("float[N] x", "n = Shape(x)  y = Expand(zero, n)", zero=zero)
        check(model, {"x": randn(3)})
        assert ("torch.zeros(" in code_of(model)) == (repr(zero) == "0.0")


def guarded_embedding(offset):
    body = """
        shifted = Add(ids, offset)  wide = Cast <to=1> (ids)  below = Less(wide, zero)
        above = Not(below)  on = Cast <to=6> (below)  off = Cast <to=6> (above)
        a = Mul(on, shifted)  b = Mul(ids, off)  index = Add(a, b)
        y = Gather(table, index)"""
    constants = {"offset": np.int32(offset), "zero": 0.0, "table": randn(7, 3)}
    return build("int32[N] ids", body, **constants)


def test_a_guarded_embedding_is_a_plain_call():
    model = guarded_embedding(7)
    module = check(model, {"ids": np.int32([0, 6, 2])})
    assert "return self.embedding(ids)\n" in code_of(model)
    for outside in (-1, -8, 7):
        with pytest.raises(IndexError):
            module(torch.tensor([outside], dtype=torch.int32))


def test_another_offset_for_negative_indices_stays():
    check(guarded_embedding(3), {"ids": np.int32([-1, 6, -5])})
