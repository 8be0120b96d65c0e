import math
from collections.abc import Sequence

import torch
from torch import Tensor


def gather_axes(
    x: Tensor, axes: Sequence[int], keepdim: bool, empty_is_all: bool = True
) -> Tensor:
    """Merge `axes` into a new last axis, so that reducing that one reduces them all."""
    chosen = [axis % x.ndim for axis in axes]
    if not chosen and empty_is_all:
        chosen = list(range(x.ndim))
    others = [axis for axis in range(x.ndim) if axis not in chosen]
    kept = range(x.ndim) if keepdim else others
    shape = [1 if axis in chosen else x.shape[axis] for axis in kept]
    count = math.prod([x.shape[axis] for axis in chosen])
    return x.permute(others + chosen).reshape([*shape, count])


def pad_if_empty(x: Tensor, value: float) -> Tensor:
    """Give an empty last axis one element, since torch has no maximum of nothing."""
    return x if x.shape[-1] else x.new_full((*x.shape[:-1], 1), value)


def integer_mean(x: Tensor) -> Tensor:
    """The mean along the last axis, rounded towards zero."""
    return x.sum(dim=-1).div(max(x.shape[-1], 1), rounding_mode="trunc")


def shift_in(x: Tensor, value: int, dim: int) -> Tensor:
    """Move the elements one place along `dim`, and put `value` first."""
    first = x.new_full((*x.shape[:dim], 1, *x.shape[dim:][1:]), value)
    return torch.cat([first, x], dim).narrow(dim, 0, x.shape[dim])
