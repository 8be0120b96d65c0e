"""A tiny Llama of `transformers`, exported with Optimum's inputs and outputs."""

import functools
import io
import warnings

import pytest
import torch
from torch import nn

VOCABULARY, LAYERS = 64, 2
_SLOTS = [f"{i}.{part}" for i in range(LAYERS) for part in ("key", "value")]


def original():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=LAYERS, initializer_range=0.15
    )
    net = transformers.LlamaForCausalLM(config).eval()
    for parameter in net.parameters():  # or the exporter merges the norms' ones
        parameter.data += 0.01 * torch.randn_like(parameter)
    return net


class _WithFlatCache(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.model, self.lm_head = net.model, net.lm_head

    def forward(self, ids, mask, positions, *past):
        cache = pytest.importorskip("transformers").DynamicCache()
        for index in range(LAYERS):
            cache.update(*past[2 * index : 2 * index + 2], index)
        x = self.model(ids, mask, positions, cache).last_hidden_state
        present = (y for layer in cache.layers for y in (layer.keys, layer.values))
        return self.lm_head(x), *present


@functools.cache
def exported():
    """The bytes of the ONNX file."""
    text = {0: "batch_size", 1: "sequence_length"}
    axes = {"input_ids": text, "attention_mask": text | {1: "total_length"}}
    axes |= {"position_ids": text}
    axes |= {
        f"past_key_values.{s}": {0: "batch_size", 2: "past_length"} for s in _SLOTS
    }
    ids, file = torch.ones(2, 3, dtype=torch.int64), io.BytesIO()
    past = [torch.randn(2, 2, 5, 16) for _ in _SLOTS]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _WithFlatCache(original()).eval(),
            (ids, ids.new_ones(2, 8), ids.cumsum(1) + 4, *past),
            file,
            dynamo=False,
            input_names=list(axes),
            output_names=["logits", *(f"present.{slot}" for slot in _SLOTS)],
            dynamic_axes=axes,
        )
    return file.getvalue()
