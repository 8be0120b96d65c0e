import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import onnx2fx
from onnx2fx.errors import InvalidModelError
from tests.ops.operands import arrays, check_anyhow, shapes
from tests.support import check, code_of, randn, single

FLAG, FACTOR = st.integers(0, 1), st.sampled_from([1.0, 0.0, 0.5, -2.0])
PRODUCTS = [
    ((3,), (3,)),
    ((3,), (2, 3, 4)),
    ((2, 4, 3), (3,)),
    ((2, 1, 4, 3), (5, 3, 2)),
]


@given(shapes(3, 3), FLAG, FLAG, FACTOR, FACTOR, st.data())
def test_gemm(sizes, trans_a, trans_b, alpha, beta, data):
    m, k, n = sizes
    a = data.draw(arrays((k, m) if trans_a else (m, k)))
    b = data.draw(arrays((n, k) if trans_b else (k, n)))
    c = data.draw(
        st.none() | st.sampled_from([(), (n,), (1, n), (m, 1), (m, n)]).flatmap(arrays)
    )
    check_anyhow(
        data.draw,
        "Gemm",
        a,
        b,
        c,
        transA=trans_a,
        transB=trans_b,
        alpha=alpha,
        beta=beta,
    )


@pytest.mark.parametrize("trans_b", [0, 1])
def test_gemm_with_weights_is_a_linear_layer(trans_b):
    model, feeds = single(
        "Gemm", randn(2, 3), randn(3, 3), randn(1, 3), fixed=(1, 2), transB=trans_b
    )
    [layer] = check(model, feeds).children()
    assert isinstance(layer, nn.Linear)
    assert layer.bias.shape == (3,)


def test_gemm_of_integers_is_exact():
    a, b, c = np.int64([[2**55 + 1]]), np.int64([[3]]), np.int64([1])
    model, feeds = single("Gemm", a, b, c, alpha=2.0, beta=-1.0)
    check(model, feeds, expected=[[6 * a - 1]])


@pytest.mark.parametrize(("left", "right"), PRODUCTS)
def test_matmul_of_integers_off_the_cpu(left, right, monkeypatch):
    a, b = (np.int32(9 * randn(*shape)) for shape in (left, right))
    model, feeds = single("MatMul", a, b)
    check(model, feeds)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "__matmul__", None)
    got = onnx2fx.load(model)(torch.from_numpy(a), torch.from_numpy(b))
    np.testing.assert_array_equal(got.numpy(), a @ b, strict=True)


@pytest.mark.parametrize("declared", ["static", "symbolic", "unranked"])
@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("bij, bjk -> bik", [(1, 2, 3), (4, 3, 2)]),
        ("...ij,...jA", [(2, 1, 2, 3), (1, 5, 3, 4)]),
        ("ii", [(3, 3)]),
        (",i->i", [(), (2,)]),
    ],
)
def test_einsum(equation, sizes, declared):
    operands = [randn(*shape) for shape in sizes]
    model, feeds = single("Einsum", *operands, equation=equation, shapes=declared)
    check(model, feeds, expected=[[np.einsum(equation, *operands)]])


@pytest.mark.parametrize("equation", ['i")#', "i,j", "ij", "i->k"])
def test_a_wrong_equation_is_invalid(equation):
    with pytest.raises(InvalidModelError, match="Einsum"):
        code_of(single("Einsum", randn(2), equation=equation)[0])
