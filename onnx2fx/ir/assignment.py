"""Slice assignment, as a call without a side effect."""

from typing import Any

import torch


def assigned(x: torch.Tensor, key: Any, value: torch.Tensor | float) -> torch.Tensor:
    """Prints as these statements, less the copy where nothing else can see `x`.

    `key` has only slices and integers.
    """
    x = x.clone()
    x[key] = value
    return x
