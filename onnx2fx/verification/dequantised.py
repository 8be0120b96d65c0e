"""Judges a dequantised module, which is meant to differ from the quantised model."""

import math
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.compare import describe, gaps
from onnx2fx.output.importing import instantiate, train_layers
from onnx2fx.verification.judge import Finding
from onnx2fx.verification.noise import nudged_outputs
from onnx2fx.verification.precision import quantisation_step
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.runner import Runner
from onnx2fx.verification.search import Sample
from onnx2fx.verification.trace import random_values

_STEP = 2 / 255  # moving the inputs by this share rounds every activation anew
_NOISE_MARGIN = 3
_FAR = 0.5  # of an output's own size; a module that returns zeros is off by 1


def judge_dequantised(reference: Reference, runner: Runner) -> Finding:
    """A module that is too far off in one range of inputs may be right in another.

    The quantised model saturates outside the range that it was calibrated for.
    """
    far = {port.name: math.inf for port in reference.graph.outputs}
    for sample in _samples(reference):
        got = reference.trial(runner, sample).run()
        distances = _distances(reference, sample, got)
        far = {n: min(d, distances[n]) for n, d in far.items() if n in distances}
        if not far:
            break
    for name, distance in far.items():
        note = (
            f"output {name!r} is off by {distance:.2g} of its own size or more, which "
            "quantisation doesn't explain"
        )
        return Finding("failed", note)
    if edited := _changed_output(reference, runner):
        note = f"output {edited!r} differs from that of a fresh dequantised conversion"
        return Finding("failed", note)
    note = (
        "the module is dequantised, and onnxruntime runs the quantised model, so they "
        "differ by its rounding\nset a limit with --rtol, or verify without "
        "--dequantize"
    )
    return Finding("approximate", note)


def _samples(reference: Reference) -> list[Sample]:
    return [sample for sample in reference.samples if not sample.changes_defaults]


def _distances(
    reference: Reference, sample: Sample, got: list[Any]
) -> dict[str, float]:
    """For each output that is too far off, its distance as a share of its own size."""
    far, runs = {}, None
    for index, port in enumerate(reference.graph.outputs):
        wanted = sample.expected[index]
        if not _is_amount(wanted) or describe(got[index]) != describe(wanted):
            continue
        step = quantisation_step(reference.graph, port.name)
        error = _norm((gaps(got[index], wanted)[0] - step).clamp(min=0))
        size = _norm(gaps(torch.zeros_like(wanted), wanted)[0])
        if error <= _FAR * size:
            continue
        runs = runs or nudged_outputs(reference.oracle, sample.feeds, _STEP)
        noise = [_norm(gap) for run in runs for gap in gaps(run[index], wanted)]
        if error > _NOISE_MARGIN * max(noise, default=0):
            far[port.name] = error / size if size else math.inf
    return far


def _is_amount(value: Any) -> bool:
    """Not an index or a flag, which the smallest error can change altogether."""
    return torch.is_tensor(value) and (
        value.is_floating_point() or value.dtype in (torch.int8, torch.uint8)
    )


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double()))


def _changed_output(reference: Reference, runner: Runner) -> str | None:
    """A file can be held to what onnx2fx makes, far more tightly than to the model."""
    if random_values(reference.program):
        return None
    made = reference.translation
    module = instantiate(made.code, made.tensors).to(runner.device)
    train_layers(module, made.training)
    fresh = replace(runner, module=module, code=made.code)
    for sample in _samples(reference):
        trial = reference.trial(runner, Sample(sample.feeds, fresh.run(sample.feeds)))
        found = trial.differences(got := trial.run())
        for port, difference in zip(reference.graph.outputs, found, strict=True):
            if not difference.ok and not trial.effect_of_rounding(got, found):
                return port.name
    return None
