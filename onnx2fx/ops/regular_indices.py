"""Finds the slices that a scatter's indices spell out, stored or made from ranges."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.keys import ALL, shortest_key
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar, lowest, value_of
from onnx2fx.ir.values import Tensor, call

_MAX_VIEWS = 8


@dataclass(frozen=True)
class Run:
    """Indices that count along one `axis` (from the end), or are all one number."""

    item: slice | int | Scalar
    axis: int | None = None


def write_rows(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor | None:
    """ScatterND as `x[key] = updates`, if `indices` is a grid."""
    runs = columns_of(indices, x)
    if not runs or not indices.shape or x.rank is None:
        return None
    grid, counted = indices.shape[:-1], [r.axis for r in runs if r.axis is not None]
    long = [axis for axis, dim in enumerate(grid, -len(grid) - 1) if dim != 1]
    if counted != long or updates.rank != len(grid) + x.rank - len(runs):
        return None
    key, sizes = [], []
    for axis, run in enumerate(runs):
        if run.axis is not None:
            sizes.append(updates.size(len(indices.shape) + run.axis))
        elif x.dim_at(axis) == 1 and run.item in (0, -1):
            run = Run(ALL)
            sizes.append(1)
        key.append(run.item)
    if len(sizes) != len(grid) or any(
        (value_of(size) == 1) != (dim == 1)
        for size, dim in zip(sizes, grid, strict=True)
    ):
        rest = map(updates.size, range(len(grid), updates.rank))
        updates = updates.reshape((*sizes, *rest))
    return _written(x, key + [ALL] * (x.rank - len(key)), updates)


def write_along(
    x: Tensor, axis: int, indices: Tensor, updates: Tensor
) -> Tensor | None:
    """ScatterElements as `x[key] = updates`, if all indices of a slice are equal."""
    if not x.shape or not indices.shape or not x.rank == indices.rank == updates.rank:
        return None
    axis = x.axis(axis)
    run = _run(indices, x.shape[axis])
    sizes = enumerate(zip(x.shape, indices.shape, strict=True))
    if run is None or any(a != b for at, (a, b) in sizes if at != axis):
        return None
    if run.axis is None and indices.shape[axis] == 1:
        updates = updates.squeeze(axis)
    elif run.axis != axis - len(x.shape):
        return None
    key = [run.item if at == axis else ALL for at in range(len(x.shape))]
    return _written(x, key, updates)


def _written(x: Tensor, key: list[Any], value: Tensor) -> Tensor:
    if all(item == ALL for item in key):
        return value
    return call(assigned, x, shortest_key(key), value).like(x)


def columns_of(indices: Tensor, x: Tensor) -> list[Run] | None:
    """What the rows of `indices` hold for each of the first axes of `x`."""
    if not indices.shape or x.shape is None:
        return None
    depth, parts = indices.shape[-1], _operands(indices)
    if not isinstance(depth, int) or depth > len(x.shape):
        return None
    pairs = enumerate(x.shape[:depth])
    if (data := indices.stored) and data.foldable:
        values = data.read()
        runs = [_stored_run(values[..., at : at + 1], size) for at, size in pairs]
    elif indices.host and indices.host.items.size == depth:
        runs = [Run(item) for item in indices.host.items.flat]
    elif depth == 1:
        runs = [_run(indices, x.shape[0])]
    elif op_name(indices.node) == "cat" and _are_columns(parts[0], depth):
        runs = [_run(parts[0][at], size) for at, size in pairs]
    else:
        return None
    return None if None in runs else list(filter(None, runs))


def _are_columns(parts: Any, count: int) -> bool:
    listed = isinstance(parts, list | tuple) and len(parts) == count
    return listed and all(part.shape and part.shape[-1] == 1 for part in parts)


def _operands(x: Tensor) -> Any:
    def proxy(node: fx.Node) -> Any:
        return Scalar(node) if info(node).host else Tensor(node)

    return fx.map_arg(x.node.args, proxy)


def _run(x: Tensor, size: Dim, views: int = _MAX_VIEWS) -> Run | None:
    """`x` as indices into an axis of this `size`."""
    name, args = op_name(x.node), _operands(x)
    if x.shape is None or not views or not x.info.is_tensor:
        return None
    if data := x.stored:
        return _stored_run(data.read(), size) if data.foldable else None
    if x.host and x.host.items.size == 1:
        return Run(x.host.items.flat[0])
    if has(x.node, Trait.FILL):
        number = args[1] if name == "full" else int(name == "ones")
        return Run(number) if isinstance(number, int | Scalar) else None
    if name == "arange":
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if min(lowest(start), lowest(stop), lowest(step) - 1) < 0:
            return None
        return (
            Run(start) if x.shape == (1,) else Run(_slice(start, stop, step, size), -1)
        )
    is_cut = name == "getitem" and isinstance(args[1], slice)
    if not (is_cut or has(x.node, Trait.RESHAPE | Trait.EXPAND)):
        return None
    inner = _run(args[0], size, views - 1)
    if inner is None or inner.axis is None:
        return inner
    before = args[0].shape
    if is_cut:
        return Run(args[1], -1) if inner.item == ALL and len(before) == 1 else None
    if has(x.node, Trait.EXPAND):
        return inner if before[inner.axis] == x.shape[inner.axis] else None
    old, new = (
        {axis: dim for axis, dim in enumerate(shape, -len(shape)) if dim != 1}
        for shape in (before, x.shape)
    )
    kept = len(old) == len(new) == 1 or [*old.values()] == [*new.values()]
    if not kept or inner.axis not in old:
        return None
    return Run(inner.item, [*new][[*old].index(inner.axis)])


def _stored_run(values: torch.Tensor, size: Dim) -> Run | None:
    if not values.numel():
        return None
    first = int(values[(0,) * values.ndim])
    if bool((values == first).all()):
        return Run(first)
    for axis in range(-values.ndim, 0):
        line = values.movedim(axis, -1)[(0,) * (values.ndim - 1)].tolist()
        if len(line) < 2 or (step := line[1] - first) <= 0:
            continue
        stop = first + step * (len(line) - 1) + 1
        # A slice would hide an index that is out of range, and can't pass from -1 to 0.
        outside = isinstance(size, int) and not -size <= first < stop <= size
        counts = torch.arange(first, stop, step, device=values.device)
        if outside or first < 0 < stop or (values.movedim(axis, -1) != counts).any():
            return None
        return Run(_slice(first, stop, step, size), axis)
    return None


def _slice(start: Any, stop: Any, step: Any, size: Dim) -> slice:
    """Here a `stop` of 0 is the end if `start` is negative."""
    ends = value_of(stop) == size or (stop == 0 and lowest(start) < 0)
    if all(isinstance(each, int) for each in (start, stop, step, size)) and step > 1:
        ends = range(size)[start::step] == range(size)[start : stop or None : step]  # type: ignore[arg-type]
    first = None if start == 0 else start
    return slice(first, None if ends else stop, None if step == 1 else step)
