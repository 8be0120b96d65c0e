"""The Python interface."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from onnx2fx import pipeline
from onnx2fx.conversion import convert_to, title
from onnx2fx.errors import about
from onnx2fx.ir.run import runnable
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate
from onnx2fx.output.paths import module_name, weights_beside
from onnx2fx.passes.runner import run
from onnx2fx.reader import Source, read
from onnx2fx.recover import recovery_passes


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
    """Write `name.py` and `name.safetensors` into `out_dir`.

    Files that are up to date are left alone. Those that were edited, that onnx2fx
    didn't write, or that another release wrote with another state dict, are replaced
    only with `force`.
    """
    path = Path(out_dir) / f"{module_name(name or Path(title(source)).stem)}.py"
    conversion = convert_to(source, path, Options.of(options), force)
    return Result(path, weights_beside(path), conversion.warnings)


def load(
    source: Source, device: str | torch.device | None = None, **options: Any
) -> nn.Module:
    """The module that `convert` would write, imported and in eval mode."""
    settings = Options.of(options)
    with about(source):
        translation = pipeline.translate(
            read(source, settings), title(source), settings
        )
        module = instantiate(translation.code, translation.tensors)
    return module.to(device)


def to_fx(source: Source, **options: Any) -> fx.GraphModule:
    """The model as one flat, runnable FX graph."""
    settings = Options.of(options)
    with about(source):
        program = pipeline.to_program(read(source, settings), settings)
        passes = recovery_passes(replace(settings, flat=True))
        run(program, passes, skip=["bundle_cache"])
        return runnable(program).eval()
