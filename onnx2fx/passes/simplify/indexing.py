"""Merges indexing, and finds the `chunk`, `unbind` or `stack` that it spells out."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.dims import Dim
from onnx2fx.ir.info import Info
from onnx2fx.ir.keys import ALL, Key, shortest_key, spelled_out
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import (
    before,
    inputs_of,
    per_sweep,
    same_module,
    substitute,
    used_once,
    wrap,
)
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import either

RULES = Rules()
# For when each slice has its final form.
LATER = Rules()


def full_key(node: fx.Node) -> Key | None:
    """The call as basic indexing: an item for each axis, and None for each new one."""
    args = inputs_of(Tensor(node), "getitem", "unsqueeze", "squeeze")
    if not args or not isinstance(args[0], Tensor) or not args[0].info.is_tensor:
        return None
    if (rank := args[0].rank) is None:
        return None
    name, key = op_name(node), args[1]
    items = list(key) if isinstance(key, tuple) else [key]
    if name != "getitem" and not (items and all(type(i) is int for i in items)):
        return None
    if name == "unsqueeze":
        return [None if a == key % (rank + 1) else ALL for a in range(rank + 1)]
    if name == "squeeze":
        return [0 if a in items or a - rank in items else ALL for a in range(rank)]
    if not all(i in (None, ...) or type(i) in (int, slice, Scalar) for i in items):
        return None
    return spelled_out(key, rank)


def indexed(x: Tensor, key: Key) -> Tensor:
    """`x[key]`, with as few colons as can be."""
    return x if all(item == ALL for item in key) else x[shortest_key(key)]


@RULES.add(lambda x, key: either(x[key], x.unsqueeze(key), x.squeeze(key)))
def merge_indexing(x: Tensor, root: Tensor) -> Tensor | None:
    inner, outer = full_key(x.node), full_key(root.node)
    if inner is None or outer is None or not same_module(x.node, root.node):
        return None
    # Each quarter of an image is written whole: `x[:, ::2, 1::2]`.
    strided = all(any(map(_has_step, key)) for key in (inner, outer))
    if not (used_once(x) or strided or all(i in (None, ALL) for i in inner + outer)):
        return None
    source: Tensor = wrap(x.node.args[0])
    key = composed(inner, outer, list(source.shape or ()))
    return None if key is None else indexed(source, key)


def _has_step(item: Any) -> bool:
    return isinstance(item, slice) and item.step is not None


def composed(inner: Key, outer: Key, sizes: list[Dim]) -> Key | None:
    """One key for `x[inner][outer]`, where `x` has these sizes."""
    key: Key = []
    rest = list(outer)
    for first in inner:
        size = 1 if first is None else sizes.pop(0)
        if first is not None and not isinstance(first, slice):
            key.append(first)
            continue
        while (second := rest.pop(0)) is None:
            key.append(None)
        if ALL in (first, second) and (first is not None or second == ALL):
            key.append(second if first == ALL else first)
        elif first is None:
            if second not in (0, -1):
                return None
        elif (item := _narrowed(first, second, size)) is not None:
            key.append(item)
        else:
            return None
    return key + rest


def _narrowed(first: slice, second: Any, size: Dim) -> int | slice | None:
    """One item that does what two do in turn to an axis of this size."""
    if second == 0 and first in (slice(None, 1), slice(-1, None)):
        return first.start or 0
    if not isinstance(size, int) or not is_fixed(first) or not is_fixed(second):
        return None
    try:
        picks = range(size)[first][second]
    except IndexError:
        return None
    if isinstance(picks, int):
        return picks
    stop = None if picks.stop >= size else picks.stop
    return slice(picks.start or None, stop, None if picks.step == 1 else picks.step)


def is_fixed(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return all(part is None or isinstance(part, int) for part in parts)


@RULES.add(lambda parts, dim: parts.cat(dim))
def stack(parts: tuple[Tensor, ...], dim: int, root: Tensor) -> Tensor | None:
    if not root.rank:
        return None
    keys = [full_key(part.node) or [] for part in parts]
    for part, key in zip(parts, keys, strict=True):
        axes = [
            at for at, item in enumerate(key) if item is None or type(item) is slice
        ]
        if len(axes) != root.rank or key.pop(axes[dim]) is not None:
            return None
        if not used_once(part) and any(item != ALL for item in key):
            return None
    sources = []
    for part, key in zip(parts, keys, strict=True):
        with before(root.node, part.node):
            sources.append(indexed(wrap(part.node.args[0]), key))
    return call(torch.stack, sources, **({"dim": dim} if dim else {}))


def piece_of(node: fx.Node) -> tuple[int, range, bool] | None:
    """The axis and the run along it that `node` takes, and whether the axis goes."""
    key = full_key(node) if op_name(node) == "getitem" else None
    used = [(axis, item) for axis, item in enumerate(key or ()) if item != ALL]
    if len(used) != 1 or used[0][1] is None or not is_fixed(used[0][1]):
        return None
    [(axis, item)] = used
    if not isinstance(size := wrap(node.args[0]).dim_at(axis), int) or not size:
        return None
    if isinstance(item, int):
        return axis, range(item % size, item % size + 1), True
    run = range(size)[item]
    return (axis, run, False) if run and run.step == 1 else None


@RULES.add(lambda parts, dim, key: parts.cat(dim)[key], shared=True)
def part_of_join(dim: int, root: Tensor) -> Tensor | None:
    piece, joined = piece_of(root.node), root.node.all_input_nodes[0]
    if piece is None or piece[2] or piece[0] != Tensor(joined).axis(dim):
        return None
    parts: Any = joined.args[0]
    index = per_sweep((_runs, joined), lambda: _runs(parts, dim)).get(piece[1])
    if index is None or not same_module(joined, root.node):
        return None
    return Tensor(parts[index])


def _runs(parts: Any, dim: int) -> dict[range, int]:
    """The position among `parts` of each that fills a known run of their join."""
    runs, start = {}, 0
    for index, part in enumerate(parts if isinstance(parts, tuple | list) else ()):
        if not isinstance(size := Tensor(part).dim_at(dim), int):
            break
        runs[range(start, start + size)] = index
        start += size
    return runs


@LATER.add(lambda x, key: x[key])
def split(x: Tensor, root: Tensor) -> Tensor | None:
    """Slices that tile an axis."""
    first = piece_of(root.node)
    if first is None or first[1].start or x.stored:
        return None
    axis, _, drops = first
    runs = {
        user: piece[1]
        for user in x.node.users
        if same_module(user, root.node)
        if (piece := piece_of(user)) and (piece[0], piece[2]) == (axis, drops)
    }
    nodes = sorted(runs, key=lambda user: runs[user].start)
    edges = [0, *(runs[node].stop for node in nodes)]
    if len(nodes) < 2 or edges != [*(runs[n].start for n in nodes), x.dim_at(axis)]:
        return None
    sizes = [len(runs[node]) for node in nodes]
    dim = -1 if axis + 1 == x.rank else axis
    with before(min(nodes)):
        if drops:
            whole = x.unbind(dim=dim)
        elif len(set(sizes)) == 1:
            whole = x.chunk(len(sizes), dim=dim)
        else:
            whole = x.split(sizes, dim=dim)
        return _unpack(whole, nodes, root)


@LATER.add(
    lambda x, count, dim, i, axes: x.chunk(count, dim)[i].squeeze(axes), shared=True
)
def unbind(x: Tensor, count: int, dim: int, root: Tensor) -> Tensor | None:
    """Chunks of one element, each of them squeezed."""
    if not x.rank or x.dim_at(dim) != count:
        return None
    chunks = root.node.all_input_nodes[0].all_input_nodes[0]
    if per_sweep((unbind, chunks), lambda: root) is not root:
        return None  # the first part has answered for all
    if any(op_name(user) != "getitem" for user in chunks.users):
        return None
    parts = sorted(chunks.users, key=lambda part: wrap(part.args[-1]))
    nodes = [user for part in parts for user in part.users]
    wanted = [0 if axis == dim % x.rank else ALL for axis in range(x.rank)]
    if not len(nodes) == len(parts) == count:
        return None
    if any(full_key(node) != wanted for node in nodes):
        return None
    with before(chunks):
        return _unpack(x.unbind(dim=x.axis(dim)), nodes, root)


def _unpack(whole: Tensor, nodes: list[fx.Node], root: Tensor) -> Tensor:
    """Put the parts of `whole` in place of `nodes`, and return that of `root`."""
    notes(whole.node).type = Info(parts=tuple(map(info, nodes)))
    parts = dict(zip(nodes, whole.unpack(len(nodes)), strict=True))
    for node, part in parts.items():
        if node is not root.node:
            substitute(node, part.node)
    return parts[root.node]
