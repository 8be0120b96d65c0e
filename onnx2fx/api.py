"""The Python interface."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import fx, nn

from onnx2fx import output, pipeline
from onnx2fx.codegen.graph_module import graph_module
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate
from onnx2fx.output.paths import module_name
from onnx2fx.reader import Source, read
from onnx2fx.structure import design


@dataclass(frozen=True)
class Result:
    module_path: Path
    weights_path: Path
    warnings: list[str]


def convert(
    source: Source,
    out_dir: str | os.PathLike[str],
    name: str | None = None,
    force: bool = False,
    **options: Any,
) -> Result:
    """Write `name.py` and `name.safetensors` into `out_dir`."""
    translation = pipeline.translate(read(source), _title(source), Options.of(options))
    stem = module_name(name or Path(_title(source)).stem)
    module_path = Path(out_dir) / f"{stem}.py"
    weights_path = output.write(translation, module_path, force)
    return Result(module_path, weights_path, translation.warnings)


def load(
    source: Source, device: str | torch.device | None = None, **options: Any
) -> nn.Module:
    """The module that `convert` would write, imported and in eval mode."""
    translation = pipeline.translate(read(source), _title(source), Options.of(options))
    return instantiate(translation.code, translation.tensors).to(device)


def to_fx(source: Source, **options: Any) -> fx.GraphModule:
    """The model as one flat, runnable FX graph."""
    program = pipeline.to_program(read(source), Options.of(options))
    return graph_module(design(program, flat=True))


def _title(source: Source) -> str:
    return "model.onnx" if isinstance(source, onnx.ModelProto) else Path(source).name
