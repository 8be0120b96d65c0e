import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from torch import fx

import onnx2fx
from onnx2fx.ir.nodes import op_name
from tests.passes.support import build, calls, randn
from tests.support import arguments, check, single

KINDS = st.sampled_from(["static", "symbolic", "unranked"])


def operand_shapes(model, feeds, name):
    """The shapes that really reach the call `name`."""
    seen = []

    class Recorder(fx.Interpreter):
        def run_node(self, node):
            if op_name(node) == name:
                values = [self.env[n] for n in node.all_input_nodes]
                seen.extend(tuple(x.shape) for x in values if torch.is_tensor(x))
            return super().run_node(node)

    Recorder(onnx2fx.to_fx(model, explicit_broadcast=True)).run(
        *arguments(model, feeds)
    )
    return seen


@given(
    mutually_broadcastable_shapes(num_shapes=3, max_dims=3, min_side=0),
    KINDS,
    st.booleans(),
)
def test_elementwise(shapes, kind, choose):
    a, b, c = (np.asarray(randn(*s, seed=i)) for i, s in enumerate(shapes.input_shapes))
    if choose:
        name, inputs, expected = "where", (c > 0, a, b), np.where(c > 0, a, b)
    else:
        name, inputs, expected = "sub", (a, b), np.asarray(a - b)
    model, feeds = single(name.title(), *inputs, shapes=kind)
    check(model, feeds, expected=[[expected]], explicit_broadcast=True)
    assert operand_shapes(model, feeds, name) == [expected.shape] * len(inputs)


@given(
    mutually_broadcastable_shapes(signature="(m?,n),(n,p?)->(m?,p?)", max_dims=2), KINDS
)
def test_matrix_products(shapes, kind):
    a, b = (randn(*s, seed=i) for i, s in enumerate(shapes.input_shapes))
    model, feeds = single("MatMul", a, b, shapes=kind)
    check(model, feeds, expected=[[np.asarray(a @ b)]], explicit_broadcast=True)
    left, right = operand_shapes(model, feeds, "matmul")
    assert left[:-2] == right[:-2] or 1 in (a.ndim, b.ndim)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("2, 3", "2, 3", set()),
        ("N, 3", "3", {"expand_as"}),
        ("N, 1", "1, M", {"expand"}),
        ("N, 3", "M, 3", {"broadcast_tensors", "getitem"}),
    ],
)
def test_says_as_much_as_is_known(left, right, expected):
    def feed(declared):
        return randn(*(int(d) if d.isdigit() else 2 for d in declared.split(", ")))

    model = build(f"float[{left}] a, float[{right}] b", "y = Add(a, b)")
    feeds = {"a": feed(left), "b": feed(right)}
    assert set(calls(model, feeds, explicit_broadcast=True)) == {"add", *expected}


def test_an_attention_mask():
    body = """t = Transpose<perm=[0, 2, 1]>(x) s = MatMul(x, t) z = Add(s, shift_bias)
        p = Softmax(z) y = MatMul(p, x)"""
    model, feeds = (
        build("float[B, 3, 4] x", body, shift_bias=randn(3)),
        {"x": randn(2, 3, 4)},
    )
    check(model, feeds, explicit_broadcast=True)
    assert operand_shapes(model, feeds, "scaled_dot_product_attention")[-1] == (2, 3, 3)
