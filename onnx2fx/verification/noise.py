"""Measures how far rounding alone moves each output."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
import torch

from onnx2fx.compare import Tolerance, gaps
from onnx2fx.errors import Error
from onnx2fx.verification.hooks import Jitter
from onnx2fx.verification.oracle import Feeds, Oracle
from onnx2fx.verification.runner import ModuleError, Runner

_LAST_BITS = 2 * float(np.finfo(np.float32).eps)


class Noise:
    """The most that each output has moved, in the runs that were made so far."""

    def __init__(
        self, runner: Runner, oracle: Oracle, feeds: Feeds, expected: list[Any]
    ) -> None:
        self.items: list[list[torch.Tensor]] = [[] for _ in expected]
        self.shares = [0.0] * len(expected)  # of the scale; infinite for a new shape
        self._runs = _runs(runner, oracle, feeds, expected)

    def stages(self) -> Iterator[None]:
        """Yields at once, and then after each further run, as those are costly."""
        yield
        for moved, plain in self._runs:
            for index, pair in enumerate(zip(moved, plain, strict=True)):
                share = Tolerance(0).compare(*pair).error
                self.shares[index] = max(self.shares[index], share)
                self.items[index] = _larger(self.items[index], gaps(*pair))
            yield


def _runs(
    runner: Runner, oracle: Oracle, feeds: Feeds, expected: list[Any]
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Pairs of results that differ by rounding only. Neither side judges the other."""
    plain = runner.run(feeds)
    # A number next to a step crosses it in one of the two directions.
    for seed, sign in product(range(3), (1, -1)):
        with suppress(ModuleError):
            moved = nudged(feeds, _LAST_BITS * sign, seed)
            yield runner.run(moved, Jitter(seed, sign)), plain
    if not draws_numbers(oracle, feeds, expected):
        for outputs in nudged_outputs(oracle, feeds, _LAST_BITS):
            yield outputs, expected


def nudged_outputs(oracle: Oracle, feeds: Feeds, share: float) -> list[list[Any]]:
    """onnxruntime's own noise: its outputs for inputs that are moved by `share`."""
    runs = []
    for sign in (1, -1):
        with suppress(Error):
            runs.append(oracle.outputs(nudged(feeds, share * sign)))
    oracle.close()
    return runs


def draws_numbers(oracle: Oracle, feeds: Feeds, expected: list[Any]) -> bool:
    """Whether onnxruntime gives other outputs for the same inputs."""
    runs = (oracle.outputs(feeds) for _ in range(3))
    return not all(Tolerance(0).compare(run, expected).ok for run in runs)


def nudged(feeds: Feeds, share: float, seed: int = 0) -> Feeds:
    random = np.random.default_rng(seed)

    def nudge(value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            return value
        with np.errstate(all="ignore"):
            moved = value * (1 + share * random.uniform(-1, 1, value.shape))
            # Whole numbers may be masks or indices.
            return np.where(value == value.round(), value, moved).astype(value.dtype)

    return {name: nudge(value) for name, value in feeds.items()}


def _larger(
    old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    if [each.shape for each in old] != [each.shape for each in new]:
        return list(old or new)
    return list(map(torch.maximum, old, new))
