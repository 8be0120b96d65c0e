"""Merges reshapes and transposes, and drops those that change nothing."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.keys import Key
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import same_module, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Pattern, arguments, either
from onnx2fx.passes.simplify.indexing import full_key, indexed

RULES = Rules()
# For after the fusions that begin or end with a reshape of their own.
LATER = Rules()

# For each axis of a view, the axis that it was, or None for a new one.
Picks = tuple[int | None, ...]


def is_reshape(node: fx.Node) -> bool:
    """Whether the call keeps all elements in their order."""
    if op_name(node) == "getitem":
        source: Any = node.args[0]
        key = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return info(source).is_tensor and all(
            k in (None, ..., slice(None)) for k in key
        )
    return has(node, Trait.RESHAPE)


def reads_size(node: fx.Node) -> bool:
    return op_name(node) == "size" and [*map(type, node.args[1:])] == [int]


def axis_order(node: fx.Node) -> tuple[int, ...] | None:
    """The permutation that a `permute` or `transpose` applies."""
    name, rank = op_name(node), info(node).rank
    if not has(node, Trait.PERMUTE) or not rank or not (args := arguments(node)):
        return None
    axes = args[1] if name == "permute" else args[1:]
    if not isinstance(axes, tuple) or not all(isinstance(axis, int) for axis in axes):
        return None
    axes = tuple(axis % rank for axis in axes)
    if name == "permute":
        return axes
    order = list(range(rank))
    order[axes[0]], order[axes[1]] = axes[1], axes[0]
    return tuple(order)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """The shortest way to write `x.permute(*order)`."""
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if not moved:
        return x
    if len(moved) > 2:
        return x.permute(*order)
    return (
        x.transpose(-2, -1) if moved[0] == len(order) - 2 > 1 else x.transpose(*moved)
    )


def all_axes(value: fx.Node) -> Picks:
    return tuple(range(info(value).rank or 0))


def viewed(x: Tensor, picks: Picks) -> Tensor:
    """These axes of `x`. Those that are left out have the size 1."""
    kept = [axis for axis in picks if axis is not None]
    if gone := tuple(axis for axis in range(x.rank or 0) if axis not in kept):
        x = x.squeeze(gone if gone[1:] else gone[0])
    x = permuted(x, [sorted(kept).index(axis) for axis in kept])
    new = [place for place, axis in enumerate(picks) if axis is None]
    if len(new) < 2:
        return x.unsqueeze(*new) if new else x
    return x[tuple(None if i in new else slice(None) for i in range(new[-1] + 1))]


def any_permute(x: Pattern, a: Pattern, b: Pattern) -> Pattern:
    return either(x.permute(a), x.transpose(a, b))


def any_reshape(x: Pattern, a: Pattern, b: Pattern) -> Pattern:
    """With `is_reshape`, which tells new axes from other indexing."""
    return either(x.reshape(a), x.flatten(a, b), x.squeeze(a), x.unsqueeze(a), x[a])


@RULES.add(any_permute)
def merge_permutes(x: Tensor, root: Tensor) -> Tensor | None:
    outer, inner = axis_order(root.node), axis_order(x.node)
    if outer is None:
        return None
    if inner is not None and same_module(x.node, root.node):
        order = [inner[axis] for axis in outer]
        if used_once(x) or order == sorted(order):
            return permuted(wrap(x.node.args[0]), order)
    moved = sum(axis != source for axis, source in enumerate(outer))
    return permuted(x, outer) if op_name(root.node) == "permute" and moved < 3 else None


@RULES.add(any_reshape)
def same_shape(x: Tensor, root: Tensor) -> Tensor | None:
    """Reshapes that end where they began."""
    if not is_reshape(root.node) or root.shape is None:
        return None
    if x.shape != root.shape and is_reshape(x.node) and same_module(x.node, root.node):
        x = wrap(x.node.args[0])
    return x if x.shape == root.shape else None


@LATER.add(lambda x, sizes: x.reshape(sizes))
def merge_reshapes(x: Tensor, root: Tensor) -> Tensor | None:
    if not is_reshape(x.node) or not used_once(x) or not same_module(x.node, root.node):
        return None
    source: Tensor = wrap(x.node.args[0])
    return source.reshape(*wrap(root.node.args[1:]))


@RULES.add(lambda x, sizes: either(x.expand(sizes), x.expand_as(sizes)))
def same_size(x: Tensor, root: Tensor) -> Tensor | None:
    return x if x.shape is not None and x.shape == root.shape else None


@RULES.add(lambda x, rows, sizes: x.reshape(rows).transpose(1, 2).reshape(sizes))
def transpose_matrices(x: Tensor, root: Tensor) -> Tensor | None:
    """The dynamo exporter transposes the last two axes by way of rank 3."""
    swapped: Tensor = wrap(root.node.args[0])
    if not x.shape or len(x.shape) < 3 or not swapped.shape or swapped.rank != 3:
        return None
    *batch, rows, columns = x.shape
    if swapped.shape[1:] != (columns, rows) or root.shape != (*batch, columns, rows):
        return None
    return x.transpose(-2, -1)


@RULES.add(lambda x, sizes, axes: x.reshape(sizes).squeeze(axes), anchor="reshape")
def reshape_and_squeeze(
    x: Tensor, sizes: Any, axes: tuple[int, ...], root: Tensor
) -> Any:
    """tf2onnx ends each step of an einsum with spare axes, and drops them at once."""
    if not isinstance(sizes, tuple) or not 0 < len(axes) < len(sizes):
        return None
    gone = {axis % len(sizes) for axis in axes}
    if any(sizes[axis] != 1 for axis in gone):
        return None
    same = same_module(root.node.all_input_nodes[0], root.node)
    return (
        x.reshape(*(n for a, n in enumerate(sizes) if a not in gone)) if same else None
    )


def _without_new_axis(source: Tensor, key: Key, grown: list[bool]) -> Tensor:
    """`source[key]`, less the new axis that is then repeated."""
    axes = [at for at, item in enumerate(key) if item is None or type(item) is slice]
    gone = {at for at, grows in zip(axes, grown, strict=True) if grows}
    rest = (item for at, item in enumerate(key) if at not in gone or item is not None)
    return indexed(source, list(rest))


def _repeated(x: Pattern, wide: Pattern, order: Pattern, sizes: Pattern) -> Any:
    spread = either(x.expand(wide), x.repeat(wide))
    return either(spread, spread.permute(order)).reshape(sizes)


@RULES.add(_repeated)
def repeat_items(x: Tensor, root: Tensor) -> Tensor | None:
    """Each head or pixel is repeated along a new axis, which is merged into the last.

    tf2onnx may leave a permute between the two steps.
    """
    key = full_key(x.node) or []
    if not (is_reshape(x.node) or None in key) or not same_module(x.node, root.node):
        return None
    source: Tensor = wrap(x.node.args[0])
    spread = root.node.all_input_nodes[0]
    if order := axis_order(spread):
        spread = spread.all_input_nodes[0]
    wide = info(spread).shape
    if key and wide and x.shape and len(wide) == len(x.shape):
        source = _without_new_axis(source, key, [*map(operator.ne, x.shape, wide)])
    shape = source.shape
    if not shape or not wide or len(wide) != len(shape) + 1:
        return None
    order = order or tuple(range(len(wide)))
    for axis, count in enumerate(wide[1:]):
        *head, size = shape[: axis + 1]
        tail = shape[axis + 1 :]
        merged = *head, dims.mul(size, count), *tail
        left = [a - (a > axis) for a in order if a != axis + 1]
        if (
            isinstance(count, int)
            and x.shape == (*head, size, 1, *tail)
            and dims.all_meet(wide, (*head, size, count, *tail))
            and order.index(axis + 1) == order.index(axis) + 1
            and dims.all_meet(root.shape, tuple(merged[a] for a in left))
        ):
            y = call("repeat_interleave", source, count, dim=axis)
            y = y.typed(root.info.dtype, merged, narrow=root.info.narrow)
            return permuted(y, left)
    return None
