"""Decides what a mismatch means: a fault, random numbers or amplified rounding."""

from collections.abc import Callable
from dataclasses import dataclass

from onnx2fx.compare import NOT_FINITE, Difference, Tolerance, scale_of
from onnx2fx.verification.divergence import downstream, first_missed
from onnx2fx.verification.long_sums import own_errors
from onnx2fx.verification.noise import draws_numbers
from onnx2fx.verification.precision import RTOL, quantisation_step
from onnx2fx.verification.reference import Reference
from onnx2fx.verification.report import Status
from onnx2fx.verification.runner import ModuleError
from onnx2fx.verification.steering import Matcher
from onnx2fx.verification.trace import random_values
from onnx2fx.verification.trial import Trial


@dataclass(frozen=True)
class Finding:
    status: Status
    note: str | None = None
    # The ONNX value that is to blame. Finding it takes further runs.
    culprit: Callable[[], str | None] = lambda: None


def explain_crash(reference: Reference, trial: Trial) -> str | None:
    """What the module never reached is not to blame, so only a lowering can be."""
    return next(iter(_Inquiry(reference, trial).wrongly_lowered()), None)


def explain(
    reference: Reference, trial: Trial, got: list[object], found: list[Difference]
) -> Finding:
    inquiry = _Inquiry(reference, trial)
    wrong, seen = inquiry.follow(steer=True)
    if inquiry.blame(wrong, seen) or not inquiry.random.issuperset(wrong):
        return Finding(
            "failed",
            culprit=lambda: inquiry.blame(wrong, seen - {*inquiry.wrongly_lowered()}),
        )
    if wrong:
        return inquiry.after_random()
    if any(each.problem == NOT_FINITE for each in found):
        # However it arises, such a module is of no use.
        note = "each step is within the tolerance, but they lead to NaN or infinity"
    elif _is_one_step_off(reference, trial, found):
        note = (
            "the outputs are quantised, and one step off at most\n"
            "each step was run on onnxruntime's own values, and agrees"
        )
        return Finding("passed", note)
    elif error := inquiry.largest_own_error():
        note = (
            f"onnxruntime's InstanceNormalization is itself {error:.1e} from float64\n"
            "so each step was run on onnxruntime's own values, and agrees"
        )
        return Finding("passed", note)
    elif effect := trial.effect_of_rounding(got, found):
        note = (
            f"the model amplifies rounding: changing the last bits of its values "
            f"{effect}\nso each step was run on onnxruntime's own values, and agrees"
        )
        return Finding("passed", note)
    else:
        note = "each step is within the tolerance, but their errors add up to more"
    return Finding("failed", note, lambda: inquiry.blame(*inquiry.follow(steer=False)))


def _is_one_step_off(
    reference: Reference, trial: Trial, found: list[Difference]
) -> bool:
    """onnxruntime's integer kernels use tables and fixed-point sums of their own."""
    graph, expected = reference.graph, trial.sample.expected
    for port, wanted, each in zip(graph.outputs, expected, found, strict=True):
        step = Tolerance(RTOL, quantisation_step(graph, port.name))
        if not each.ok and not (
            step.atol and each.error <= step.limit(scale_of(wanted))
        ):
            return False
    return True


class _Inquiry:
    """Holds a module's steps against onnxruntime's intermediate values."""

    def __init__(self, reference: Reference, trial: Trial) -> None:
        self.reference, self.trial, self.graph = reference, trial, reference.graph
        self.traced = reference.values(trial)
        self.sources = random_values(reference.program)
        if self.sources:
            # These inputs may switch the noise off.
            sample = trial.sample
            if not draws_numbers(trial.oracle, sample.feeds, sample.expected):
                self.sources = []
            trial.oracle.close()
        self.random = downstream(self.graph, self.sources)
        self.values = {k: v for k, v in self.traced.items() if k not in self.random}
        self.own_errors = own_errors(self.graph, trial.sample.feeds | self.values)

    def largest_own_error(self) -> float:
        """As a share of the value's scale, if that alone is over the tolerance."""
        shares = (
            e / scale_of(self.values[name]) for name, e in self.own_errors.items()
        )
        return max((share for share in shares if share > RTOL), default=0.0)

    def follow(self, steer: bool) -> tuple[list[str], set[str]]:
        """The outputs that come out wrong, and the values that were computed."""
        matcher, names = self._matcher(steer), [p.name for p in self.graph.outputs]
        try:
            got = self.trial.run(matcher)
        except ModuleError:
            return names, matcher.seen
        # Handing a float16 value over makes onnxruntime round it, which moves the rest.
        wanted = map(self.values.get, names, self.trial.sample.expected)
        wrong = [
            name
            for name, value, right in zip(names, got, wanted, strict=True)
            if not matcher.tolerances[name].compare(value, right).ok
        ]
        return wrong, matcher.seen

    def blame(self, wrong: list[str], seen: set[str]) -> str | None:
        blamed = first_missed(self.graph, wrong, seen, self.values.keys() - seen)
        return None if blamed in self.random else blamed

    def wrongly_lowered(self, with_draws: bool = False) -> list[str]:
        matcher = self._matcher(steer=True, with_draws=with_draws)
        return self.reference.lowerings.wrong_values(self.trial.sample.feeds, matcher)

    def after_random(self) -> Finding:
        if self.traced.keys() >= set(self.sources):
            # Given onnxruntime's draws, the lowerings after them can be checked too.
            faults = self.wrongly_lowered(with_draws=True)
            if blamed := next((n for n in faults if n not in self.sources), None):
                return Finding("failed", culprit=lambda: blamed)
        node = next(n for n in self.graph.nodes if self.sources[0] in n.outputs)
        note = f"{node} draws random numbers, so the outputs can't be compared"
        if self.values:
            note += "; the values that don't depend on them agree"
        return Finding("random", note)

    def _matcher(self, steer: bool, with_draws: bool = False) -> Matcher:
        values, limits = self.traced if with_draws else self.values, self.reference
        return Matcher(
            values, self.graph, limits.rtol, limits.atol, steer, self.own_errors
        )
