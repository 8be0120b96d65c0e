"""Runs a generated module beside onnxruntime."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.conversion import title
from onnx2fx.dequantize import has_quantised_nodes
from onnx2fx.errors import Error, UsageError, about
from onnx2fx.graph.types import declared_info
from onnx2fx.ops.modes import may_be_training
from onnx2fx.options import Options
from onnx2fx.output.importing import instantiate, train_layers
from onnx2fx.pipeline import to_program, translate
from onnx2fx.plugins import load_plugins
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
    load_plugins(settings.plugin)
    with about(source):
        model = read(source)
        tolerance = Tolerance(_default_rtol(model) if rtol is None else rtol, atol)
        translation = None if module else translate(model, title(source), settings)
        oracle = Oracle(source, model)
        feeds, expected = find_inputs(oracle, inputs, dims or {})
        oracle.close()
        if translation:
            built = instantiate(translation.code, translation.tensors).to(place)
            subject = Subject(built, translation.code, place)
        else:
            subject = from_file(module or "", place)
            settings = _as_stamped(settings, subject.code)
        if may_be_training(model):  # onnxruntime runs the file as it is
            exported = translation or translate(model, title(source), settings)
            train_layers(subject.module, exported.training)
        trial = Trial(subject, oracle, feeds, expected, tolerance)
        report = _report(trial)
        if report.ok:
            return replace(report, notes=_weak_evidence(report, expected))
        if settings.dequantize and has_quantised_nodes(model):
            return _dequantised(report, judged=rtol is not None or atol > 0)
        return _explained(report, trial, settings)


def _report(trial: Trial) -> Report:
    outputs, crash = trial.run()
    return Report(
        "passed" if all(output.ok for output in outputs) else "failed",
        {name: describe(to_torch(value)) for name, value in trial.feeds.items()},
        outputs,
        trial.tolerance.rtol,
        trial.tolerance.atol,
        notes=[crash] if crash else [],
    )


def _weak_evidence(report: Report, expected: list[Any]) -> list[str]:
    """Almost any module would agree on an output with no numbers in it."""
    return [
        f"output {output.name!r} is {'all NaN' if value.numel() else 'empty'} on both "
        "sides, which shows little; give real inputs with --inputs"
        for output, value in zip(report.outputs, expected, strict=True)
        if torch.is_tensor(value) and (value != value).all()
    ]


def _dequantised(report: Report, judged: bool) -> Report:
    """A float model is meant to differ, and only its user knows by how much."""
    note = (
        "the module is dequantised, and onnxruntime runs the quantised model, so they "
        "differ by its rounding\nset a limit with --rtol, or verify without "
        "--dequantize"
    )
    if judged or any(output.problem for output in report.outputs):
        return report
    return replace(report, status="approximate", notes=[note])


def _explained(report: Report, trial: Trial, settings: Options) -> Report:
    model = trial.oracle.model
    try:
        report, blamed = explain(trial, to_program(model, settings), report)
        if blamed is None:
            return report
        translation = translate(model, title(trial.oracle.source), settings)
    except Error as error:
        return replace(report, notes=[*report.notes, f"can't find the cause: {error}"])
    divergence = locate(model.graph, blamed, translation, trial.subject.code)
    return replace(report, first_divergence=divergence)


def _as_stamped(settings: Options, code: str) -> Options:
    """With the flags that `code` was generated with, so that its lines can be found."""
    stamped = " ".join(re.findall(r"^# options: (.*)$", code, re.MULTILINE)).split()
    flags: dict[str, Any] = {
        name: True for name in stamped if vars(settings).get(name) is False
    }
    return replace(settings, **flags)


def _default_rtol(model: Model) -> float:
    types = {declared_info(port).dtype for port in model.graph.inputs}
    casts = {n.attributes.get("to") for n in model.graph.all_nodes() if n.op == "Cast"}
    outputs = {port.type.tensor_type.elem_type for port in model.graph.outputs}
    for dtype, rtol in _COARSE_TOLERANCES.items():
        if dtype in types or ONNX_TYPES[dtype] in casts | outputs:
            return rtol
    return _TOLERANCE
