"""Slice and Gather, as ordinary indexing."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import fx

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Ints, as_host, fixed, items_of
from onnx2fx.ir.nodes import op_name, stored
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar, minimum, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime.slicing import from_start, strided_slice

# Exporters write "to the end" as INT32_MAX, INT64_MAX or thereabouts.
_ENDLESS = 2**31 - 1
# Paddle writes a billion. No axis of an unknown size is taken to be longer than that.
_FAR = 10**9
_ALL = slice(None)


def index(x: Tensor, items: Mapping[int, Any]) -> Tensor:
    """`x[...]` with each item at its axis, and `:` at the others."""
    items = {x.axis(axis): item for axis, item in items.items() if item != _ALL}
    if not items:
        return x
    first, last = min(items), max(items)
    if first < 0 <= last:
        x = index(x, {axis: item for axis, item in items.items() if axis < 0})
        return index(x, {axis: item for axis, item in items.items() if axis >= 0})
    if first < 0 or (first >= 2 and last + 1 == x.rank):
        key = (..., *(items.get(a, _ALL) for a in range(first, x.rank or 0)))
    else:
        key = tuple(items.get(axis, _ALL) for axis in range(last + 1))
    return x[key[0] if len(key) == 1 else key]


@op("Slice")
def slice_(
    x: Tensor,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Ints | None = None,
) -> Tensor:
    known = (axes is None or fixed(axes)) and (steps is None or fixed(steps))
    begins, stops = (items_of(starts), items_of(ends)) if known else (None, None)
    if begins is None or stops is None:
        result = call(strided_slice, x, starts, ends, axes, steps)
        return result.typed(x.dtype, _unknown_along(x, fixed(axes)))
    along = [x.axis(axis) for axis in fixed(axes) or range(len(begins))]
    strides = fixed(steps) or (1,) * len(begins)
    if not len(begins) == len(stops) == len(along) == len(set(along)) == len(strides):
        raise InvalidModelError(
            "starts, ends, steps and distinct axes differ in number"
        )
    if 0 in strides:
        raise InvalidModelError("a step is 0")
    parts = {
        axis: _forward_slice(x, axis, start, end, step)
        for axis, start, end, step in zip(along, begins, stops, strides, strict=True)
    }
    backward = [axis for axis, step in zip(along, strides, strict=True) if step < 0]
    if backward:
        x = x.flip(*(-1 if axis + 1 == x.rank else axis for axis in backward))
    return index(x, parts)


def _forward_slice(x: Tensor, axis: int, start: Any, end: Any, step: int) -> slice:
    """The shortest slice for these bounds; of the flipped axis if going backwards."""
    if step < 0:
        start, end, step = -1 - start, -1 - end, -step
        # ONNX moves a start that is too low to the first element; Python drops it.
        if isinstance(start, int) and start >= _ENDLESS:
            start = -1
        elif isinstance(start, Scalar) or start > 0:
            start = minimum(start, x.size(axis) - 1)
    size = x.dim_at(axis)
    reach = size if isinstance(size, int) else _ENDLESS
    if isinstance(start, int):
        start = None if start == 0 or start <= -reach else min(start, reach)
    elif size is not None and value_of(start) == dims.mul(size, -1):
        start = None
    if isinstance(end, int):
        end = (
            None
            if end >= (reach if isinstance(size, int) else _FAR)
            else max(end, -reach - 1)
        )
    elif value_of(end) == size and size is not None:
        end = None
    return slice(start, end, None if step == 1 else min(step, _ENDLESS))


def _unknown_along(x: Tensor, axes: tuple[int, ...] | None) -> list[Any] | None:
    if x.shape is None:
        return None
    changed = {x.axis(axis) for axis in axes} if axes else range(len(x.shape))
    return [None if axis in changed else dim for axis, dim in enumerate(x.shape)]


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    host = as_host(indices)
    if host and host.items.ndim == 0:
        return index(x, {axis: host.items.item()})
    if x.stored and x.stored.learned and x.rank == 2 and axis == 0:
        return _look_up(x, x.stored, indices)
    if x.rank == 2 and axis == 0 and (matrix := _tied_matrix(x.node)):
        return _look_up(x, matrix, indices)
    if host and host.items.ndim == 1 and (picks := fixed(tuple(host.items))):
        if (part := _as_slice(picks, x.dim_at(axis))) is not None:
            return index(x, {axis: part})
        if len(picks) <= 8:
            return index(x, {axis: list(picks)})
    return index(x, {axis: indices})


def _as_slice(picks: tuple[int, ...], size: dims.Dim | None) -> slice | None:
    """Consecutive indices as a slice, which would hide any that are out of range."""
    first, last = picks[0], picks[-1]
    inside = isinstance(size, int) and 0 <= first <= last < size
    if inside and picks == tuple(range(first, last + 1)):
        return slice(first or None, None if last + 1 == size else last + 1)
    return None


def _tied_matrix(table: fx.Node) -> Stored | None:
    """A head's matrix that is transposed into a table. No checkpoint has its layout."""
    data = stored(table.args[0]) if has(table, Trait.PERMUTE) else None
    return (
        data if data and data.learned and (data.former or not data.is_named) else None
    )


def _look_up(table: Tensor, data: Stored, indices: Tensor) -> Tensor:
    # An embedding refuses negative indices, and one exported from torch never had any.
    if not data.name.endswith("weight") and _may_be_negative(indices.node):
        indices = call(from_start, indices, table.size(0)).like(indices)
    return call(F.embedding, indices, table)


def _may_be_negative(indices: fx.Node) -> bool:
    while has(indices, Trait.INDEX | Trait.RESHAPE | Trait.EXPAND):
        indices = indices.all_input_nodes[0]
    if data := stored(indices):
        return bool((data.read() < 0).any())
    return not (op_name(indices) == "arange" and len(indices.args) == 1)
