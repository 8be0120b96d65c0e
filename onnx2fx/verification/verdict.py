"""Runs a module on every sample, and sums the results up as a report."""

import math
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.compare import Difference, describe
from onnx2fx.dequantize import has_quantised_nodes
from onnx2fx.errors import Error
from onnx2fx.reader.defaults import optional_inputs
from onnx2fx.verification.dequantised import judge_dequantised
from onnx2fx.verification.divergence import locate
from onnx2fx.verification.hooks import Overflow
from onnx2fx.verification.judge import Finding, explain, explain_crash
from onnx2fx.verification.oracle import to_torch
from onnx2fx.verification.precision import RTOL
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.report import Output, Report
from onnx2fx.verification.runner import ModuleError, Runner
from onnx2fx.verification.search import Sample
from onnx2fx.verification.trial import Trial

_NOT_COMPUTED = Difference(math.inf, False, "not computed")


def verdict(reference: Reference, runner: Runner, find_cause: bool = True) -> Report:
    """The report is on the first sample that fails, or else on the least certain."""
    optional = [port.name for port in optional_inputs(reference.oracle.model)]
    runner = replace(runner, optional=optional)
    samples = [
        sample
        for sample in reference.samples
        if not sample.changes_defaults or runner.keywords(sample.feeds)
    ]
    reports = []
    for sample in samples:
        report = _check(reference, reference.trial(runner, sample), find_cause)
        if report.status == "failed":
            return _noted(report, *_how_it_was_made(reference, sample))
        reports.append(report)
        if _is_dequantised(reference) and (not report.ok or _has_limit(reference)):
            break  # other ranges saturate the quantised model
    # A flag that switches dropout on takes nothing from what the other samples showed.
    telling = [
        report
        for report, sample in zip(reports, samples, strict=False)
        if not (sample.changes_defaults and report.status == "random")
    ]
    report = max(telling, key=lambda each: (not each.ok, each.node_by_node))
    try:
        runner.run_with_autograd(samples[0].feeds)
    except ModuleError as error:
        return _noted(replace(report, status="failed"), f"with autograd on, {error}")
    tried = samples[: len(reports)]
    return _noted(report, *_weak_evidence(report, tried), *_coverage(tried))


def _check(reference: Reference, trial: Trial, find_cause: bool) -> Report:
    got = None
    try:
        got = trial.run()
        found = trial.differences(got)
        report = _report(reference, trial.sample, found)
    except ModuleError as error:
        found = [_NOT_COMPUTED] * len(trial.tolerances)
        report = _noted(_report(reference, trial.sample, found), str(error))
    if report.ok:
        return report
    try:
        finding = _finding(reference, trial, got, found)
        blamed = finding.culprit() if find_cause else None
        if blamed is not None:
            cause = locate(
                reference.graph, blamed, reference.translation, trial.runner.code
            )
            report = replace(report, first_divergence=cause)
    except Error as error:
        return _noted(report, f"can't find the cause: {error}")
    stepwise = finding.status == "passed" and finding.note is not None
    report = replace(report, status=finding.status, node_by_node=stepwise)
    return _noted(report, finding.note) if finding.note else report


def _finding(
    reference: Reference, trial: Trial, got: list[Any] | None, found: list[Difference]
) -> Finding:
    if _is_dequantised(reference):
        is_first = trial.sample is reference.samples[0]
        is_broken = got is None or (is_first and any(each.problem for each in found))
        if is_broken or _has_limit(reference):
            return Finding("failed")
        return judge_dequantised(reference, trial.runner)
    if got is None:
        return Finding("failed", culprit=lambda: explain_crash(reference, trial))
    if _has_no_answer(reference, trial, got, found):
        return Finding("passed")
    return explain(reference, trial, got, found)


def _has_no_answer(
    reference: Reference, trial: Trial, got: list[Any], found: list[Difference]
) -> bool:
    """None that rounding leaves be, outside the usual range or after a long loop."""
    is_unusual = trial.sample.gain != 1
    if is_unusual and reference.coarse:
        trial.run(overflow := Overflow())
        if overflow.happened:
            return True
    # A loop's trips can't be checked one by one, so the first sample must vouch for it.
    has_loop = any(node.op in ("Loop", "Scan") for node in reference.graph.all_nodes())
    may_drift = has_loop and trial.sample is not reference.samples[0]
    return bool((is_unusual or may_drift) and trial.effect_of_rounding(got, found))


def _is_dequantised(reference: Reference) -> bool:
    return reference.settings.dequantize and has_quantised_nodes(reference.oracle.model)


def _has_limit(reference: Reference) -> bool:
    return reference.rtol is not None or reference.atol > 0


def _report(reference: Reference, sample: Sample, found: list[Difference]) -> Report:
    names = [port.name for port in reference.graph.outputs]
    pairs = list(zip(names, found, strict=True))
    coarsest = max((reference.coarse.get(name, RTOL) for name in names), default=RTOL)
    return Report(
        "passed" if all(each.ok for each in found) else "failed",
        {name: describe(to_torch(value)) for name, value in sample.feeds.items()},
        [Output(name, each.error, each.ok, each.problem) for name, each in pairs],
        coarsest if reference.rtol is None else reference.rtol,
        reference.atol,
        notes=[
            f"output {name!r} differs in a part with a scale of its own: {each.part}"
            for name, each in pairs
            if each.part
        ],
    )


def _noted(report: Report, *notes: str) -> Report:
    return replace(report, notes=[*report.notes, *notes])


def _how_it_was_made(reference: Reference, sample: Sample) -> list[str]:
    if not (count := reference.samples.index(sample)):
        return []
    scaled = f", with {sample.gain:.3g} times the usual range" * (sample.gain != 1)
    return [f"this is set {count + 1} of the made-up inputs{scaled}"]


def _coverage(samples: list[Sample]) -> list[str]:
    if len(samples) == 1:
        return []
    shapes = {str([describe(to_torch(x)) for x in s.feeds.values()]) for s in samples}
    return [
        f"tried {len(samples)} sets of inputs, of {len(shapes)} size"
        + "s" * (len(shapes) > 1)
    ]


def _weak_evidence(report: Report, samples: list[Sample]) -> list[str]:
    """Almost any module would agree on an output with no numbers in it."""
    columns = zip(*(sample.expected for sample in samples), strict=True)
    return [
        f"output {output.name!r} is {'all NaN' if values[0].numel() else 'empty'} on "
        "both sides, which shows little; give real inputs with --inputs"
        for output, values in zip(report.outputs, columns, strict=True)
        if all(torch.is_tensor(value) and (value != value).all() for value in values)
    ]
