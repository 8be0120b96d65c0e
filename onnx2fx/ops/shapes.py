"""Operators that read a shape, or change it and leave the elements alone."""

import math
import operator
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Int, Ints, fixed, items_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import DEVICE, info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import (
    HostList,
    Scalar,
    host_call,
    host_list,
    lowest,
    maximum,
    value_of,
)
from onnx2fx.ir.values import Host, Tensor, Value, call
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import shapes


@op("Identity")
def identity(x: Value, *, node: Node) -> Value:
    if isinstance(x, Stored) and x.learned:
        # Exporters put both ties and merely equal weights here; the structure decides.
        return replace(x, name=node.outputs[0], copy_of=x.root)
    return x


@op("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Value:
    if x.rank is not None:
        return Host.of([x.size(axis) for axis in range(x.rank)[start:end]])
    sizes = x.sizes()
    if start or end is not None:
        sizes = host_list(operator.getitem, sizes, slice(start or None, end))
    result = call(torch.tensor, sizes, dtype=torch.int64, device=DEVICE)
    return result.typed(torch.int64, [None])


@op("Size")
def size(x: Tensor) -> Host:
    sizes = x.sizes()
    if isinstance(sizes, HostList):
        return Host.of(host_call("numel", x, low=0))
    return Host.of(math.prod(sizes))


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor | Stored:
    if isinstance(shape, HostList):
        result = (
            x.reshape(shape) if allowzero else call(shapes.reshape_keeping, x, shape)
        )
        length = shape.length
        return result.typed(x.dtype, None if length is None else [None] * length)
    sizes = [x.size(i) if s == 0 and not allowzero else s for i, s in enumerate(shape)]
    counted = [not allowzero and _may_copy(x, i, s) for i, s in enumerate(sizes)]
    if any(counted):
        pairs = zip(sizes, counted, strict=True)
        stated = [s if lowest(s) >= 0 and not vague else None for s, vague in pairs]
        return call(shapes.reshape_keeping, x, sizes).typed(x.dtype, stated)
    before, after = dims.static(x.shape), fixed(tuple(sizes))
    if before is not None and after is not None:
        total, known = math.prod(before), math.prod(s for s in after if s != -1)
        if total % known if -1 in after and known else total != known:
            raise InvalidModelError(f"can't reshape {list(before)} to {list(after)}")
        is_packed = x.dtype == torch.uint8 and {len(before), len(after)} == {2, 3}
        if is_packed and x.stored and x.stored.initializer and total:
            # Packed codes that an embedding shares with a head keep their name.
            return x.stored.reshaped([total // known if s == -1 else s for s in after])
    return x.reshape(*sizes) if sizes else x.reshape(())


def _may_copy(x: Tensor, axis: int, size: Any) -> bool:
    """Whether `size` may be a 0 that stands for the size that `x` has there.

    One that comes from shapes alone is taken as it is, to keep the common case plain.
    """
    if not isinstance(size, Scalar) or lowest(size) > 0:
        return False
    if x.shape is not None and x.shape[axis : axis + 1] in ((), (value_of(size),)):
        return False
    pending, seen = [size.node], set()
    while pending:
        node = pending.pop()
        if node in seen or node.target in ("size", "numel"):
            continue
        if not info(node).host or node.op == "placeholder":
            return True
        seen.add(node)
        pending += node.all_input_nodes
    return False


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if x.rank is None:
        return call(shapes.as_matrix, x, axis).typed(x.dtype, [None, None])
    axis = axis if axis == x.rank else x.axis(axis)
    if axis == 0:
        return x.reshape(1, -1)
    if axis == x.rank:
        return x.reshape(-1, 1)
    if axis < x.rank - 1:
        x = x.flatten(axis)
    return x.flatten(0, axis - 1) if axis > 1 else x


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    known = fixed(axes)
    if known is not None and len(known) == 1:
        return x.unsqueeze(known[0])
    if known is None or (x.rank is None and min(known, default=0) < 0):
        count = axes.length if isinstance(axes, HostList) else len(axes)
        rank = None if x.rank is None or count is None else x.rank + count
        result = call(shapes.unsqueeze_all, x, axes)
        return result.typed(x.dtype, None if rank is None else [None] * rank)
    places = {
        axis % ((x.rank or 0) + len(known)) if axis < 0 else axis for axis in known
    }
    if len(places) < len(known) or max(places, default=0) > 64:
        raise InvalidModelError(f"axes {list(known)} repeat or are out of range")
    length = max(places, default=-1) + 1
    return x[tuple(None if a in places else slice(None) for a in range(length))]


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints = ()) -> Tensor:
    known = fixed(axes)
    if known is None:
        count = axes.length if isinstance(axes, HostList) else len(axes)
        rank = None if x.rank is None or count is None else x.rank - count
        result = call(shapes.squeeze_all, x, axes)
        return result.typed(x.dtype, None if rank is None else [None] * rank)
    if not known:
        if (sizes := dims.static(x.shape)) is None:
            return x.squeeze()
        known = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    for axis in known:
        if isinstance(dim := x.dim_at(axis), int) and dim != 1:
            raise InvalidModelError(f"can't squeeze axis {axis}, of size {dim}")
    return x.squeeze(known[0] if len(known) == 1 else known) if known else x


@op("Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    if perm is None and x.rank is None:
        return call(shapes.reverse_axes, x).typed(x.dtype)
    order = tuple(reversed(range(x.rank or 0))) if perm is None else perm
    if sorted(order) != list(range(len(order) if x.rank is None else x.rank)):
        raise InvalidModelError(f"{list(order)} is not a permutation of the axes")
    return x if list(order) == sorted(order) else x.permute(*order)


@op("Concat")
def concat(*parts: Tensor, axis: int = 1) -> Tensor:
    axis = axis if parts[0].axis(axis) else 0
    kept = [part for part in parts if part.dim_at(axis) != 0] or [parts[0]]
    if len(kept) == 1:
        return kept[0]
    return call(torch.cat, kept, dim=axis) if axis else call(torch.cat, kept)


@op("Split")
def split(
    x: Tensor,
    split: Ints | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    count, total = len(node.outputs), x.dim_at(axis)
    if count == 1:
        return [x]
    split = None if split == () else split
    if split is not None:
        sizes = items_of(split) if isinstance(split, tuple) else None
    else:
        # ONNX makes the last part smaller, even empty, where `chunk` would drop it.
        step = (x.size(axis) + (count - 1)) // count
        even = num_outputs is None or value_of(step * count) == total
        last = step if even else maximum(x.size(axis) - step * (count - 1), 0)
        sizes = (*[step] * (count - 1), last)
    lengths: list[Any] = [value_of(size) for size in sizes] if sizes else [None] * count
    if len(lengths) != count:
        raise InvalidModelError(f"{len(lengths)} sizes are given for {count} outputs")
    whole = sizes is not None and (
        split is None or dims.mul(lengths[0], count) == total
    )
    if whole and len(set(lengths)) == 1 and lengths[0] != 0:
        parts = x.chunk(count, dim=axis)
    else:
        parts = x.split(split if sizes is None else list(sizes), dim=axis)
    infos = tuple(_resized(x, axis, length) for length in lengths)
    notes(parts.node).type = Info(parts=infos)
    return parts.unpack(count)


def _resized(x: Tensor, axis: int, size: dims.Dim | None) -> Info:
    if x.shape is None:
        return x.info
    sizes = list(x.shape)
    sizes[axis] = dims.fresh() if size is None else size
    return replace(x.info, shape=tuple(sizes))


@op("Tile", since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if isinstance(repeats, HostList):
        unknown = None if x.rank is None else [None] * x.rank
        return x.repeat(repeats).typed(x.dtype, unknown)
    if all(count == 1 for count in repeats):
        return x
    before = x.shape or [dims.fresh() for _ in repeats]
    counts: list[Any] = list(map(value_of, repeats))
    after = [dims.mul(dim, count) for dim, count in zip(before, counts, strict=True)]
    return x.repeat(*repeats).typed(x.dtype, after)


@op("Tile")
def tile_one_axis(x: Tensor, tiles: Int, axis: Int) -> Tensor:
    count, along = (
        host_call(int, n) if not isinstance(n, int | float) else int(n)
        for n in (tiles, axis)
    )
    return call(shapes.tile_along, x, count, along).typed(x.dtype)
