"""The sizes in reshapes, joins, splits and slices."""

from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from onnx2fx.ir.axes.general import listed
from onnx2fx.ir.axes.indexing import key_by_axis
from onnx2fx.ir.axes.routes import Operand, Undecided, position
from onnx2fx.ir.nodes import info, layer, op_name
from onnx2fx.ir.ops import Trait
from onnx2fx.recover.sizing.flow import (
    LAYER_RULES,
    Flow,
    Kernel,
    Sizes,
    rule,
    same,
    scores_behind,
)
from onnx2fx.recover.sizing.system import Size, Unknown, count, fix, unify


def written(given: Sequence[Any], sizes: Sizes) -> tuple[Any, ...]:
    """`f(2, 3)` or `f((2, 3))`, with the `sizes` in place of its numbers."""
    items = listed(given)
    if len(items) != len(sizes) or any(map(_is_list, items)):
        raise Undecided
    found = []
    for item, size in zip(items, sizes, strict=True):
        is_literal = isinstance(item, int) and size and item == size.value
        fix(None if is_literal or item == -1 else size)
        found.append(size if is_literal else item)
    return tuple(found) if items is given else (type(items)(found),)  # type: ignore[call-arg]


def _is_list(item: Any) -> bool:
    return isinstance(item, fx.Node) and info(item).shape != ()


@rule("reshape view")
def _reshape(flow: Flow, node: fx.Node, x: fx.Node, *shape: Any) -> None:
    flow.calls[node] = (x, *written(shape, flow[node]))
    regroup(flow, flow[x], flow[node])


def regroup(flow: Flow, before: Sizes, after: Sizes) -> None:
    """Any runs of axes with equal products may grow together. The ends come first."""
    a, b = list(before), list(after)
    for end in (0, -1):
        while a and b and _value(a[end]) == _value(b[end]):
            unify(a.pop(end), b.pop(end))
    fix(*(size for size in a + b if _value(size) == 1))
    a, b = ([size for size in side if _value(size) != 1] for side in (a, b))
    for end in (-1, 0):
        while run := _run(a, b, end):
            flow.system.product(*run)
            a, b = ([s for s in side if s not in run[0] + run[1]] for side in (a, b))
    fix(*a, *b)


def _value(size: Size) -> int | None:
    return size.value if size else None


def _run(a: Sizes, b: Sizes, end: int) -> tuple[list[Unknown], list[Unknown]] | None:
    """The fewest static sizes at one end of each side that have the same product."""
    sides, taken = (list(a), list(b)), (list[Unknown](), list[Unknown]())
    while not all(taken) or count(taken[0]) != count(taken[1]):
        index = int(bool(taken[0]) and count(taken[0]) > count(taken[1]))
        if not sides[index] or not (size := sides[index].pop(end)) or not size.value:
            return None
        taken[index].append(size)
    return taken


@rule("flatten")
def _flatten(
    flow: Flow, node: fx.Node, x: fx.Node, start_dim: Any = 0, end_dim: Any = -1
) -> None:
    before, after = flow[x], flow[node]
    first, last = (position(axis, len(before)) for axis in (start_dim, end_dim))
    same(before[:first] + before[last + 1 :], after[:first] + after[first + 1 :])
    regroup(flow, before[first : last + 1], after[first : first + 1])


def _flatten_layer(flow: Flow, node: fx.Node, x: fx.Node) -> None:
    called = layer(node)
    assert called
    _flatten(flow, node, x, **{"start_dim": 1, **called.arguments})


LAYER_RULES[nn.Flatten] = _flatten_layer


@rule("unflatten")
def _unflatten(flow: Flow, node: fx.Node, x: fx.Node, dim: Any, sizes: Any) -> None:
    before, after = flow[x], flow[node]
    first = position(dim, len(before))
    end = first + len(after) - len(before) + 1
    same(before[:first] + before[first + 1 :], after[:first] + after[end:])
    flow.calls[node] = (x, dim, *written([sizes], after[first:end]))
    regroup(flow, [before[first]], after[first:end])


@rule("expand")
def _expand(flow: Flow, node: fx.Node, x: fx.Node, *shape: Any) -> None:
    flow.calls[node] = (x, *written(shape, flow[node]))
    for a, b in zip(reversed(flow[x]), reversed(flow[node]), strict=False):
        if _value(a) == 1 != _value(b):
            fix(a)
        else:
            unify(a, b)


@rule("zeros ones")
def _filled(flow: Flow, node: fx.Node, *shape: Any, **_: Any) -> None:
    flow.calls[node] = written(shape, flow[node])


@rule("size")
def _size(flow: Flow, node: fx.Node, x: fx.Node, dim: Any = None) -> None:
    fix(flow[x][position(dim, len(flow[x]))])


def _along(flow: Flow, whole: Sizes, parts: list[Sizes], dim: Any) -> Sizes:
    """The parts' lengths."""
    axis = position(dim, len(whole))
    for part in parts:
        same(whole[:axis] + whole[axis + 1 :], part[:axis] + part[axis + 1 :])
    flow.system.pieces(whole[axis], lengths := [part[axis] for part in parts])
    return lengths


@rule("cat")
def _cat(flow: Flow, node: fx.Node, tensors: Any, dim: Any = 0) -> None:
    if isinstance(tensors, fx.Node):
        raise Undecided
    _along(flow, flow[node], [flow[x] for x in tensors], dim)


@rule("chunk")
def _chunk(flow: Flow, node: fx.Node, x: fx.Node, chunks: Any, dim: Any = 0) -> None:
    first, *others = _along(flow, flow[x], flow.parts(node), dim)
    for length in others:
        unify(first, length)
    fix(None if chunks == len(others) + 1 else first)


@rule("split")
def _split(
    flow: Flow, node: fx.Node, x: fx.Node, split_size: Any, dim: Any = 0
) -> None:
    lengths = _along(flow, flow[x], flow.parts(node), dim)
    if "split_size" in node.kwargs:
        raise Undecided
    if isinstance(split_size, int):
        same(lengths, lengths[:1] * len(lengths))
        lengths = lengths[:1]
    flow.calls[node] = (x, *written([split_size], lengths), *node.args[2:])


@rule("getitem")
def _getitem(flow: Flow, node: fx.Node, x: Any, key: Any) -> None:
    if isinstance(x, fx.Node) and info(x).parts and isinstance(key, int):
        return same(flow.part(x, key), flow[node])
    if isinstance(key, fx.Node) and x in flow.weights and is_index(key):
        return lookup(flow, node, key, flow[x])
    if best := scores_behind(node):
        scores = flow[best.args[0]]
        axis = best.args[1] if best.args[1:] else best.kwargs.get("dim")
        unify(flow[x][0], scores[position(axis, len(scores))])
        flow.labels.add(node)
        return same(flow[node], flow[best])
    items = key if isinstance(key, tuple) else (key,)
    if not all(k is None or k is ... or isinstance(k, int | slice) for k in items):
        return flow.follow(node)
    before, after, found = flow[x], iter(flow[node]), []
    for axis, item in key_by_axis(Operand(x, info(x).shape), key):
        if axis is None:
            fix(next(after))
        elif isinstance(item, int):
            one = _slice(flow, before[axis], slice(item, item + 1 or None), Unknown(1))
            fix(*(end for end in (one.start, one.stop) if isinstance(end, Unknown)))
        elif item == slice(None):
            unify(before[axis], next(after))
        else:
            found.append(_slice(flow, before[axis], item, next(after)))
    cuts = (isinstance(k, slice) and k != slice(None) for k in items)
    items = tuple(
        found.pop(0) if cut else k for k, cut in zip(items, cuts, strict=True)
    )
    flow.calls[node] = (x, items if isinstance(key, tuple) else items[0])


def _slice(flow: Flow, whole: Size, item: slice, part: Size) -> slice:
    """The slice, with unknowns for the bounds that count from the start."""
    ends = item.start, item.stop
    if not whole or item.step or not all(isinstance(e, int | None) for e in ends):
        fix(whole, part)
        return item
    flow.system.piece(whole, item.indices(whole.value)[0], part)
    found = []
    for end in ends:
        size = Unknown(abs(end), fixed=end < 0) if end else None
        if size:
            flow.system.piece(whole, whole.value + end if end < 0 else 0, size)
        found.append(size if size and end > 0 else end)
    return slice(*found)


def is_index(node: fx.Node) -> bool:
    dtype = info(node).dtype
    return info(node).is_tensor and bool(dtype) and dtype.itemsize > 1  # type: ignore[union-attr]


def wraps(node: fx.Node) -> bool:
    """Whether it counts negative indices from the end of a table."""
    return op_name(node) in ("indexing.wrap_negative", "slicing.from_start")


def lookup(flow: Flow, node: fx.Node, indices: fx.Node, table: Sizes) -> None:
    same(flow[node], flow[indices] + table[1:])
    if wraps(indices):
        fix(table[0] if len(indices.users) > 1 else None)
        flow.calls[indices] = (indices.args[0], *written([indices.args[1]], table[:1]))
    flow.kernels.append(Kernel(node, Trait.LOOKUP, indices, table[:1], table[1:]))
