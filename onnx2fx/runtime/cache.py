"""Between a model's numbered inputs and outputs, and a list with each layer's cache."""

import math
from collections.abc import Iterable, Sequence

from torch import Tensor

Cache = tuple[Tensor, ...]


def bind(names: list[str], given: Cache, named: dict[str, Tensor]) -> dict[str, Tensor]:
    """Match the cache's tensors, given by position and then by name, to `names`."""
    if unknown := [name for name in named if name not in names[len(given) :]]:
        raise TypeError(f"unknown or repeated inputs: {', '.join(unknown)}")
    if missing := [name for name in names[len(given) :] if name not in named]:
        raise TypeError(f"give all the cache or none; missing: {', '.join(missing)}")
    return dict(zip(names, given, strict=False)) | named


def by_layer(
    given: Cache, named: dict[str, Tensor], parts: list[str], count: int
) -> list[Cache]:
    """Each of `count` layers' cache, which is empty if none is given."""
    if not (given or named):
        return [()] * count
    layers = range(max(count, math.ceil((len(given) + len(named)) / len(parts))))
    tensors = bind([part.format(i) for i in layers for part in parts], given, named)
    return [tuple(tensors[part.format(i)] for part in parts) for i in range(count)]


def parts_by_layer(
    given: Cache, named: dict[str, Tensor], parts: list[str], count: int
) -> list[Cache]:
    """Each of `count` layers' cache, or an empty one. One part comes after another."""
    if not (given or named):
        return [()] * count
    layers = range(max(count, math.ceil((len(given) + len(named)) / len(parts))))
    tensors = bind([part.format(i) for part in parts for i in layers], given, named)
    return [tuple(tensors[part.format(i)] for part in parts) for i in range(count)]


def mixed_by_layer(
    given: Cache,
    named: dict[str, Tensor],
    parts: dict[str, Sequence[int]],
    count: int,
    by_part: bool = False,
) -> list[Cache]:
    """Each of `count` layers' cache, or an empty one. Layers differ in their parts."""
    if not (given or named):
        return [()] * count
    slots = [(i, part.format(i)) for part, layers in parts.items() for i in layers]
    slots = slots if by_part else sorted(slots, key=lambda slot: slot[0])
    if count > max(slots)[0] + 1:
        raise TypeError("CACHE_NAMES lacks the layers that were added")
    if len(given) > len(slots):
        raise TypeError(f"the cache has {len(slots)} tensors, but got {len(given)}")
    needed = [name for i, name in slots if i < count]
    whole = len(given) + len(named) > len(needed)  # also for layers that were deleted
    tensors = bind([name for _, name in slots] if whole else needed, given, named)
    return [tuple(tensors[name] for i, name in slots if i == j) for j in range(count)]


def part_by_part(caches: list[Cache], parts: Iterable[Sequence[int]]) -> list[Tensor]:
    """The tensors of all caches. For each part, `parts` has the layers that have it."""
    left = [list(cache) for cache in caches]
    return [left[i].pop(0) for layers in parts for i in layers if i < len(left)]


def take_last(given: Cache, **inputs: Tensor | None) -> tuple[Cache, list[Tensor]]:
    """Split off the `inputs` that follow the cache, unless they were given by name."""
    missing = [name for name, value in inputs.items() if value is None]
    if (end := len(given) - len(missing)) < 0:
        raise TypeError(f"missing inputs: {', '.join(missing[len(given) :])}")
    last = dict(zip(missing, given[end:], strict=True))
    return given[:end], [last[name] if x is None else x for name, x in inputs.items()]
