"""Parameters that the dynamo exporter reshaped and renamed get their names back."""

import onnx
import pytest
import torch
from torch import nn

from onnx2fx.reader.origins import parameter_names
from tests.recover.exports import assert_same_parameters, convert, export
from tests.support import parse, randn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)
        self.attention = nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.norm(x)
        return self.attention(x, x, x, need_weights=False)[0]


def test_folded_parameters_are_parameters_with_their_names():
    net, x = Net(), torch.randn(3, 4, 8)
    assert_same_parameters(convert(export(net, x, exporter="dynamo"), x), net)


@pytest.mark.parametrize(
    "records",
    [
        {"add_1": "['norm.weight', 'val_0']"},
        {"val_1": "['fc.weight', 'fc.mask']"},
        {"val_1": "['fc.weight']", "val_2": "['fc.weight']"},
        {"val_1": "['fc.weight']", "fc.weight": ""},
    ],
)
def test_what_is_not_one_whole_parameter_keeps_its_name(records):
    tensors = dict.fromkeys(records, randn(4))
    graph = parse("g (float x) => (y) { y = Abs(x) }", **tensors).graph
    for name, record in records.items():
        value = onnx.ValueInfoProto(name=name)
        key = "pkg.onnxscript.optimizer.folded_from"
        value.metadata_props.add(key=key, value=record)
        graph.value_info.append(value)
    assert parameter_names(graph) == {}
