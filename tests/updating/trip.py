"""Converts a model, changes its weights, and puts them back."""

from collections.abc import MutableSequence

import onnx
import pytest
import torch

import onnx2fx
from onnx2fx.errors import InternalError
from tests.files import load_written, save, snapshot
from tests.support import assert_same, run_onnxruntime, to_torch


class Trip:
    def __init__(self, model, folder, **options):
        is_proto = isinstance(model, onnx.ModelProto)
        self.source = save(model, folder / "model.onnx") if is_proto else model
        self.folder, self.out = folder, folder / "new.onnx"
        self.path = onnx2fx.convert(self.source, folder, **options).module_path
        self.module = load_written(self.path)

    def train(self, step=0.3):
        torch.manual_seed(0)
        for parameter in self.module.parameters():
            parameter.data = parameter.data + step * torch.randn_like(parameter)
        return self

    def update(self, state=None):
        state = self.module.state_dict() if state is None else state
        return onnx2fx.update(self.source, self.path, self.out, state, force=True)

    def new(self):
        return onnx.load(self.out)

    def compare(self, *all_feeds, atol=1e-4):
        for feeds in all_feeds:
            with torch.no_grad():
                got = self.module(*map(to_torch, feeds.values()))
            assert_same(got, run_onnxruntime(self.new(), feeds), atol=atol)

    def check(self, *all_feeds, atol=1e-4, same_graph=True):
        """Unchanged weights give the same file, and trained ones the same results."""
        assert not self.update().changed
        assert self.out.read_bytes() == self.source.read_bytes()
        result = self.train().update()
        assert result.changed and result.check
        self.compare(*all_feeds, atol=atol)
        if same_graph:
            assert outline(self.new()) == outline(onnx.load(self.source))
        return result

    def refusal(self, state=None):
        before = snapshot(self.folder)
        with pytest.raises(onnx2fx.Error) as caught:
            self.update(state)
        assert not isinstance(caught.value, InternalError)
        assert snapshot(self.folder) == before
        assert not list(self.folder.glob(".*"))
        return str(caught.value)


def outline(message):
    """All of a model but the numbers in its tensors."""
    if isinstance(message, MutableSequence):
        return list(map(outline, message))
    if not hasattr(message, "ListFields"):
        return message
    return [
        (field.name, outline(value))
        for field, value in message.ListFields()
        if not field.name.endswith("_data") and field.name != "floats"
    ]


def tensors(model):
    return {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
