"""Runs the new file under onnxruntime, beside the module with its trained weights."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from onnx2fx.ops.modes import may_be_training
from onnx2fx.options import Options
from onnx2fx.output.importing import train_layers
from onnx2fx.reader import Source, read
from onnx2fx.updating.state import State
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.report import Report
from onnx2fx.verification.runner import from_file
from onnx2fx.verification.verdict import verdict


def compare(
    source: Source,
    options: Options,
    module: Path,
    state: State,
    sizes: Mapping[str, int],
) -> Report:
    def build(imported: ModuleType) -> nn.Module:
        keywords = inspect.signature(imported.Model).parameters  # an older one has none
        known = {name: size for name, size in sizes.items() if name in keywords}
        with torch.device("meta"):
            built: nn.Module = imported.Model(**known)
        _assign(built, state)
        return built.eval()

    model = read(source, options)
    with Reference(Oracle(source, model), options, brief=True) as reference:
        runner = from_file(module, torch.device("cpu"), build)
        if may_be_training(model):  # onnxruntime runs the file as it is
            train_layers(runner.module, reference.translation.training)
        return verdict(reference, runner, find_cause=False)


def _assign(module: nn.Module, state: State) -> None:
    """Whatever the shapes are, since a script may have swapped a layer for another."""
    tensors = {}
    for key, blank in module.state_dict(keep_vars=True).items():
        if key in state:
            tensors[key] = state[key].read().to(blank.dtype, copy=True).contiguous()
            blank.data = blank.new_empty(tensors[key].shape)
    module.load_state_dict(tensors, assign=True)
