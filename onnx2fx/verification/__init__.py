"""Runs a generated module beside onnxruntime."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.conversion import title
from onnx2fx.errors import UsageError, about
from onnx2fx.ops.modes import may_be_training
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate, train_layers
from onnx2fx.output.origin import is_source_of
from onnx2fx.output.stamp import stamped_options
from onnx2fx.pipeline import translate
from onnx2fx.plugins import load_plugins
from onnx2fx.reader import Source, read
from onnx2fx.samples.given import Inputs
from onnx2fx.verification.oracle import Oracle, import_onnxruntime
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.report import Report
from onnx2fx.verification.runner import Runner, from_file, usable_device
from onnx2fx.verification.verdict import verdict


def verify(
    source: Source,
    *,
    module: str | os.PathLike[str] | None = None,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    device: str | torch.device | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    **options: Any,
) -> Report:
    """Compare the generated module, or the file `module`, with onnxruntime.

    `inputs` is an .npz file or a mapping by input name; inputs that it lacks are made
    up, with the sizes in `dims`. Given `rtol`, an output passes if its largest error
    is at most `rtol` times its largest magnitude, plus `atol`. By default each part of
    an output is held to its own scale, and to the rounding noise measured there.
    """
    import_onnxruntime()
    settings, place = Options.of(options), usable_device(device)
    if not (0 <= (rtol or 0) < math.inf and 0 <= atol < math.inf):
        raise UsageError("rtol and atol must be finite, and not negative")
    if not isinstance(module, str | os.PathLike | None):
        raise UsageError(
            f"the module must be the generated file's path, not {type(module).__name__}"
        )
    load_plugins(settings.plugin)
    with about(source):
        if module:
            settings = replace(stamped_options(module), **settings.chosen())
        model = read(source, settings)
        oracle = Oracle(source, model)
        translation = None if module else translate(model, title(source), settings)
        with Reference(oracle, settings, inputs, dims, rtol, atol) as reference:
            if translation:
                reference.translation = translation
                built = instantiate(translation.code, translation.tensors).to(place)
                runner = Runner(built, translation.code, place)
            else:
                runner = from_file(module or "", place)
            if may_be_training(model):  # onnxruntime runs the file as it is
                train_layers(runner.module, reference.translation.training)
            report = verdict(reference, runner)
        if (
            module
            and report.ok is False
            and not is_source_of(module, source, model, title(source))
        ):
            report.notes.append(
                f"{module} was generated from another file, or this one was renamed"
            )
        return report
