"""The modules of a file from onnxruntime-genai's builder."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import onnx2fx
from tests.language.genai import decoder, prompt
from tests.recover import cached_models
from tests.support import (
    arguments,
    assert_same,
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
)

RELEASED = Path(__file__).parents[1] / "project" / "release_0_1"

each_precision = pytest.mark.parametrize("int4", [False, True], ids=["float", "int4"])


@each_precision
def test_the_modules_are_the_originals(int4):
    model = decoder(int4=int4, extras=True)
    module = check(model, prompt(model))
    layers = module.model.layers
    assert len(layers) == 3 and len({type(layer) for layer in layers}) == 1
    assert isinstance(module.model.embed_tokens, nn.Embedding)
    assert type(module.model.norm) is type(layers[0].attn.q_norm) is nn.RMSNorm
    assert isinstance(layers[0].attn.qkv_proj, nn.Linear)
    assert layers[0].attn.qkv_proj.bias.shape == (64,)
    assert not [key for key in module.state_dict() if "MatMul" in key]
    assert "q, k, v = self.qkv_proj(x).split(" in code_of(model)


@each_precision
def test_a_hook_on_a_layer_sees_the_hidden_state(int4):
    model = decoder(int4=int4)
    module, feeds, seen = onnx2fx.load(model), prompt(model), []
    for layer in module.model.layers:
        layer.register_forward_hook(lambda _, inputs, outputs: seen.append(outputs))
    module(*arguments(model, feeds))
    norms = ["1/input_layernorm", "2/input_layernorm", "3/final_norm_layernorm"]
    sums = [onnx.ValueInfoProto(name=f"/model/layers.{n}/output_3") for n in norms]
    model.graph.output.extend(sums)
    states = (y for outputs in seen for y in outputs if getattr(y, "ndim", 0) == 3)
    assert_same(tuple(states), run_onnxruntime(model, feeds)[-3:])


@each_precision
def test_the_embedding_and_the_head_train_as_one_matrix(int4):
    model = decoder(int4=int4)
    module = check(model, prompt(model), dequantize=int4)
    table = module.model.embed_tokens
    assert type(table) is nn.Embedding
    large = [key for key, x in module.state_dict().items() if 48 in x.shape]
    assert large == ["model.embed_tokens.weight"]
    table.weight.data[7] = 0
    assert not module(*arguments(model, prompt(model)))[0][..., 7].any()


@each_precision
@pytest.mark.parametrize("flat", [False, True], ids=["tree", "flat"])
def test_a_checkpoint_of_the_first_release_loads(int4, flat):
    model = decoder(layers=1, int4=int4, extras=True)
    module, feeds = onnx2fx.load(model, flat=flat), prompt(model)
    for tensor in module.state_dict().values():
        tensor.zero_()
    name = "genai" + "_int4" * int4 + "_flat" * flat
    module.load_state_dict(load_file(RELEASED / f"{name}.safetensors"))
    assert_same(module(*arguments(model, feeds)), run_onnxruntime(model, feeds))


def test_other_keys_are_still_unexpected():
    module = onnx2fx.load(decoder(layers=1, int4=True, extras=True))
    state = load_file(RELEASED / "genai_int4.safetensors")
    state["other"] = torch.zeros(48, 16, dtype=torch.uint8)
    assert module.load_state_dict(state, strict=False).unexpected_keys == ["other"]


def test_a_module_that_is_called_like_an_operator_keeps_its_name():
    text = 'g (float[N, 4] x) => (y) { y = MatMul (x, "fc.MatMul.weight") }'
    model = parse(text, **{"fc.MatMul.weight": randn(4, 3)})
    model.graph.node[0].name = "/fc/MatMul/MatMul"
    assert list(check(model, {"x": randn(2, 4)}).state_dict()) == ["fc.MatMul.weight"]


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_table_with_zero_points_is_an_embedding(bits, dequantize):
    text = f"""g (int64[N, L] ids) => (y) {{
        y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>
            (codes, ids, scales, zeros) }}"""
    draw = np.random.default_rng(0).integers
    codes = draw(0, 256, (9, 48 * bits // 8), np.uint8)
    zeros = draw(0, 256, (9, -(-3 * bits // 8)), np.uint8)
    model = parse(text, 21, codes=codes, scales=randn(9, 3), zeros=zeros)
    feeds = [{"ids": np.array([[8, 0, 3], [3, -1, 2]])}, {"ids": np.zeros((1, 0), int)}]
    module = check(model, *feeds, dequantize=dequantize)
    [table] = module.children()
    if not dequantize:  # under the file's names, as the first release had them
        state = {x.name: onnx.numpy_helper.to_array(x) for x in model.graph.initializer}
        module.load_state_dict({key: torch.tensor(x) for key, x in state.items()})
    assert isinstance(table, nn.Embedding)
    assert table.weight.is_floating_point() == dequantize


@each_precision
def test_the_length_does_not_depend_on_the_number_of_layers(int4):
    few, many = (code_of(decoder(layers, int4)).count("\n") for layers in (3, 12))
    assert few == many <= (400 if int4 else 300)


@pytest.mark.parametrize(
    ("kinds", "test"), [("cca" * 3, "i % 3 == 2"), ("caccacac", "i in (1, 4, 6)")]
)
def test_two_kinds_of_layer_are_built_in_one_loop(kinds, test):
    net = cached_models.Decoder(kinds)
    model, feeds = net.export(), net.feeds(past=2)
    check(model, {name: x.numpy() for name, x in feeds.items()})
    assert re.search(rf"if {re.escape(test)}\s+else \w+\(", code_of(model))


def test_it_trains_and_compiles_with_no_cache():
    module = onnx2fx.load(decoder(2, extras=True)).train()
    ids = torch.arange(10).view(2, 5)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    logits, wanted = (m(ids, torch.ones_like(ids))[0] for m in (compiled, module))
    torch.testing.assert_close(logits, wanted)
    logits.square().mean().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
