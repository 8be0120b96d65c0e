"""Elementwise calls that change nothing, or that have a plainer form."""

from typing import Any

import torch

from onnx2fx.graph.values import Tensor
from onnx2fx.rules.engine import Rules
from onnx2fx.rules.pattern import either

RULES = Rules()


@RULES.add(lambda x: either(x * 1, x / 1, x + 0, x - 0, x**1))
@RULES.add(lambda x, dtype: x.to(dtype))
def unchanged(x: Tensor, root: Tensor) -> Tensor | None:
    same = (x.info.dtype, x.info.narrow) == (root.info.dtype, root.info.narrow)
    return x if same and x.info.dtype is not None else None


@RULES.add(lambda x, wide, dtype: x.to(wide).to(dtype))
def merge_casts(x: Tensor, wide: torch.dtype, dtype: torch.dtype) -> Any:
    """A cast that loses nothing needn't come before another."""
    start = x.info.dtype
    if start is None or not _is_plain(wide) or not _is_plain(dtype):
        return None
    return x.to(dtype) if start == torch.bool or _holds(wide, start) else None


def _is_plain(dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return dtype.itemsize > 1
    return dtype in (torch.bool, torch.uint8) or (
        dtype.is_signed and not dtype.is_complex
    )


def _holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    if not _is_plain(dtype) or wide.is_floating_point != dtype.is_floating_point:
        return False
    return torch.promote_types(wide, dtype) == wide
