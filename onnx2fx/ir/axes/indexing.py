"""Axis rules for ops that read or write by index."""

from typing import Any

import torch

from onnx2fx.ir.axes.general import reordered
from onnx2fx.ir.axes.routes import (
    Axes,
    Operand,
    Route,
    aligned,
    operands_in,
    position,
)
from onnx2fx.ir.nodes import info

_ALL = slice(None)


def key_by_axis(x: Operand, key: Any) -> list[tuple[int | None, Any]]:
    """The first axis that each item of `x[key]` takes, with `...` spelled out."""
    items = list(key) if isinstance(key, tuple) else [key]
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [_ALL] * (x.rank - sum(map(_width, items)))
    placed: list[tuple[int | None, Any]] = []
    axis = 0
    for item in items:
        placed.append((None if item is None else axis, item))
        axis += _width(item)
    return placed


def _is_mask(item: Any) -> bool:
    return isinstance(item, Operand) and info(item.node).dtype == torch.bool


def _width(item: Any) -> int:
    return 0 if item is None or item is ... else item.rank if _is_mask(item) else 1


def getitem(x: Operand, key: Any) -> Axes:
    # A number only removes its axis; torch doesn't count it among the arrays.
    placed = [
        (axis, item)
        for axis, item in key_by_axis(x, key)
        if item is None or isinstance(item, slice | list | Operand)
    ]
    at = [i for i, (_, item) in enumerate(placed) if isinstance(item, list | Operand)]
    arrays = [placed[i][1] for i in at]
    indices = [a for a in arrays if isinstance(a, Operand) and not _is_mask(a)]
    count = max([int(len(indices) < len(arrays)), *(each.rank for each in indices)])
    first = at[0] if at and at[-1] - at[0] < len(at) else 0
    order = [axis for i, (axis, _) in enumerate(placed) if i not in at]
    order[first:first] = [None] * count
    cut = frozenset(a for a, item in placed if a is not None and item != _ALL)
    routes = [Route(x, reordered(x, order).routes[0].to, cut)]
    routes += [aligned(each, first + count - each.rank) for each in indices]
    return Axes(len(order), tuple(routes))


def embedding(indices: Operand, table: Operand) -> Axes:
    return Axes(
        indices.rank + 1, (aligned(indices), Route(table, (None, indices.rank)))
    )


def gather(x: Operand, dim: Any, indices: Operand) -> Axes:
    routes = aligned(x, 0, x.axes(dim)), aligned(indices)
    return Axes(x.rank, routes, broadcasts=False)


def scatter(x: Operand, dim: Any, *others: Any, **_: Any) -> Axes:
    routes = (aligned(each, 0, x.axes(dim)) for each in operands_in(x, others))
    return Axes(x.rank, tuple(routes), broadcasts=False)


def gather_nd(x: Operand, indices: Operand, batch_dims: int = 0) -> Axes:
    depth, lead = position(indices.shape[-1], x.rank + 1), indices.rank - 1
    rest = range(lead, lead + x.rank - batch_dims - depth)
    routes = (
        Route(x, (*range(batch_dims), *[None] * depth, *rest)),
        Route(indices, (*range(lead), None)),
    )
    return Axes(lead + len(rest), routes)


def put(x: Operand, indices: Any, updates: Operand, *_: Any, **__: Any) -> Axes:
    """`indices` has a last axis of coordinates, or is the tuple of its columns."""
    parts = info(indices.node).parts if isinstance(indices, Operand) else indices
    depth = len(parts) if parts else position(indices.shape[-1], x.rank + 1)
    lead = updates.rank - (x.rank - depth)
    written = Route(updates, (*[None] * lead, *range(depth, x.rank)))
    return Axes(x.rank, (aligned(x, 0, range(depth)), written))


def assigned(x: Operand, key: Any, value: Any) -> Axes:
    placed = key_by_axis(x, key)
    cut = frozenset(axis for axis, item in placed if axis is not None and item != _ALL)
    routes = [aligned(x, 0, cut)]
    if isinstance(value, Operand):
        kept = [axis for axis, item in placed if isinstance(item, slice)]
        to = [*[None] * value.rank, *kept][len(kept) :]
        mixed = frozenset(a for a, axis in enumerate(to) if axis in cut)
        routes.append(Route(value, tuple(to), mixed))
    return Axes(x.rank, tuple(routes))


def one_hot(indices: Operand, depth: Any, dim: Any) -> Axes:
    at = position(dim, indices.rank + 1)
    return reordered(indices, [*range(at), None, *range(at, indices.rank)])
