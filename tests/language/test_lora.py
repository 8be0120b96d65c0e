"""PEFT's LoRA finds the layers by their usual names, and leaves their weights alone."""

import functools
import logging

import onnx
import pytest
import torch
import torch.nn.functional as F

import onnx2fx
from tests.dequantize.models import quantised
from tests.language import genai, llama

LAYERS = {
    "float": "Linear",
    "int4": "PackedLinear",
    "bnb4": "Bnb4Linear",
    "int8": "DynamicLinear",
    "genai": "Linear",
    "genai_int4": "PackedLinear",
}


def model_of(form, folder):
    from onnxruntime.quantization import matmul_bnb4_quantizer as bnb
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    if form.startswith("genai"):
        return genai.decoder(llama.LAYERS, int4=form.endswith("int4"))
    model = onnx.load_from_string(llama.exported())
    if form in ("float", "int8"):
        return model if form == "float" else quantised(model, [], folder, "dynamic")
    if form == "bnb4":
        quantiser = bnb.MatMulBnb4Quantizer(model, bnb.MatMulBnb4Quantizer.NF4, 64)
    else:
        quantiser = nbits.MatMulNBitsQuantizer(model, block_size=32)
    quantiser.process()
    return quantiser.model.model


@pytest.fixture(params=LAYERS)
def adapted(request, tmp_path, caplog):
    """A model with an adapter, its loss, and the state from before."""
    peft, form = pytest.importorskip("peft"), request.param
    with caplog.at_level(logging.ERROR):
        module = onnx2fx.load(model_of(form, tmp_path))
    before = {key: value.clone() for key, value in module.state_dict().items()}
    names = ["qkv_proj", "o_proj"] if "genai" in form else ["q_proj", "v_proj"]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=[*names, "down_proj"])
    model = peft.get_peft_model(module, config)
    wrapped = [m.base_layer for m in model.modules() if hasattr(m, "base_layer")]
    assert [type(m).__name__ for m in wrapped] == [LAYERS[form]] * 3 * llama.LAYERS
    ids = torch.randint(genai.VOCABULARY, (2, 7))
    inputs = ids, torch.ones_like(ids), torch.arange(7).expand(2, -1)
    logits = functools.partial(model, *inputs[: 2 if "genai" in form else 3])
    return model, lambda: F.cross_entropy(logits()[0][:, :-1].mT, ids[:, 1:]), before


def test_only_the_adapter_learns(adapted):
    model, loss, before = adapted
    optimizer, first = torch.optim.Adam(model.train().parameters(), 0.02), loss().item()
    for _ in range(10):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert loss() < 0.5 * first
    torch.testing.assert_close(model.unload().state_dict(), before, rtol=0, atol=0)


quantised_only = pytest.mark.parametrize(
    "adapted", ["int4", "bnb4", "int8"], indirect=True
)


@quantised_only
def test_training_keeps_no_unpacked_matrix_for_the_backward_pass(adapted):
    model, loss, _ = adapted
    trained = [p for p in model.parameters() if p.requires_grad]

    def step():
        saved = []
        hooks = (lambda x: saved.append(x.shape) or x), (lambda x: x)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            return saved.count, torch.autograd.grad(loss(), trained)

    count, wanted = step()
    assert count((64, 64)) > 5
    model.train()
    count, got = step()
    assert count((64, 64)) == 0
    torch.testing.assert_close(got, wanted)


@quantised_only
def test_an_adapter_is_not_merged_into_codes(adapted):
    model, _, before = adapted
    with pytest.raises(RuntimeError):
        model.merge_and_unload()
    torch.testing.assert_close(model.unload().state_dict(), before, rtol=0, atol=0)
