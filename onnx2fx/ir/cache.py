"""State that a model takes and gives for each layer, and the nodes that carry it.

One layer's is a tuple of tensors, its parts. That is empty if the caller gave none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx2fx.ir.info import Info

CACHE = Info(containers=("cache",))
CACHES = Info(containers=("sequence", "cache"))

Slot = tuple[int, int]  # a layer's number, and a place in its tuple


@dataclass(frozen=True)
class Layout:
    """Adjacent inputs or outputs, with a layer's number in each name."""

    start: int  # the position of the first
    parts: dict[str, tuple[int, ...]]  # such as `past_{}_key`, and the layers with one
    by_part: bool  # all keys come before all values, instead of layer after layer

    @cached_property
    def slots(self) -> dict[Slot, str]:
        """In the model's order, each with its part."""
        found: dict[int, list[str]] = {}
        slots = []
        for part, layers in self.parts.items():
            for layer in layers:
                slots.append(((layer, len(found.setdefault(layer, []))), part))
                found[layer].append(part)
        return dict(slots if self.by_part else sorted(slots))

    @property
    def stop(self) -> int:
        return self.start + len(self.slots)

    @cached_property
    def widths(self) -> list[int]:
        """How many parts each layer has."""
        widths = [0] * (max(self.slots)[0] + 1)
        for layer, _ in self.slots:
            widths[layer] += 1
        return widths

    @property
    def is_uniform(self) -> bool:
        return set(self.widths) == {len(self.parts)}


@dataclass
class CachePorts:
    inputs: Layout | None
    outputs: Layout
    optional: bool = False  # the inputs may be left out


def grouped(layers: Sequence[Sequence[Any]], count: int) -> list[tuple[Any, ...]]:
    """The model's inputs as a list. Prints as a call of a helper."""
    return [tuple(layer) for layer in layers][:count]


def ungrouped(caches: Sequence[Sequence[Any]], slots: Sequence[Slot]) -> Any:
    """The model's outputs from a list. Prints as a starred item of its `return`."""
    return tuple(caches[layer][place] for layer, place in slots)


def packed(*parts: Any) -> tuple[Any, ...]:
    """Prints as a tuple."""
    return parts


def part_or(cache: Sequence[Any], place: int, default: Any) -> Any:
    """Prints as a conditional expression."""
    return cache[place] if cache else default


def size_or(cache: Sequence[Any], place: int, axis: int, default: int) -> Any:
    """Prints as a conditional expression."""
    return cache[place].shape[axis] if cache else default
