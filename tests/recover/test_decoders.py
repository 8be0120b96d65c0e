"""The layers of a decoder are one class, whatever the first one does for the rest."""

import re

import pytest
import torch
from torch import nn

from tests.recover.exports import EXPORTERS, assert_same_parameters, convert, export
from tests.support import code_of

TEXT = {0: "batch", 1: "tokens"}


class Attention(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        if first:
            self.table = nn.Embedding(4, 2)

    def forward(self, x, bias):
        batch, length, _ = x.shape
        if bias is None:
            at = torch.arange(length)
            distance = (at[:, None] - at).abs().clamp(max=3)
            bias = self.table(distance).permute(2, 0, 1).unsqueeze(0)
        q, k, v = (
            project(x).view(batch, -1, 2, 4).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        y = (q @ k.transpose(2, 3) + bias).softmax(-1) @ v
        return y.transpose(1, 2).reshape(batch, -1, 8), bias


class Layer(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(8), Attention(first)

    def forward(self, x, bias):
        y, bias = self.attention(self.norm(x), bias)
        return x + y, bias


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer(index == 0) for index in range(4))

    def forward(self, x):
        bias = None
        for layer in self.layers:
            x, bias = layer(x, bias)
        return x


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_position_bias_in_the_first_layer_is_made_before_the_loop(exporter):
    net = Stack()
    model = export(net, torch.randn(2, 3, 8), exporter=exporter, axes=TEXT)
    module, code = convert(model, torch.randn(3, 6, 8)), code_of(model)
    assert_same_parameters(module, net)
    assert len(re.findall(r"^class ", code, re.M)) == 3
    assert "has_table=True" in code and "for layer in self.layers:" in code
    module(torch.randn(1, 5, 8)).square().sum().backward()
    assert module.layers[0].attention.table.weight.grad.any()


class Transposed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        rows = torch.addmm(self.bias, x.view(-1, x.shape[-1]), self.weight)
        return rows.view(*x.shape[:-1], self.weight.shape[1])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_transposed_weight_is_a_linear_in_its_checkpoints_layout(exporter):
    net = nn.Sequential(Transposed(8, 6), nn.Tanh(), Transposed(6, 6))
    model = export(net, torch.randn(2, 3, 8), exporter=exporter, axes=TEXT)
    module = convert(model, torch.randn(3, 5, 8))
    assert_same_parameters(module, net)
    first = module.get_submodule("0")
    assert isinstance(first, nn.Linear)
    assert (first.in_features, first.out_features) == (8, 6)
    assert type(first)(8, 6).weight.shape == (8, 6)
