import numpy as np
import pytest
import torch

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from tests.ops.quantized_support import check_microsoft, microsoft, parameters
from tests.support import arguments, assert_same, check, code_of, randn, run_onnxruntime


@pytest.mark.parametrize(
    ("tokens", "past", "attributes"),
    [
        (5, None, {}),
        (1, (2, 4, 2), {"activation": "silu"}),
        (3, (2, 4, 4), {"dilation": 2}),
    ],
)
def test_causal_convolution(tokens, past, attributes):
    inputs = randn(2, 4, tokens), randn(4, 1, 3), randn(4), past and randn(*past)
    settings = {"outputs": 2, "fixed": [1, 2], "shapes": "symbolic", **attributes}
    module = check_microsoft("CausalConvWithState", *inputs, **settings)
    assert any(isinstance(each, torch.nn.Conv1d) for each in module.modules())


@pytest.mark.parametrize("channels", [(6,), (2, 3)])
def test_causal_convolution_with_channels_last(channels):
    inputs = randn(2, 5, *channels), randn(6, 1, 3), None, randn(2, 2, *channels)
    check_microsoft("CausalConvWithState", *inputs, outputs=2, channels_last=1)


def recurrence(rule, heads, tokens=3, per_key=False, shapes="symbolic"):
    queries, keys, values = heads
    inputs = [randn(2, tokens, queries * 4), randn(2, tokens, keys * 4, seed=1) / 3]
    inputs += [randn(2, tokens, values * 6), randn(2, values, 4, 6)]
    decay = -np.abs(randn(2, tokens, values * (4 if per_key else 1)))
    inputs.append(decay if "gated" in rule else None)
    inputs.append(np.abs(randn(2, tokens, values)) / 3 if "delta" in rule else None)
    settings = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule}
    return microsoft("LinearAttention", *inputs, outputs=2, shapes=shapes, **settings)


@pytest.mark.parametrize(
    ("rule", "heads", "per_key"),
    [
        ("linear", (2, 2, 2), False),
        ("gated", (4, 2, 2), True),
        ("delta", (2, 4, 4), False),
        ("gated_delta", (2, 2, 4), False),
    ],
)
def test_linear_attention(rule, heads, per_key):
    check(*recurrence(rule, heads, per_key=per_key))


@pytest.mark.parametrize(("tokens", "heads"), [(1, (2, 2, 2)), (150, (2, 2, 4))])
def test_the_delta_rule_in_chunks(tokens, heads):
    model, feeds = recurrence("gated_delta", heads, tokens, shapes="static")
    feeds["x4"] = feeds["x4"] / 20  # so that a state outlasts its chunk
    feeds["x4"][0, ::7] = -3000  # a difference of running sums would lose the others
    check(model, feeds)
    assert "gated_delta_rule(" in code_of(model)


def test_the_chunks_compile_whole_and_have_the_steps_gradients():
    gradients = []
    for shapes in ("symbolic", "static"):
        model, feeds = recurrence("gated_delta", (2, 2, 4), 70, shapes=shapes)
        module = onnx2fx.load(model)
        if shapes == "static":
            module = torch.compile(module, fullgraph=True, backend="eager")
        inputs = [each.requires_grad_() for each in arguments(model, feeds)]
        y, state = module(*inputs)
        assert_same((y.detach(), state.detach()), run_onnxruntime(model, feeds))
        gradients.append(torch.autograd.grad(y.sin().sum() + state.sum(), inputs))
    assert_same(*gradients)


@pytest.mark.parametrize("outputs", [1, 2])
def test_linear_attention_gate(outputs):
    inputs = [randn(2, 3, 4) * 9, randn(4), -np.abs(randn(4)), randn(2, 3, 4)]
    settings = {"outputs": outputs, "fixed": [1, 2], "shapes": "symbolic"}
    module = check_microsoft("LinearAttentionGate", *inputs[: 2 + outputs], **settings)
    assert parameters(module) == [(4,), (4,)]


@pytest.mark.parametrize(("size", "activation"), [(4, "silu"), (12, "sigmoid")])
def test_gated_norm(size, activation):
    inputs = randn(2, 3, 12), randn(size), randn(2, 3, 12, seed=1)
    settings = {"activation": activation, "epsilon": 0.1, "shapes": "symbolic"}
    module = check_microsoft("GatedRMSNorm", *inputs, fixed=[1], **settings)
    assert any(isinstance(each, torch.nn.RMSNorm) for each in module.modules())


def test_gated_add():
    x, y, gate, weight = (
        randn(2, 3, 4),
        randn(2, 3, 4, seed=1),
        randn(2, 3, 5),
        randn(5, 1),
    )
    check_microsoft("GatedAdd", x, y, gate[..., :1])
    wanted = x + y / (1 + np.exp(-gate @ weight))
    check(*microsoft("GatedAdd", x, y, gate, weight, fixed=[3]), expected=[[wanted]])


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"state_window": 2}, UnsupportedError, "state_window"),
        ({"activation": "relu"}, InvalidModelError, "relu"),
    ],
)
def test_convolutions_that_are_refused(attributes, error, message):
    inputs = randn(2, 4, 5), randn(4, 1, 3)
    model, _ = microsoft("CausalConvWithState", *inputs, outputs=2, **attributes)
    with pytest.raises(error, match=message):
        onnx2fx.load(model)
