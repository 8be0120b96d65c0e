"""Operators that pick elements by their values."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Int
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.slicing import index
from onnx2fx.runtime import selection


def resized(x: Tensor, axis: int, size: Any) -> list[Any] | None:
    """The shape of `x` with another size along `axis`."""
    if x.shape is None:
        return None
    return [size if a == x.axis(axis) else dim for a, dim in enumerate(x.shape)]


@op("TopK")
def top_k(
    x: Tensor, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    size = x.dim_at(axis)
    if isinstance(k, int) and (k < 0 or (isinstance(size, int) and k > size)):
        raise InvalidModelError(f"can't take {k} elements along axis {axis}")
    options: dict[str, Any] = {} if axis in (-1, (x.rank or 0) - 1) else {"dim": axis}
    if not largest:
        options["largest"] = False
    values, indices = call(selection.top_k, x, k, **options).unpack(2)
    shape = resized(x, axis, k)
    return [values.typed(x.dtype, shape), indices.typed(torch.int64, shape)]


@op("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    parts = call(selection.unique_slices, x, dim=axis, sort=bool(sorted))
    values, first, inverse, counts = parts.unpack(4)
    count = dims.fresh()
    return [
        values.typed(x.dtype, [count] if axis is None else resized(x, axis, count)),
        first.typed(torch.int64, [count]),
        inverse.typed(torch.int64, [None if axis is None else x.dim_at(axis)]),
        counts.typed(torch.int64, [count]),
    ]


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().typed(torch.int64, [None, x.rank]).permute(1, 0)


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = x if x.rank == 1 else x.flatten().typed(shape=[_count(x)]), 0
    picks = condition
    # A mask must fit its axis; a condition may be shorter.
    if x.dim_at(axis) is None or condition.dim_at(0) != x.dim_at(axis):
        picks = condition.nonzero().typed(torch.int64, [None, 1])[:, 0]
    return index(x, {axis: picks}).typed(x.dtype, resized(x, axis, None))


def _count(x: Tensor) -> dims.Dim | None:
    return None if x.shape is None else dims.product(x.shape)
