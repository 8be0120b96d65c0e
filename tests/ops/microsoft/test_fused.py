import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2fx
from onnx2fx.errors import UnsupportedError
from tests.ops.quantized_support import check_microsoft, microsoft, parameters
from tests.support import randn


@pytest.mark.parametrize(
    ("op", "count", "attributes"),
    [
        ("Gelu", 1, {}),
        ("FastGelu", 1, {}),
        ("FastGelu", 2, {}),
        ("BiasGelu", 2, {}),
        ("QuickGelu", 1, {}),
        ("QuickGelu", 1, {"alpha": 1.0}),
    ],
)
def test_gelus(op, count, attributes):
    inputs = (randn(2, 3, 8) * 3, randn(8))[:count]
    module = check_microsoft(op, *inputs, fixed=[1], shapes="symbolic", **attributes)
    assert parameters(module) == [(8,)] * (count - 1)


@given(st.lists(st.integers(0, 1), min_size=4, max_size=4), st.sampled_from([3, 4]))
def test_fused_matmul(flags, rank):
    names = "transA", "transB", "transBatchA", "transBatchB"
    a, b = randn(*[3] * rank), randn(*[3] * rank, seed=1)
    attributes = dict(zip(names, flags, strict=True))
    check_microsoft("FusedMatMul", a, b, alpha=0.5, **attributes)


def test_fused_matmul_does_not_transpose_a_vector():
    check_microsoft("FusedMatMul", randn(4), randn(3, 4), transA=1, transB=1)


@pytest.mark.parametrize(
    ("activation", "values"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
@pytest.mark.parametrize("count", [2, 4])
def test_fused_conv(activation, values, count):
    inputs = randn(2, 4, 6, 6), randn(6, 2, 3, 3), randn(6), randn(2, 6, 3, 3)
    attributes = {"group": 2, "pads": [0, 1, 1, 1], "strides": [2, 2], "fixed": [1, 2]}
    attributes |= {"activation": activation, "activation_params": values}
    check_microsoft("FusedConv", *inputs[:count], **attributes)


def test_fused_gemm():
    attributes = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    inputs = randn(2, 4), randn(3, 4), randn(3)
    module = check_microsoft("FusedGemm", *inputs, fixed=[1, 2], **attributes)
    assert parameters(module) == [(3,), (3, 4)]


def test_unknown_activation_is_refused():
    model, _ = microsoft("FusedConv", randn(1, 1, 3), randn(1, 1, 1), activation="Odd")
    with pytest.raises(UnsupportedError, match="'Odd'"):
        onnx2fx.load(model)
