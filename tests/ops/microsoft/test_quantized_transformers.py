"""What onnxruntime's quantisers make of a transformer's layers."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.errors import InvalidModelError
from tests.dequantize.test_dequantize import check_float
from tests.ops.quantized_support import check_microsoft, codes, microsoft, scales
from tests.support import arguments, assert_same, check, parse, randn, run_onnxruntime

U8 = np.uint8


def kinds(module):
    return [type(each).__name__ for each in module.modules() if not [*each.children()]]


def bnb4(shape, x, **attributes):
    rows, columns = shape
    weight = codes(U8, (rows * columns + 1) // 2), scales(-(-rows * columns // 16))
    attributes = {"K": columns, "N": rows, "block_size": 16, **attributes}
    return microsoft("MatMulBnb4", x, *weight, fixed=[1, 2], **attributes)


@pytest.mark.parametrize(("quant_type", "shape"), [(0, (8, 32)), (1, (5, 7))])
def test_bnb4_stays_packed(quant_type, shape):
    model, feeds = bnb4(shape, randn(2, 3, shape[1]), quant_type=quant_type)
    module = check(model, feeds, atol=1e-7)
    [layer] = module.children()
    assert isinstance(layer, nn.Linear)
    assert layer.weight.nbytes == (shape[0] * shape[1] + 1) // 2
    x = arguments(model, feeds)[0].requires_grad_()
    y = torch.compile(module, fullgraph=True, backend="eager")(x)
    assert_same(y.detach(), run_onnxruntime(model, feeds))
    assert torch.autograd.grad(y.sum(), x)[0].all()
    assert kinds(check_float(model, feeds)) == ["Linear"]


def test_bnb4_without_the_transpose():
    """onnxruntime's CPU kernel gets the shapes wrong, so it only gives the weight."""
    identity = np.eye(32, dtype=np.float32)
    [weight] = run_onnxruntime(*bnb4((8, 32), identity, quant_type=1))
    model, feeds = bnb4((8, 32), randn(3, 8), quant_type=1, transB=0)
    for dequantize in (False, True):
        wanted = [[feeds["x0"] @ weight.T]]
        check(model, feeds, expected=wanted, dequantize=dequantize)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"quant_type": 2}, "quant_type"),
        ({"quant_type": 1, "block_size": 32}, "absmax of shape"),
        ({"quant_type": 1, "N": 9}, "B of shape"),
    ],
)
def test_bnb4_that_does_not_fit(attributes, message):
    with pytest.raises(InvalidModelError, match=message):
        onnx2fx.load(bnb4((8, 32), randn(3, 32), **attributes)[0])


@pytest.mark.parametrize(("columns", "past"), [((), False), ((24,), True)])
def test_attention_on_codes(columns, past):
    weight = codes(np.int8, 6, 24) // 2  # more may overflow onnxruntime's AVX2 kernel
    inputs = [codes(U8, 2, 3, 6), weight, randn(24), np.float32(0.01), scales(*columns)]
    inputs += [
        None if past else np.int32([3, 2]),
        U8(120),
        codes(np.int8, *columns) // 9,
    ]
    inputs += [randn(2, 2, 2, 2, 4)] * past
    settings = {"num_heads": 2, "unidirectional": int(past), "outputs": 1 + past}
    check_microsoft("QAttention", *inputs, fixed=[1, 2, 3, 4, 6, 7], **settings)


def test_attention_after_a_dynamic_quantiser_has_a_layer():
    model = parse(
        """g (float[N, T, 6] x, int32[N] ends) => (y) {
            q, step, zero = DynamicQuantizeLinear (x)
            y = com.microsoft.QAttention <num_heads = 2>
                (q, w, b, step, w_scale, ends, zero, w_zero_point)
        }""",
        w=codes(np.int8, 6, 24) // 2,
        b=randn(24),
        w_scale=np.float32(0.01),
        w_zero_point=np.int8(0),
    )
    feeds = {"x": randn(2, 3, 6), "ends": np.int32([3, 2])}
    assert kinds(check(model, feeds)) == ["DynamicLinear"]
    assert kinds(check_float(model, feeds, 0.03)) == ["Linear"]


@pytest.mark.parametrize("segments", [True, False])
def test_embeddings_and_their_norm(segments):
    ids = np.int32([[1, 8, 3], [0, 2, 2]])
    shapes = [(9, 8), (5, 8), (2, 8) if segments else None, (8,), (8,)]
    weights = [shape and codes(U8, *shape, seed=i) for i, shape in enumerate(shapes)]
    inputs = [ids, ids % 2 if segments else None, *weights, np.int32(ids != 3)]
    inputs += [shape and scales(seed=i) for i, shape in enumerate(shapes)]
    inputs += [shape and U8(120 + i) for i, shape in enumerate(shapes)]
    fixed = [*range(2, 7), *range(8, 18)]
    op = "QEmbedLayerNormalization"
    model, feeds = microsoft(op, *inputs, fixed=fixed, outputs=2, shapes="symbolic")
    tables = 2 + segments
    assert kinds(check(model, feeds)) == ["QuantizedEmbedding"] * tables + ["LayerNorm"]
    assert kinds(check_float(model, feeds)) == ["Embedding"] * tables + ["LayerNorm"]
