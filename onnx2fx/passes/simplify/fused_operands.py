"""Steps that only suit an operand to one of onnxruntime's fused operators."""

from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Pattern

RULES = Rules()
_INTEGERS = (torch.int32, torch.int64)


@RULES.add(lambda x, dtype: (x - 1).to(dtype) + 1, anchor="to")
def lengths(x: Tensor, dtype: torch.dtype, root: Tensor) -> Tensor | None:
    """Attention takes each sequence's last position, and counts on by one."""
    whole = x.info.dtype in _INTEGERS and dtype in _INTEGERS and root.dtype == dtype
    return x.to(dtype) if whole else None


def _normed_heads(
    x: Pattern,
    rows: Pattern,
    size: Pattern,
    w: Pattern,
    eps: Pattern,
    back: Pattern,
    heads: Pattern,
) -> Any:
    return x.reshape(rows).rms_norm(size, w, eps).reshape(back).unflatten(-1, heads)


@RULES.add(_normed_heads, anchor="rms_norm")
def normed_heads(
    x: Tensor, size: Any, w: Tensor, eps: Any, heads: Any, root: Tensor
) -> Tensor | None:
    """The heads are listed one after another for their norm, and then split again."""
    count, width = root.dim_at(-2), root.dim_at(-1)
    if not (isinstance(count, int) and isinstance(width, int)) or w.shape != (width,):
        return None
    if x.rank != 3 or root.rank != 4 or x.dim_at(2) != count * width:
        return None
    if x.dim_at(0) is None or x.dim_at(0) != root.dim_at(0):
        return None
    split = x.unflatten(-1, heads).typed(x.dtype, [*(x.shape or ())[:2], count, width])
    return call(F.rms_norm, split, size, w, eps=eps)
