"""One module, on one set of inputs."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx2fx.compare import ABSOLUTE_ROUNDING, Difference, Tolerance, scale_of
from onnx2fx.verification.noise import Noise
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.runner import ModuleError, Runner
from onnx2fx.verification.search import Sample

_CHAOS_MARGIN = 10  # rounding explains an error up to this many times its own effect


@dataclass(frozen=True)
class Trial:
    runner: Runner
    oracle: Oracle
    sample: Sample
    tolerances: Sequence[Tolerance]  # one for each output

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.runner, self.oracle, self.sample.feeds, self.sample.expected)

    def run(self, hook: AbstractContextManager[Any] | None = None) -> list[Any]:
        got, count = self.runner.run(self.sample.feeds, hook), len(self.tolerances)
        if len(got) != count:
            raise ModuleError(f"the module gave {len(got)} outputs, not {count}")
        return got

    def differences(self, got: list[Any]) -> list[Difference]:
        """Noise is measured only while it could still let every output pass."""
        expected = self.sample.expected
        for _ in self.noise.stages():
            found = list(
                map(Tolerance.compare, self.tolerances, got, expected, self.noise.items)
            )
            waiting = list(map(_is_within_reach, found, self.tolerances, expected))
            if not any(waiting):
                break
        return found

    def effect_of_rounding(self, got: list[Any], found: list[Difference]) -> str | None:
        """In words, if rounding alone moves each failed output about as far."""
        failed = [index for index, each in enumerate(found) if not each.ok]

        def is_explained(index: int) -> bool:
            if found[index].part:
                noise = [_CHAOS_MARGIN * each for each in self.noise.items[index]]
                wanted = self.sample.expected[index]
                return self.tolerances[index].compare(got[index], wanted, noise).ok
            # Where a size depends on data, any large effect shows that it can change.
            return (
                min(found[index].error, 1) <= _CHAOS_MARGIN * self.noise.shares[index]
            )

        for _ in self.noise.stages():
            if all(map(is_explained, failed)):
                worst = max(self.noise.shares[index] for index in failed)
                if math.isinf(worst):
                    return "changes an output's shape"
                return f"moves an output by {worst:.1e}"
        return None


def _is_within_reach(found: Difference, tolerance: Tolerance, wanted: Any) -> bool:
    """Whether it fails, but by no more than noise may add."""
    if found.ok or found.problem or not tolerance.noise_limit:
        return False
    tensors = wanted if isinstance(wanted, list) else [wanted]
    scale = min(scale_of(each) for each in tensors if each.numel())
    most = max(tolerance.noise_limit, ABSOLUTE_ROUNDING / scale)
    return bool(found.error <= tolerance.limit(scale) + most)
