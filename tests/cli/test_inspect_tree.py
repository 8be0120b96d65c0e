"""`onnx2fx inspect --tree`."""

import json
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.cli import main
from tests.recover.exports import export
from tests.support import parse, randn


class Layer(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.layers = nn.Sequential(*map(Layer, [8, 8, 8, 6]))
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.layers(self.norm(x)) * self.gain


@pytest.fixture
def tree(tmp_path, capsys):
    def tree(model, *flags):
        onnx.save(model, tmp_path / "model.onnx")
        status = main(["inspect", str(tmp_path / "model.onnx"), "--tree", *flags])
        text = capsys.readouterr().out
        return status, json.loads(text) if flags else text.partition("\n\n")[2]

    return tree


def test_the_manual_shows_what_is_printed(tree):
    status, text = tree(export(Net(), torch.randn(2, 4)))
    assert status == 0 and "0-2" in text and "3 x Layer" in text
    assert text in (Path(__file__).parents[2] / "docs/verify.md").read_text("utf-8")


def test_each_row_is_true_of_the_generated_module(tree):
    model = export(Net(), torch.randn(2, 4))
    _, facts = tree(model, "--json")

    def compare(branch, module):
        assert branch["type"] == type(module).__name__
        assert branch["parameters"] == sum(p.numel() for p in module.parameters())
        assert branch["buffers"] == sum(b.numel() for b in module.buffers())
        children = dict(module.named_children())
        for inner in branch["modules"]:
            for step in range(inner["repeats"]):
                name = str(int(inner["name"]) + step) if step else inner["name"]
                compare(inner, children.pop(name))
        assert not children

    compare(facts["tree"], onnx2fx.load(model))


def test_names_in_the_tree_cannot_steer_the_terminal(tree):
    model = export(Net(), torch.randn(2, 4))
    for node in model.graph.node:
        node.name = node.name.replace("layers", "\x1b[2J\n")
    status, text = tree(model)
    assert status == 0 and text and text.replace("\n", "").isprintable()


def test_a_model_that_does_not_convert_has_facts_and_no_tree(tree):
    text = 'g (float[1, 1, 4] x) => (y) { y = Conv <auto_pad = "ODD"> (x, w) }'
    status, facts = tree(parse(text, w=randn(1, 1, 3)), "--json")
    assert (status, facts["nodes"], "tree" in facts) == (1, 1, False)
    assert "ODD" in facts["problems"][0]
