"""Runs a generated module beside onnxruntime."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch

from onnx2fx import pipeline
from onnx2fx.errors import Error, UsageError
from onnx2fx.graph.types import declared_info
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate
from onnx2fx.reader import Source, read
from onnx2fx.reader.dtypes import ONNX_TYPES
from onnx2fx.reader.model import Model
from onnx2fx.verification.compare import Tolerance, describe
from onnx2fx.verification.divergence import locate
from onnx2fx.verification.inputs import Inputs, find_inputs
from onnx2fx.verification.judge import Trial, explain
from onnx2fx.verification.oracle import Oracle, import_onnxruntime, to_torch
from onnx2fx.verification.report import Report
from onnx2fx.verification.subject import Subject, from_file, usable_device

# A model is only as exact as the coarsest type that it computes in.
_COARSE_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_TOLERANCE = 1e-4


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
    up, with the sizes in `dims`. An output passes if its largest error is at most
    `rtol` times its largest magnitude, plus `atol`.
    """
    import_onnxruntime()
    settings, place = Options.of(options), usable_device(device)
    if not (0 <= (rtol or 0) < math.inf and 0 <= atol < math.inf):
        raise UsageError("rtol and atol must be finite, and not negative")
    model = read(source)
    title = "model.onnx" if isinstance(source, onnx.ModelProto) else Path(source).name
    translation = None if module else pipeline.translate(model, title, settings)
    tolerance = Tolerance(_default_rtol(model) if rtol is None else rtol, atol)

    oracle = Oracle(source, model)
    feeds, expected = find_inputs(oracle, inputs, dims or {})
    oracle.close()
    if translation:
        built = instantiate(translation.code, translation.tensors).to(place)
        subject = Subject(built, translation.code, place)
    else:
        subject = from_file(module or "", place)
    trial = Trial(subject, oracle, feeds, expected, tolerance)
    outputs, crash = trial.run()
    given = {name: describe(to_torch(value)) for name, value in feeds.items()}
    status = "passed" if all(output.ok for output in outputs) else "failed"
    report = Report(status, given, outputs, tolerance.rtol, atol)
    if report.ok:
        return report

    report = replace(report, notes=[crash] if crash else [])
    try:
        report, blamed = explain(trial, pipeline.to_program(model, settings), report)
        if blamed is None:
            return report
        translation = translation or pipeline.translate(model, title, settings)
    except Error as error:
        return replace(report, notes=[*report.notes, f"can't find the cause: {error}"])
    divergence = locate(model.graph, blamed, translation, subject.code)
    return replace(report, first_divergence=divergence)


def _default_rtol(model: Model) -> float:
    types = {declared_info(port).dtype for port in model.graph.inputs}
    casts = {n.attributes.get("to") for n in model.graph.all_nodes() if n.op == "Cast"}
    outputs = {port.type.tensor_type.elem_type for port in model.graph.outputs}
    for dtype, rtol in _COARSE_TOLERANCES.items():
        if dtype in types or ONNX_TYPES[dtype] in casts | outputs:
            return rtol
    return _TOLERANCE
