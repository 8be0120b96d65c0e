"""Gathers and scatters by a tensor of indices. Plain Gather is in `slicing`."""

from typing import Any

import torch
from torch import fx

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.recurrence import are_whole
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.regular_indices import write_along, write_rows
from onnx2fx.runtime import indexing

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_REDUCTIONS["mean"] = "mean"


def _is_position(node: Any) -> bool:
    """Whether no element of `node` can be negative."""
    if not isinstance(node, fx.Node):
        return isinstance(node, int) and node >= 0
    while has(node, Trait.SELECTS):
        if op_name(node.args[0]) == "selection.top_k":
            return bool(node.args[1] == 1)
        node = node.args[0]
    if data := stored(node):
        return bool((data.read() >= 0).all())
    name = op_name(node)
    if name == "clamp" and len(node.args) == 3:
        return all(map(_is_position, node.args[1:]))
    if name in ("div", "mod"):
        return all(map(_is_position, node.args[name == "mod" :]))
    counts = name == "arange" and len(node.args) == 1
    return counts or name in ("zeros", "ones") or has(node, Trait.POSITIONS)


def _positions(indices: Tensor, x: Tensor, axis: int) -> Tensor:
    """`indices` as torch's `gather` and `scatter` take them."""
    wide = indices.to(torch.int64)
    if _is_position(indices.node):
        return wide
    return call(indexing.wrap_negative, wide, x.size(axis)).like(wide)


def _reduction(name: str) -> str | None:
    if name not in _REDUCTIONS:
        raise InvalidModelError(f"reduction can't be {name!r}")
    return _REDUCTIONS[name]


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    x.axis(axis)
    return x.gather(axis, _positions(indices, x, axis)).typed(x.dtype, indices.shape)


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    x.axis(axis)
    sliced = write_along(x, axis, indices, updates) if reduction == "none" else None
    if sliced is not None:
        return sliced
    arguments = axis, _positions(indices, x, axis), updates
    match _reduction(reduction):
        case None:
            return x.scatter(*arguments).like(x)
        case "sum":
            return x.scatter_add(*arguments).like(x)
        case "mean":
            return call(indexing.scatter_mean, x, *arguments).like(x)
        case reduce:
            return x.scatter_reduce(*arguments, reduce).like(x)


def _columns(indices: Tensor) -> Tensor | None:
    """`indices.unbind(-1)`, if it is known that there is at least one."""
    depth = indices.dim_at(-1)
    if not isinstance(depth, int) or not depth or indices.shape is None:
        return None
    columns = indices.unbind(-1)
    column = Info(indices.dtype, indices.shape[:-1])
    notes(columns.node).type = Info(parts=(column,) * depth)
    return columns


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth, shape = indices.dim_at(-1), None
    if isinstance(depth, int) and x.shape is not None and indices.shape is not None:
        if not 0 < depth <= len(x.shape) - batch_dims:
            raise InvalidModelError(f"{depth} indices don't fit rank {len(x.shape)}")
        shape = (*indices.shape[:-1], *x.shape[batch_dims + depth :])
    if batch_dims:
        result = call(indexing.gather_nd, x, indices, batch_dims=batch_dims)
    elif depth == 1:
        result = x[indices[..., 0]]
    else:
        result = call(indexing.gather_nd, x, indices)
    return result.typed(x.dtype, shape)


@op("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    reduce = _reduction(reduction)
    if reduce is None and (sliced := write_rows(x, indices, updates)) is not None:
        return sliced
    if reduce in (None, "sum") and (columns := _columns(indices)) is not None:
        options = {"accumulate": True} if reduce else {}
        return x.index_put(columns, updates, **options).like(x)
    how = {"reduce": reduce} if reduce else {}
    return call(indexing.scatter_nd, x, indices, updates, **how).like(x)


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise InvalidModelError(f"mode can't be {mode!r}")
    if cache.axis(axis) == 0:
        raise InvalidModelError("the sequence axis can't be the batch axis")
    options = {"circular": True} if mode == "circular" else {}
    result = call(indexing.write_to_cache, cache, update, starts, dim=axis, **options)
    return result.like(cache)


@op("ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidModelError("batch_axis and time_axis must be 0 and 1")
    if are_whole(lengths, x.dim_at(time_axis)):
        return x.flip(time_axis)
    return call(indexing.reverse_prefixes, x, lengths, batch_first=not batch_axis).like(
        x
    )
