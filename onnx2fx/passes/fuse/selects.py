"""Choices between two tensors, which tf2onnx writes as sums of products."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, Pattern, Variable, either, matches

RULES = Rules()


def any_select(flags: Pattern, a: Pattern, b: Pattern, dtype: Pattern) -> Pattern:
    """`a` where `flags` is true, and elsewhere `b`."""
    return either(flags.where(a, b), flags.to(dtype) * a + (~flags).to(dtype) * b)


_FLAGS, _NEW, _OLD, _DTYPE = map(Variable, ("flags", "new", "old", "dtype"))
_CHOICE = either(
    any_select(_FLAGS, _NEW, _OLD, _DTYPE),
    _NEW.masked_fill(~_FLAGS, _OLD),
    _NEW * _FLAGS.to(_DTYPE),
)


def choices(value: Any) -> Iterator[tuple[fx.Node, Any, Any]]:
    """Each way to read `value` as flags, what it is where they are true, and else."""
    for bound in matches(_CHOICE, value, {}):
        if (
            isinstance(flags := bound[_FLAGS], fx.Node)
            and info(flags).dtype == torch.bool
        ):
            yield flags, bound[_NEW], bound.get(_OLD, 0)


def _guarded(
    ids: Pattern, size: Pattern, table: Pattern, wide: Pattern, dtype: Pattern
) -> Pattern:
    negative = Call("lt", (either(ids.to(wide), ids), 0))
    wrapped = any_select(negative, ids + size, ids, dtype)
    return either(Call("slicing.from_start", (wrapped, size)), wrapped).embedding(table)


@RULES.add(_guarded, shared=True)
def guarded_embedding(ids: Tensor, size: int, table: Tensor) -> Any:
    """Keras counts a negative index from the end, where an embedding refuses it."""
    if ids.info.dtype not in (torch.int32, torch.int64) or table.dim_at(0) != size:
        return None
    return call(F.embedding, ids, table)
