"""Decides what a mismatch means: a fault, random numbers or amplified rounding."""

import math
import tempfile
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch

from onnx2fx.graph.program import Program
from onnx2fx.verification.compare import NOT_FINITE, Tolerance
from onnx2fx.verification.divergence import downstream, first_missed
from onnx2fx.verification.guided import Guide, Jitter, Meter
from onnx2fx.verification.lowerings import wrongly_lowered
from onnx2fx.verification.oracle import Feeds, Oracle
from onnx2fx.verification.report import Output, Report
from onnx2fx.verification.subject import ModuleError, Subject
from onnx2fx.verification.trace import random_values, trace

_NOISE_MARGIN = 10  # rounding explains an error up to this many times its own effect


@dataclass(frozen=True)
class Trial:
    """One module, one set of inputs, and the right answer."""

    subject: Subject
    oracle: Oracle
    feeds: Feeds
    expected: list[Any]
    tolerance: Tolerance

    def run(
        self, hook: AbstractContextManager[Any] | None = None
    ) -> tuple[list[Output], str | None]:
        """Each output's error, and what went wrong if there are no outputs."""
        try:
            got = self.subject.run(self.feeds, hook)
            if len(got) == len(self.expected):
                return self.compare(got, self.expected), None
            crash = f"the module gave {len(got)} outputs, not {len(self.expected)}"
        except ModuleError as error:
            crash = str(error)
        ports = self.oracle.model.graph.outputs
        return [Output(p.name, math.inf, False, "not computed") for p in ports], crash

    def compare(self, got: list[Any], wanted: list[Any]) -> list[Output]:
        names = [port.name for port in self.oracle.model.graph.outputs]
        return list(map(self.tolerance.judge, names, got, wanted))


def explain(
    trial: Trial, program: Program, failed: Report
) -> tuple[Report, str | None]:
    """The verdict on outputs that differ, and the ONNX value that is to blame."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        _, crash = trial.run(meter := Meter())
        values = trace(trial.oracle, program, trial.feeds, meter.total, Path(scratch))
        return _explain(trial, program, failed, values, bool(crash))


def _explain(
    trial: Trial,
    program: Program,
    failed: Report,
    values: dict[str, torch.Tensor],
    crashed: bool,
) -> tuple[Report, str | None]:
    graph = program.model.graph
    sources = random_values(program)
    if sources and _is_steady(trial):
        sources = []
    random = downstream(graph, sources)
    traced, values = values, {k: v for k, v in values.items() if k not in random}

    def follow(steer: bool) -> tuple[Guide, list[str]]:
        guide = Guide(values, graph, trial.tolerance, steer)
        return guide, [output.name for output in trial.run(guide)[0] if not output.ok]

    def blame(wrong: list[str], seen: set[str]) -> str | None:
        blamed = first_missed(graph, wrong, seen, values.keys() - seen)
        return None if blamed in random else blamed

    def noted(note: str, **changes: Any) -> Report:
        return replace(failed, notes=[*failed.notes, note], **changes)

    guide, wrong = follow(steer=True)
    if crashed:
        # What the module never reached is not to blame.
        return failed, next(iter(wrongly_lowered(program, trial.feeds, guide)), None)
    if blame(wrong, guide.seen) or not random.issuperset(wrong):
        faults = wrongly_lowered(program, trial.feeds, guide)
        return failed, blame(wrong, guide.seen.difference(faults))
    if wrong:
        node = next(node for node in graph.nodes if sources[0] in node.outputs)
        note = f"{node} draws random numbers, so the outputs can't be compared"
        if traced.keys() >= set(sources):
            # Given onnxruntime's draws, the lowerings after them can be checked too.
            guide = Guide(traced, graph, trial.tolerance, steer=True)
            faults = wrongly_lowered(program, trial.feeds, guide)
            if blamed := next((name for name in faults if name not in sources), None):
                return failed, blamed
        if values:
            note += "; the values that don't depend on them agree"
        return noted(note, status="random"), None
    if any(output.problem == NOT_FINITE for output in failed.outputs):
        # However it arises, such a module is of no use.
        note = "each step is within the tolerance, but they lead to NaN or infinity"
    elif effect := _effect_of_rounding(trial, failed.outputs):
        note = (
            f"the model amplifies rounding: changing the last bits of its values "
            f"{effect}\nso each step was run on onnxruntime's own values, and agrees"
        )
        return noted(note, status="passed", node_by_node=True), None
    else:
        note = "each step is within the tolerance, but their errors add up to more"
    guide, wrong = follow(steer=False)
    return noted(note), blame(wrong, guide.seen)


def _is_steady(trial: Trial) -> bool:
    """Whether these inputs switch the noise off. Each run draws other numbers."""
    exact = replace(trial, tolerance=Tolerance(0, 0))
    runs = (trial.oracle.outputs(trial.feeds) for _ in range(3))
    steady = all(o.ok for run in runs for o in exact.compare(run, trial.expected))
    trial.oracle.close()
    return steady


def _effect_of_rounding(trial: Trial, outputs: list[Output]) -> str | None:
    """In words, if rounding alone moves each output about as far as it is off."""
    plain = _on_cpu(trial.subject.run(trial.feeds))
    noise = [0.0] * len(outputs)
    # A number next to a step crosses it in one of the two directions.
    for seed, sign in product(range(3), (1, -1)):
        try:
            jittered = trial.subject.run(trial.feeds, Jitter(seed, sign))
        except ModuleError:
            continue
        moved = trial.compare(jittered, plain)
        noise = [max(n, each.error) for n, each in zip(noise, moved, strict=True)]
        pairs = [(o.error, n) for o, n in zip(outputs, noise, strict=True) if not o.ok]
        # Where a size depends on data, any large effect shows that it can change.
        if all(min(error, 1) <= _NOISE_MARGIN * effect for error, effect in pairs):
            worst = max(effect for _, effect in pairs)
            if math.isinf(worst):
                return "changes an output's shape"
            return f"moves an output by {worst:.1e}"
    return None


def _on_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return None if value is None else value.cpu()
