import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from tests.dequantize.test_dequantize import check_float
from tests.ops.quantized_support import codes, microsoft, parameters, scales
from tests.support import arguments, assert_same, check, randn, run_onnxruntime

X, LOGITS = randn(2, 3, 32), randn(6, 4)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.5}
NORMALISED = {"normalize_routing_weights": 1}


def kinds(module):
    return [type(each).__name__ for each in module.children()]


def floats(x=X, rows=32, fixed=range(2, 8), **attributes):
    first = randn(4, rows, 32) / 5, randn(4, rows)
    second = randn(4, 32, 16) / 4, randn(4, 32, seed=1)
    settings = {"fixed": fixed, "shapes": "symbolic", **attributes}
    return microsoft("MoE", x, LOGITS, *first, *second, **settings)


def packed(bits=4, blocks=(2,), zeros=False, mixing=None, **attributes):
    inputs = [X, LOGITS]
    for rows in (64, 32):
        scale = scales(4, rows, *blocks, around=0.3 / 2**bits)
        inputs += [codes(np.uint8, 4, rows, 4 * bits), scale, randn(4, rows)]
    inputs += [None] * 3
    inputs += [codes(np.uint8, 4, rows, 1) if zeros else None for rows in (64, 32)]
    attributes = SWIGLU | NORMALISED | {"expert_weight_bits": bits} | attributes
    attributes |= {"block_size": 16} if blocks else {}
    return microsoft("QMoE", *inputs, None, mixing, fixed=range(2, 14), **attributes)


@pytest.mark.parametrize(
    ("rows", "attributes"),
    [
        (16, {}),
        (16, {"activation_type": "gelu", "k": 3}),
        (16, {"activation_type": "silu", "k": 2, **NORMALISED}),
        (16, {"activation_type": "identity", "k": 4}),
        (32, SWIGLU | NORMALISED),
        (32, SWIGLU | GPT_OSS),
    ],
)
def test_experts(rows, attributes):
    module = check(*floats(rows=rows, **attributes))
    assert kinds(module) == ["ExpertLinear"] * 2
    assert len(parameters(module)) == 4


def test_rows_of_tokens_and_weights_that_are_inputs():
    check(*floats(X.reshape(6, 32), fixed=(), **SWIGLU))


@pytest.mark.parametrize(
    ("name", "fusion", "gate"),
    [
        ("swiglu", 0, F.silu),
        ("swiglu", 2, F.silu),
        ("silu", 0, F.silu),
        ("geglu", 2, lambda x: F.gelu(x, approximate="tanh")),
        ("relu2", 0, lambda x: F.relu(x) ** 2),
    ],
)
def test_gates_that_only_cuda_has(name, fusion, gate):
    w1, w2, w3 = randn(4, 16, 32) / 5, randn(4, 32, 16) / 4, randn(4, 16, 32, seed=1)
    x, logits = torch.tensor(X).flatten(0, 1), torch.tensor(LOGITS)
    wanted = torch.zeros(6, 32)
    for token, (shares, chosen) in enumerate(
        zip(*logits.softmax(1).topk(2), strict=True)
    ):
        for share, i in zip(shares, chosen, strict=True):
            a, b, c = (torch.tensor(w[i]) for w in (w1, w2, w3))
            wanted[token] += share * (b @ (gate(a @ x[token]) * (c @ x[token])))
    weights = (
        [np.concatenate([w1, w3], 1), None, w2] if fusion else [w1, None, w2, None, w3]
    )
    settings = {"activation_type": name, "swiglu_fusion": fusion, "k": 2}
    model, feeds = microsoft("MoE", X, LOGITS, *weights, fixed=range(2, 8), **settings)
    check(model, feeds, expected=[[wanted.view(2, 3, 32)]])


@pytest.mark.parametrize(
    "form",
    [{}, {"zeros": True}, {"blocks": (), "bits": 8}, {"blocks": (), **GPT_OSS}],
)
def test_packed_experts(form):
    model, feeds = packed(**form)
    assert kinds(check(model, feeds)) == ["PackedExpertLinear"] * 2
    assert kinds(check_float(model, feeds)) == ["ExpertLinear"] * 2


@pytest.mark.parametrize("normalize", [0, 1])
def test_weights_apart_from_the_choice(normalize):
    mixing = np.abs(randn(6, 4, seed=1))
    check(*packed(mixing=mixing, normalize_routing_weights=normalize))


def test_packed_experts_heed_the_flag_that_onnxruntimes_cpu_ignores(tmp_path):
    model, feeds = packed(normalize_routing_weights=0)
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert "normalises them all the same" in warning
    module = onnx2fx.load(model)
    share = torch.tensor(LOGITS).softmax(1).topk(2).values.sum(1).view(2, 3, 1)
    wanted = torch.tensor(run_onnxruntime(model, feeds)[0]) * share
    assert_same(module(*arguments(model, feeds)).detach(), [wanted])


@pytest.mark.parametrize("dequantize", [False, True])
def test_weights_that_may_be_packed_for_cuda_get_a_warning(dequantize, tmp_path):
    inputs = [X.astype(np.float16), LOGITS.astype(np.float16)]
    inputs += [codes(np.uint8, 4, 32, 16), scales(4, 32).astype(np.float16), None] * 2
    for index, marks in enumerate([{}, {"weights_prepacked": 0}]):
        model, _ = microsoft("QMoE", *inputs, fixed=range(2, 8), **NORMALISED, **marks)
        folder = tmp_path / str(index)
        warnings = onnx2fx.convert(model, folder, dequantize=dequantize).warnings
        assert any("built for CUDA" in each for each in warnings) == (not marks)


@pytest.mark.parametrize("build", [lambda: floats(**SWIGLU), packed])
def test_experts_compile_whole_and_train(build):
    model, feeds = build()
    module = onnx2fx.load(model)
    inputs = [each.requires_grad_() for each in arguments(model, feeds)]
    y = torch.compile(module, fullgraph=True, backend="eager")(*inputs)
    assert_same(y.detach(), run_onnxruntime(model, feeds))
    y.square().sum().backward()
    assert all(each.grad.any() for each in (*inputs, *module.parameters()))


def test_experts_that_no_token_chooses():
    model, feeds = packed()
    feeds["x1"] = LOGITS + np.float32([0, 9, 0, 9])
    check(model, feeds)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (floats(use_sparse_mixer=1), UnsupportedError, "use_sparse_mixer"),
        (floats(k=5, shapes="static"), InvalidModelError, "5 experts"),
        (floats(activation_type="swiglu"), InvalidModelError, "swiglu_fusion"),
        (floats(activation_type="mish"), UnsupportedError, "mish"),
        (floats(), UnsupportedError, "rows of 16 features, not 32"),
        (packed(quant_type="fp4"), UnsupportedError, "quant_type"),
        (packed(weights_prepacked=1), UnsupportedError, "weights_prepacked"),
        (packed(bits=3), UnsupportedError, "3 bits"),
    ],
)
def test_experts_that_are_refused(model, error, message):
    with pytest.raises(error, match=message):
        onnx2fx.load(model[0])
