"""A tiny encoder and decoder, in the files that Optimum writes for such a model."""

import io
import warnings
from functools import cache

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import nn

LAYERS, WIDTH, HEADS, WORDS = 3, 8, 2, 11
PARTS = [f"{a}.{b}" for a in ("decoder", "encoder") for b in ("key", "value")]
PAST = [f"past_key_values.{i}.{part}" for i in range(LAYERS) for part in PARTS]
PRESENT = [name.replace("past_key_values", "present") for name in PAST]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            setattr(self, name, nn.Linear(WIDTH, WIDTH, bias=name != "k_proj"))

    def forward(self, x, memory=None, past=(), mask=None):
        def heads(y):
            return y.view(x.shape[0], -1, HEADS, WIDTH // HEADS).transpose(1, 2)

        source = x if memory is None else memory
        if past and memory is not None:
            k, v = past
        else:
            k, v = heads(self.k_proj(source)), heads(self.v_proj(source))
            if past:
                k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        y = F.scaled_dot_product_attention(heads(self.q_proj(x)), k, v, mask)
        return self.out_proj(y.transpose(1, 2).reshape(x.shape[0], -1, WIDTH)), (k, v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn, self.encoder_attn = Attention(), Attention()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x, memory, past, mask):
        h, own = self.self_attn(self.norm(x), None, past[:2], mask)
        x = x + h
        h, other = self.encoder_attn(x, memory, past[2:])
        return x + h, (*own, *other)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(WORDS, WIDTH)
        self.embed_positions = nn.Embedding(16, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, ids, memory, past):
        start = past[0].shape[2] if past else 0
        positions = torch.arange(start, start + ids.shape[1])
        mask = torch.arange(start + ids.shape[1]) <= positions[:, None]
        x, present = self.embed_tokens(ids) + self.embed_positions(positions), []
        for index, layer in enumerate(self.layers):
            x, kept = layer(x, memory, past[4 * index : 4 * index + 4], mask)
            present += kept
        return x, present


class Encoder(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embed_tokens, self.fc = embedding, nn.Linear(WIDTH, WIDTH)

    def forward(self, ids):
        return self.fc(self.embed_tokens(ids)).tanh()


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = Decoder()
        self.lm_head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids, memory, *past):
        x, present = self.decoder(ids, memory, past)
        return self.lm_head(x), *(present[i] for i in _returned(past))


def _returned(past):
    return [i for i, name in enumerate(PRESENT) if not past or "decoder" in name]


@cache
def original():
    """The encoder and the decoder, which share their embedding."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        decoder = Seq2Seq()
        for parameter in decoder.parameters():
            nn.init.normal_(parameter, std=0.4)
        return Encoder(decoder.decoder.embed_tokens).eval(), decoder.eval()


def feeds(past, length=2, batch=2):
    rng = np.random.default_rng([past, length])
    given = {
        "input_ids": rng.integers(WORDS, size=(batch, length)),
        "encoder_hidden_states": rng.standard_normal((batch, 5, WIDTH), np.float32),
    }
    for name in PAST:
        shape = batch, HEADS, past if "decoder" in name else 5, WIDTH // HEADS
        given[name] = rng.standard_normal(shape, np.float32)
    return given | {"use_cache_branch": np.array([past > 0])}


def _export(module, inputs, outputs):
    given, file = feeds(past=3), io.BytesIO()
    axes = {"input_ids": {1: "length"}, "encoder_hidden_states": {1: "source"}}
    axes |= {name: {2: "past" if "decoder" in name else "source"} for name in PAST}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(torch.from_numpy(given[name]) for name in inputs),
            file,
            dynamo=False,
            opset_version=18,
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} | axes[name] for name in inputs},
        )
    return onnx.load_from_string(file.getvalue())


@cache
def files():
    """By name. They are shared between tests, so copy one to change it."""
    (encoder, decoder), first = original(), ["input_ids", "encoder_hidden_states"]
    later = ["logits", *(PRESENT[i] for i in _returned(PAST))]
    without = _export(decoder, first, ["logits", *PRESENT])
    cached = _export(decoder, first + PAST, later)
    return {
        "encoder_model": _export(encoder, first[:1], ["last_hidden_state"]),
        "decoder_model": without,
        "decoder_with_past_model": cached,
        "decoder_model_merged": _merged(cached, without),
    }


def _merged(cached, without):
    """One If over both graphs. Equal weights are stored once, under a suffixed name."""
    helper, shared, bodies = onnx.helper, {}, []
    outputs = [onnx.ValueInfoProto(name=value.name) for value in without.graph.output]
    for graph in (without.graph, cached.graph):
        body, names = onnx.GraphProto(name="body", node=graph.node, output=outputs), {}
        for tensor in graph.initializer:
            array = onnx.numpy_helper.to_array(tensor)
            copy = onnx.numpy_helper.from_array(
                array, f"{tensor.name}_merged_{len(bodies)}"
            )
            names[tensor.name] = shared.setdefault(array.tobytes(), copy).name
        for node in body.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        empty = onnx.numpy_helper.from_array(np.zeros((0, HEADS, 1, 4), np.float32))
        for value in outputs:
            if all(value.name != each.name for each in graph.output):
                body.node.append(
                    helper.make_node("Constant", [], [value.name], value=empty)
                )
        bodies.append(body)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    names = [value.name for value in outputs]
    node = helper.make_node(
        "If", [flag.name], names, else_branch=bodies[0], then_branch=bodies[1]
    )
    inputs = {v.name: v for v in (*without.graph.input, *cached.graph.input, flag)}
    graph = helper.make_graph(
        [node], "merged", inputs.values(), outputs, shared.values()
    )
    return helper.make_model(graph, opset_imports=cached.opset_import, ir_version=10)
