"""Language models that generate text."""

from unittest import mock

import numpy as np
import torch

from model_checks.expectations import fixed
from model_checks.registry import Origin, check
from model_checks.toolkit.export import TEXT, export
from model_checks.toolkit.fetch import pretrained
from model_checks.toolkit.runtime import session
from model_checks.toolkit.samples import (
    token_feeds,
)
from model_checks.toolkit.weights import randomise

GRANITE = Origin("Granite 4.0 hybrid, transformers", "random", "reduced")
SMOLLM = Origin("HuggingFaceTB/SmolLM2-135M-Instruct", "pretrained")


@check("granite_hybrid_small", GRANITE)
@check("granite_hybrid_moe_small", GRANITE, experts=4)
def granite(path, experts=0):
    """Three Mamba-2 layers and one attention layer; prefill only, with no cache."""
    import transformers as tf

    config = tf.GraniteMoeHybridConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=64,
        shared_intermediate_size=256,
        num_hidden_layers=4,
        layer_types=[
            "linear_attention",
            "linear_attention",
            "full_attention",
            "linear_attention",
        ],
        num_attention_heads=4,
        num_key_value_heads=2,
        attention_multiplier=32**-0.5,
        num_local_experts=experts,
        num_experts_per_tok=experts // 2,
        mamba_n_heads=8,
        mamba_d_state=16,
        mamba_chunk_size=16,
        initializer_range=0.08,
        tie_word_embeddings=True,
        use_cache=False,
        experts_implementation="batched_mm" if experts else "eager",
    )
    feeds = token_feeds(2000, [(2, 20), (3, 37)])
    net = randomise(tf.GraniteMoeHybridForCausalLM(config))

    # The exporter copies negative dims into Transpose, which is invalid.
    def permute(x, *dims):
        return torch.permute(x, [d % len(dims) for d in dims])

    # With a traced index, the exporter emits an invalid Tile.
    def tensor_split(x, indices, dim):
        return x.narrow(dim, 0, indices[0]), x.narrow(
            dim, indices[0], x.shape[dim] - indices[0]
        )

    with (
        mock.patch("torch.Tensor.permute", permute),
        mock.patch("torch.tensor_split", tensor_split),
    ):
        return export(path, net, feeds, ["logits"], axes=TEXT)


def same_greedy_tokens(generated):
    """From an empty cache, both pick the same 20 tokens, each with its own cache."""
    runner = session(generated.source)
    names = [each.name for each in runner.get_inputs()]
    first = np.load(generated.source.with_name("inputs_0.npz"))

    def generate(step):
        ids, mask, *cache = (first[name] for name in names)
        tokens = []
        for _ in range(20):
            logits, *cache = step([ids, mask, *cache])
            ids, mask = (
                logits[:, -1:].argmax(-1),
                np.pad(mask, [(0, 0), (0, 1)], "edge"),
            )
            tokens.append(ids.item())
        return tokens

    wanted = generate(lambda xs: runner.run(None, dict(zip(names, xs, strict=True))))
    with torch.no_grad():
        got = generate(
            lambda xs: [y.numpy() for y in generated.module(*map(torch.tensor, xs))]
        )
    return None if got == wanted else f"it generates {got}, not {wanted}"


@check("smollm2_135m", SMOLLM, same_greedy_tokens, fixed("the rotary frequencies", 32))
def smollm(path):
    """One graph for the prompt and for each step. The first feed has an empty cache."""
    import transformers as tf

    net = pretrained(tf.AutoModelForCausalLM, SMOLLM.source, dtype=torch.float32)
    config = net.config
    slots = [
        f"{i}.{kind}"
        for i in range(config.num_hidden_layers)
        for kind in ("key", "value")
    ]

    def feed(ids, past):
        batch, length = ids.shape
        shape = batch, config.num_key_value_heads, past, config.head_dim
        tensors = [torch.zeros(shape) for _ in slots]
        if past:  # On a cache of noise, onnxruntime is itself 1.3e-4 from float64.
            layers = net(torch.randint(1000, (batch, past))).past_key_values.layers
            tensors = [x for layer in layers for x in (layer.keys, layer.values)]
        names = (f"past_key_values.{slot}" for slot in slots)
        cache = dict(zip(names, tensors, strict=True))
        mask = torch.ones(batch, past + length, dtype=torch.int64)
        return {"input_ids": ids, "attention_mask": mask, **cache}

    def call(m, input_ids, attention_mask, **past):
        cache, tensors = tf.DynamicCache(), list(past.values())
        for index in range(config.num_hidden_layers):
            cache.update(*tensors[2 * index : 2 * index + 2], index)
        logits = m(input_ids, attention_mask, past_key_values=cache).logits
        return logits, *(
            x for layer in cache.layers for x in (layer.keys, layer.values)
        )

    tokenizer = pretrained(tf.AutoTokenizer, SMOLLM.source)
    prompt = torch.tensor([tokenizer.encode("The three largest cities of France are")])
    traced = feed(torch.randint(1000, (2, 3)), past=5)
    axes = {name: {0: "batch", 2: "past_sequence"} for name in traced}
    axes |= {"input_ids": TEXT, "attention_mask": {0: "batch", 1: "total_sequence"}}
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]
    return export(path, net, [traced, feed(prompt, past=0)], outputs, call, axes)[::-1]
