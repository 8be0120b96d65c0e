"""What decoders other than Llama do: the layers still share a class, and read well."""

import io
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import check, code_of, randn

LAYERS = 4
PAST = [f"past.{i}.{part}" for i in range(LAYERS) for part in ("key", "value")]


class Rotary(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.inv_freq = base ** -torch.linspace(0, 1, 6)

    def forward(self, positions):
        column = self.inv_freq[None, :, None].expand(positions.shape[0], -1, 1)
        angles = (column @ positions[:, None, :].float()).transpose(1, 2)
        angles = torch.cat([angles, angles], -1)
        return angles.cos(), angles.sin()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(24, 24) for _ in range(3))
        self.q_norm = nn.LayerNorm(12)

    def heads(self, x, past, turn=lambda x: x):
        q, k, v = (
            project(x).view(*x.shape[:2], -1, 12).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        k, v = torch.cat([past[0], turn(k)], 2), torch.cat([past[1], v], 2)
        return turn(self.q_norm(q)), k, v


class Rotated(Attention):
    def forward(self, x, past, cos, sin):
        def turn(y):
            other = torch.cat([-y[..., 6:], y[..., :6]], -1)
            return y * cos.unsqueeze(1) + other * sin.unsqueeze(1)

        q, k, v = self.heads(x, past, turn)
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        return x + y.reshape(*x.shape[:2], -1), (k, v)


class SpelledOut(Attention):
    def forward(self, x, past, allowed, mask):
        q, k, v = self.heads(x, past)
        keys = k.shape[2]
        scores = (q @ k.transpose(2, 3)).tanh()
        scores = scores.where(allowed[keys - q.shape[2] : keys, :keys], -1e9)
        y = ((scores + mask).softmax(-1) @ v).transpose(1, 2)
        return x + y.reshape(*x.shape[:2], -1), (k, v)


class Decoder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(LAYERS))
        self.rotary_emb, self.rotary_emb_local = Rotary(1e4), Rotary(100.0)
        self.allowed = nn.Buffer(torch.ones(16, 16, dtype=torch.bool).tril())

    def forward(self, x, positions, *past):
        if isinstance(self.layers[0], Rotated):
            shared = self.rotary_emb(positions), self.rotary_emb_local(positions)
        else:
            keys = torch.arange(past[0].shape[2] + x.shape[1])
            mask = torch.where(keys > positions[:, None, :, None], -1e4, 0.0)
            shared = [(self.allowed, mask)] * 2
        present = []
        for i, layer in enumerate(self.layers):
            x, cache = layer(x, past[2 * i : 2 * i + 2], *shared[i % 2])
            present += cache
        return x, *present


def feeds(past, length):
    given = {"x": randn(2, length, 24)}
    given["positions"] = np.tile(np.arange(past, past + length), (2, 1))
    return given | {n: randn(2, 2, past, 12, seed=i) for i, n in enumerate(PAST)}


def printed(layer):
    torch.manual_seed(0)
    given, file = feeds(3, 2), io.BytesIO()
    axes = {n: {0: "batch"} | ({2: "past"} if n in PAST else {1: "new"}) for n in given}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Decoder(layer),
            tuple(map(torch.from_numpy, given.values())),
            file,
            dynamo=False,
            input_names=[*given],
            output_names=["y", *(name.replace("past", "present") for name in PAST)],
            dynamic_axes=axes,
        )
    model = onnx.load_from_string(file.getvalue())
    check(model, feeds(0, 4), feeds(5, 1), atol=1e-4)
    return code_of(model)


@pytest.fixture(scope="module")
def rotated():
    return printed(Rotated)


@pytest.fixture(scope="module")
def spelled_out():
    return printed(SpelledOut)


def test_two_rotary_embeddings_of_the_same_positions_share_a_class(rotated):
    assert rotated.count("torch.cos(") == 1 and "unsqueeze" not in rotated


def test_heads_that_are_normalised_need_no_sizes(rotated):
    assert "reshape" not in rotated


def test_the_first_layer_reads_its_keys_length_as_the_others_do(spelled_out):
    assert len(re.findall(r"^class ", spelled_out, re.M)) == 2


def test_an_attention_that_is_spelled_out_has_the_usual_names(spelled_out):
    assert "q @ k.transpose" in spelled_out and "@ v" in spelled_out
    assert "attn_mask: Tensor" in spelled_out
