from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def without_item(items: list[Tensor], position: int) -> list[Tensor]:
    """A copy of the list that lacks one item."""
    items = list(items)
    del items[position]
    return items


def split_by(x: Tensor, sizes: Tensor, dim: int) -> list[Tensor]:
    """Split into parts of these sizes or, given one number, of that size."""
    return split_evenly(x, sizes.tolist(), dim)  # type: ignore[arg-type]


def split_evenly(x: Tensor, size: int, dim: int) -> list[Tensor]:
    """Like `split`, but an empty axis has no parts."""
    empty = x.shape[dim] == 0 and isinstance(size, int)
    return [] if empty else list(x.split(size, dim))


def stack_trips(
    items: list[Tensor], shape: Sequence[int], dim: int = 0, **options: Any
) -> Tensor:
    """Stack what a loop gathered. If it never ran, `shape` stands in for an item's."""
    if items:
        return torch.stack(items, dim)
    return torch.zeros(0, *shape, **options).movedim(0, dim if shape else 0)


def pad_rows(x: Tensor, length: int) -> Tensor:
    """Append rows of zeros, up to `length`."""
    return torch.cat([x, x.new_zeros(length - len(x), *x.shape[1:])])
