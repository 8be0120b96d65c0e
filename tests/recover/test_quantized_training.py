"""Gradients pass straight through a quantised layer's rounding."""

import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.runtime.quantized_layers import Quantizer
from tests.dequantize.models import cnn, quantised, text_model

FORMS = ["QDQ", "QOperator", "dynamic"]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_inputs_gradient_is_near_the_float_models(form, per_channel, tmp_path):
    original, feeds = cnn()
    model = quantised(original, feeds, tmp_path, form, per_channel=per_channel)
    x = torch.from_numpy(feeds["x"]).requires_grad_()
    module = onnx2fx.load(model)
    [got] = torch.autograd.grad((y := module(x))[:, 0].sum(), x)
    [wanted] = torch.autograd.grad(onnx2fx.load(original)(x)[:, 0].sum(), x)
    assert (got - wanted).norm() < 0.3 * wanted.norm()
    with torch.no_grad():
        assert torch.equal(module(x), y)


def test_no_gradient_passes_where_a_quantizer_clips():
    x = torch.tensor([-3.0, 0.4, 254.6, 300.0], requires_grad=True)
    (y := Quantizer()(x)).sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 0, 255, 255], [0, 1, 1, 0])


@pytest.mark.parametrize("form", FORMS)
def test_lora_trains_through_the_layers(form, tmp_path):
    peft = pytest.importorskip("peft")
    original, feeds = text_model()
    module = onnx2fx.load(quantised(original, feeds, tmp_path, form))
    inputs = [torch.from_numpy(x) for x in feeds.values()]
    torch.manual_seed(0)
    # peft reads the device from a parameter, and a calibrated model may have none.
    module = nn.Sequential(module, nn.LayerNorm(32))
    before = {key: value.clone() for key, value in module.state_dict().items()}
    linear = [name for name, m in module.named_modules() if isinstance(m, nn.Linear)]
    model = peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules=linear[:1]))
    optimizer = torch.optim.Adam(
        [p for p in model.parameters() if p.requires_grad], 0.02
    )
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := model(*inputs)[..., 0].sub(1).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(model.unload().state_dict(), before, rtol=0, atol=0)
