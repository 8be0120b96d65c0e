"""What was found about the declared sizes, and which of them need a check."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

Axis = tuple[int, int]  # an input's position, and one of its axes


@dataclass(frozen=True)
class Trace:
    """A size that depends on `(n + offset) // stride`, where n is an input's size."""

    axis: Axis
    stride: int = 1
    offset: int = 0
    exact: bool = True  # the size is that number itself

    def through_window(self, slack: int, stride: int) -> Trace:
        """The trace of `(size + slack) // stride`."""
        if not self.exact:
            return self
        offset = self.offset + slack * self.stride
        return Trace(self.axis, self.stride * stride, offset)

    def alike(self, declared: int) -> tuple[int, int]:
        """The least and the greatest n that give the size which `declared` gives."""
        low = declared - (declared + self.offset) % self.stride
        return low, low + self.stride - 1


Label = frozenset[Trace]  # all that the size of one axis of one tensor follows
NOTHING: Label = frozenset()


def blurred(labels: Iterable[Label]) -> Label:
    """The label of a size that is computed from these, in whatever way."""
    return frozenset(replace(t, exact=False) for label in labels for t in label)


def merged(labels: Iterable[Label]) -> Label:
    """The label of the product of these sizes."""
    found = list(filter(None, labels))
    return found[0] if len(found) == 1 else blurred(found)


@dataclass
class Ledger:
    declared: Mapping[Axis, int]
    # The finest stride at which torch raises if the size differs.
    _enforced: dict[Axis, int] = field(default_factory=dict)
    _alone: set[Axis] = field(default_factory=set)  # enforced whatever others are
    _layouts: set[Label] = field(default_factory=set)
    _relied: dict[tuple[Trace, bool], None] = field(default_factory=dict)
    _periods: dict[tuple[Trace, int], None] = field(default_factory=dict)
    _products: dict[tuple[Trace, ...], None] = field(default_factory=dict)

    def enforce(self, label: Label, layout: bool = False) -> None:
        """Torch raises if this size differs.

        With `layout`, its factors matter too: 480 by 640 won't do for 640 by 480.
        """
        axes = {trace.axis for trace in label}
        for trace in label:
            finest = self._enforced.get(trace.axis, trace.stride)
            self._enforced[trace.axis] = min(finest, trace.stride)
        if len(axes) == len({input for input, _ in axes}):
            self._alone |= axes
        elif layout:
            self.note_layout(label)

    def note_layout(self, label: Label) -> None:
        """The product is enforced elsewhere, but its factors matter too."""
        self._layouts.add(label)

    def rely(self, label: Label, or_less: bool = False) -> None:
        """The answer is wrong if this size differs."""
        self._relied.update(((trace, or_less), None) for trace in label)

    def rely_on_product(self, traces: Iterable[Trace]) -> None:
        """Of neighbouring axes of one input, as they were given."""
        self._products[tuple(traces)] = None

    def products(self) -> Iterator[list[Axis]]:
        for traces in self._products:
            if any(map(self._is_silent, traces)):
                yield [trace.axis for trace in traces]

    def rely_on_remainder(self, label: Label, divisor: int) -> None:
        self._periods.update(((trace, divisor), None) for trace in label)

    def bounds(self) -> dict[Axis, tuple[int, int]]:
        """The least and greatest size of each axis that needs a check."""
        relied = [entry for entry in self._relied if self._is_silent(entry[0])]
        relied += [(trace, False) for trace in self._factors()]
        found: dict[Axis, tuple[int, int]] = {}
        for trace, or_less in relied:
            low, high = trace.alike(self.declared[trace.axis])
            least, most = found.get(trace.axis, (0, high))
            found[trace.axis] = max(least, 0 if or_less else low), min(most, high)
        return dict(sorted(found.items()))

    def divisors(self) -> dict[Axis, int]:
        """For each axis, a number that must leave the remainder that it does now."""
        found: dict[Axis, int] = {}
        for trace, divisor in self._periods:
            if self._is_silent(trace):
                period = trace.stride * divisor
                found[trace.axis] = math.lcm(found.get(trace.axis, 1), period)
        return dict(sorted(found.items()))

    def _is_silent(self, trace: Trace) -> bool:
        return self._enforced.get(trace.axis, math.inf) > trace.stride

    def _factors(self) -> Iterator[Trace]:
        """All but the last factor of each layout: torch then enforces that one."""
        for label in self._layouts:
            axes = {t.axis for t in label if self.declared[t.axis] > 1} - self._alone
            for trace in label:
                input, axis = trace.axis
                if trace.axis in axes and any(i == input and a > axis for i, a in axes):
                    yield trace
