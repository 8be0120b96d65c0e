"""Axis rules for whole families of ops: pointwise, along an axis, reductions, views."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from onnx2fx.ir.axes.routes import (
    Axes,
    AxisRule,
    Operand,
    Reshaped,
    Route,
    Undecided,
    aligned,
    operands_in,
    position,
)
from onnx2fx.ir.nodes import info


def pointwise(*args: Any, **kwargs: Any) -> Axes:
    """All tensor operands broadcast against each other."""
    return broadcast(operands_in(args, kwargs))


def broadcast(operands: Sequence[Operand], last: int = 0) -> Axes:
    """The operands line up at their ends, and are mixed along the `last` axes."""
    rank = max((x.rank for x in operands), default=0)
    routes = (aligned(x, rank - x.rank, range(x.rank - last, x.rank)) for x in operands)
    return Axes(rank, tuple(routes))


def mixes_last(count: int) -> AxisRule:
    return lambda *args, **kwargs: broadcast(operands_in(args, kwargs), count)


def in_place(x: Operand, mixed: Any = ()) -> Axes:
    """The axes of `x` stay where they are."""
    return Axes(x.rank, (aligned(x, 0, x.axes(mixed)),))


def first_only(x: Operand, *_: Any, **__: Any) -> Axes:
    """Pointwise in `x`, which is the only operand with a route."""
    return in_place(x)


def cast(x: Operand, *args: Any, **kwargs: Any) -> Axes:
    return measuring(in_place(x), args, kwargs)


def measuring(axes: Axes, *others: Any) -> Axes:
    return replace(axes, measured=tuple(operands_in(others)))


def mixes_all(*_: Any, **__: Any) -> Axes:
    return Axes(None)


@dataclass(frozen=True)
class Along:
    """Mixes the axes that one argument names, which has this position or keyword."""

    index: int
    name: str = "dim"
    default: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Axes:
        by_name = kwargs.get(self.name, self.default)
        given = args[self.index] if self.index < len(args) else by_name
        return in_place(args[0], range(args[0].rank) if given is None else given)


def keeps_first(count: int, *others: int | str) -> AxisRule:
    """Mixes all but the first axes. So it does for the `others`, by place or name."""

    def rule(*args: Any, **kwargs: Any) -> Axes:
        given = dict[int | str, Any]([*enumerate(args), *kwargs.items()])
        routes = [aligned(args[0], 0, range(count, args[0].rank))]
        for x in operands_in([given.get(key) for key in others]):
            routes.append(
                Route(x, tuple(a if a < count else None for a in range(x.rank)))
            )
        return Axes(args[0].rank, tuple(routes))

    return rule


def reduction(
    x: Operand, *_: Any, dim: Any = None, keepdim: bool = False, **__: Any
) -> Axes:
    gone = x.axes(range(x.rank) if dim in (None, (), []) else dim)
    return in_place(x, tuple(gone)) if keepdim else _without(x, gone)


def reduction_by_position(
    x: Operand, dim: Any = None, keepdim: bool = False, **_: Any
) -> Axes:
    return reduction(x, dim=dim, keepdim=keepdim)


def _without(x: Operand, gone: frozenset[int]) -> Axes:
    left = [axis for axis in range(x.rank) if axis not in gone]
    return reordered(x, left)


def reordered(x: Operand, order: Sequence[int | None]) -> Axes:
    """The result has these axes of `x`, and a new one for each None."""
    to = tuple(order.index(a) if a in order else None for a in range(x.rank))
    return Axes(len(order), (Route(x, to),))


def listed(sizes: Sequence[Any]) -> Sequence[Any]:
    """The items of `f(2, 3)` or `f((2, 3))`."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], list | tuple) else sizes


def _count(sizes: Sequence[Any]) -> int:
    """How many sizes are given, one by one or as a list from run time."""
    first = next(iter(listed(sizes)), None)
    if not isinstance(first, fx.Node) or not (shape := info(first).shape):
        return len(listed(sizes))
    if not isinstance(shape[0], int):
        raise Undecided
    return shape[0]


def reshape(x: Operand, *_: Any, **__: Any) -> Reshaped:
    return Reshaped(x)


def permute(x: Operand, *order: Any) -> Axes:
    return reordered(x, [position(axis, x.rank) for axis in listed(order)])


def transpose(x: Operand, a: Any, b: Any) -> Axes:
    order, a, b = list(range(x.rank)), position(a, x.rank), position(b, x.rank)
    order[a], order[b] = b, a
    return reordered(x, order)


def movedim(x: Operand, source: Any, destination: Any) -> Axes:
    order = list(range(x.rank))
    order.insert(position(destination, x.rank), order.pop(position(source, x.rank)))
    return reordered(x, order)


def unsqueeze(x: Operand, dim: Any) -> Axes:
    at = position(dim, x.rank + 1)
    return reordered(x, [*range(at), None, *range(at, x.rank)])


def squeeze(x: Operand, *axes: Any) -> Axes | Reshaped:
    return _without(x, x.axes(listed(axes))) if axes else Reshaped(x)


def unbind(x: Operand, dim: Any = 0) -> Axes:
    return _without(x, x.axes(dim))


def appends_axis(x: Operand, *_: Any, **__: Any) -> Axes:
    return Axes(x.rank + 1, (aligned(x),))


def unfold(x: Operand, dimension: Any, *window: Any, **_: Any) -> Axes:
    if not window:  # `F.unfold` has the same name, and another meaning
        raise Undecided
    return replace(in_place(x, dimension), rank=x.rank + 1)


def expand(x: Operand, *sizes: Any) -> Axes:
    rank = _count(sizes)
    return Axes(rank, (aligned(x, rank - x.rank),))


def repeat(x: Operand, *counts: Any) -> Axes:
    rank = _count(counts)
    each = listed(counts)[rank - x.rank :] if len(listed(counts)) == rank else None
    mixed = [a for a in range(x.rank) if each is None or each[a] != 1]
    return Axes(rank, (aligned(x, rank - x.rank, mixed),))


def filled(*sizes: Any, **_: Any) -> Axes:
    return Axes(_count(sizes))


def flip(x: Operand, *axes: Any) -> Axes:
    return in_place(x, listed(axes))


def pad(x: Operand, pads: Any, *_: Any, **__: Any) -> Axes:
    """`pads` has a pair for each axis, from the last one backwards."""
    count = _count([pads])
    amounts = pads if isinstance(pads, list | tuple) else [None] * count
    return in_place(x, [-1 - i // 2 for i, size in enumerate(amounts) if size != 0])


def cat(tensors: Any, dim: Any = 0) -> Axes:
    parts = operands_in(tensors)
    routes = (aligned(x, 0, x.axes(dim)) for x in parts)
    return Axes(parts[0].rank, tuple(routes), broadcasts=False)


def stack(tensors: Any, dim: Any = 0) -> Axes:
    parts = [unsqueeze(x, dim) for x in operands_in(tensors)]
    return Axes(parts[0].rank, tuple(p.routes[0] for p in parts), broadcasts=False)
