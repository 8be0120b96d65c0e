"""Weights that an exporter transposed and renamed keep the checkpoint's names."""

import pytest
import torch
from torch import nn

from tests.recover.exports import EXPORTERS, assert_same_parameters, convert, export


def test_a_weight_is_named_like_its_bias():
    net, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16)), torch.randn(3, 2, 8)
    assert_same_parameters(convert(export(net, x), x), net)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(torch.tanh(self.embed(ids)))


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_tie_that_the_exporter_undid_keeps_both_names(exporter):
    net, ids = Tied(), torch.tensor([[1, 5, 10]])
    module = convert(export(net, ids, exporter=exporter), ids)
    torch.testing.assert_close(dict(module.state_dict()), dict(net.state_dict()))
