"""onnxruntime's CPU has no kernels for these, so torch or the unfused model decides."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from onnxruntime.transformers.fusion_nhwc_conv import FusionNhwcConv
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

import onnx2fx
from onnx2fx.errors import InvalidModelError
from tests.ops.quantized_support import microsoft, parameters
from tests.support import check, code_of, parse, randn, run_onnxruntime

X, GAMMA, BETA, BIAS = randn(2, 3, 5, 8), randn(8), randn(8, seed=1), randn(8, seed=2)


def normalised(x, activation):
    """With the channels last."""
    x, gamma, beta = map(torch.tensor, (x, GAMMA, BETA))
    y = F.group_norm(x.movedim(-1, 1), 2, gamma, beta, 0.1).movedim(1, -1)
    return F.silu(y) if activation else y


def test_the_optimisers_convolutions_come_back():
    original = parse(
        """g (float[N, 4, H, W] x) => (float[N, 6, ?, ?] y) {
            h = Conv <pads = [1, 0, 1, 0], strides = [2, 1], group = 2> (x, w1, b)
            y = Conv (h, w2)
        }""",
        w1=randn(8, 2, 3, 2),
        b=BIAS,
        w2=randn(6, 8, 1, 1),
    )
    fused = OnnxModel(copy.deepcopy(original))
    FusionNhwcConv(fused, update_weight=True).apply()
    fused.topological_sort()
    assert len(fused.get_nodes_by_op_type("NhwcConv")) == 2
    feeds = {"x": randn(2, 4, 7, 5)}
    module = check(fused.model, feeds, expected=[run_onnxruntime(original, feeds)])
    assert sum(isinstance(each, nn.Conv2d) for each in module.modules()) == 2
    assert "permute" not in code_of(fused.model)


@pytest.mark.parametrize(("last", "activation"), [(1, 1), (0, 0)])
def test_group_norm(last, activation):
    x, wanted = X, normalised(X, activation)
    if not last:
        x, wanted = np.moveaxis(X, -1, 1).copy(), wanted.movedim(-1, 1)
    settings = {"groups": 2, "activation": activation, "channels_last": last}
    settings |= {"epsilon": 0.1, "fixed": [1, 2], "shapes": "symbolic"}
    model, feeds = microsoft("GroupNorm", x, GAMMA, BETA, **settings)
    module = check(model, feeds, expected=[[wanted]])
    assert any(isinstance(each, nn.GroupNorm) for each in module.modules())


def test_group_norm_of_halves_with_float32_weights():
    x, settings = X.astype(np.float16), {"groups": 2, "activation": 1, "epsilon": 0.1}
    model, feeds = microsoft("GroupNorm", x, GAMMA, BETA, fixed=[1, 2], **settings)
    wanted = normalised(x.astype(np.float32), 1).half()
    check(model, feeds, expected=[[wanted]], rtol=1e-3)


@pytest.mark.parametrize(
    ("shape", "bias"), [(X.shape, None), ((2, 1, 1, 8), BIAS), ((2, 8), BIAS)]
)
def test_skip_group_norm(shape, bias):
    skip = randn(*shape, seed=3)
    total = X + (skip[:, None, None] if skip.ndim == 2 else skip)
    total = total if bias is None else total + bias
    settings = {"groups": 2, "activation": 1, "epsilon": 0.1, "fixed": [1, 2, 4]}
    inputs = X, GAMMA, BETA, skip, bias
    model, feeds = microsoft("SkipGroupNorm", *inputs, outputs=2, **settings)
    module = check(model, feeds, expected=[[normalised(total, 1), total]])
    assert len(parameters(module)) == 2 + (bias is not None)


@pytest.mark.parametrize("activation", [0, 1])
def test_a_norm_is_named_after_its_result_unless_that_is_an_activations(activation):
    settings = {"groups": 2, "activation": activation, "fixed": [1, 2]}
    model, _ = microsoft("GroupNorm", X, GAMMA, BETA, **settings)
    result = "/block/last/Mul_output_0"
    model.graph.node[0].output[0] = result
    model.graph.node.append(helper.make_node("Neg", [result], ["y0"], "/block/Neg"))
    modules = onnx2fx.load(model).named_modules()
    [name] = [name for name, each in modules if isinstance(each, nn.GroupNorm)]
    assert ("last" in name) == (not activation)


def test_bias_split_gelu():
    value, gate = torch.tensor(X[0] + BIAS).chunk(2, dim=-1)
    model, feeds = microsoft("BiasSplitGelu", X[0], BIAS, fixed=[1], shapes="symbolic")
    check(model, feeds, expected=[[value * F.gelu(gate)]])


def test_bias_add():
    model, feeds = microsoft("BiasAdd", X[0], BIAS, X[1], fixed=[1])
    assert parameters(check(model, feeds, expected=[[X[0] + BIAS + X[1]]])) == [(8,)]


@pytest.mark.parametrize(
    ("groups", "activation", "message"), [(3, 0, "3 groups"), (2, 2, "activation")]
)
def test_group_norms_that_do_not_fit(groups, activation, message):
    settings = {"groups": groups, "activation": activation}
    with pytest.raises(InvalidModelError, match=message):
        onnx2fx.load(microsoft("GroupNorm", X, GAMMA, BETA, **settings)[0])
