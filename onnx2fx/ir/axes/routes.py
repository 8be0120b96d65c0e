"""What an axis rule takes and gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Shape


class Undecided(Exception):
    """The answer depends on a rank, a size or an axis that isn't known."""


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor among a call's arguments. For a sequence, the shape is its items'."""

    node: fx.Node
    known: Shape | None

    @property
    def shape(self) -> Shape:
        if self.known is None:
            raise Undecided
        return self.known

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axes(self, axes: Any) -> frozenset[int]:
        """One axis or several, counted from the front."""
        listed = axes if isinstance(axes, list | tuple | range) else [axes]
        return frozenset(position(axis, self.rank) for axis in listed)


@dataclass(frozen=True)
class Route:
    """Where the axes of one operand go.

    `to[a]` is the result's axis that takes the place of axis `a`, or None if none
    does. Unless `a` is in `mixed`, index `i` of the result there is computed from index
    `i` of the operand alone, and in the same way for every `i`.
    """

    operand: Operand
    to: tuple[int | None, ...]
    mixed: frozenset[int] = frozenset()

    def kept(self, axis: int) -> int | None:
        return None if axis in self.mixed else self.to[axis]


@dataclass(frozen=True)
class Axes:
    """The routes into one result. An operand without one is mixed along every axis.

    Where a call returns several tensors, this holds for each.
    """

    rank: int | None
    routes: tuple[Route, ...] = ()
    broadcasts: bool = True  # an operand's axis of size 1 serves every index
    measured: tuple[Operand, ...] = ()  # read only for their dtype, rank or other sizes


@dataclass(frozen=True)
class Reshaped:
    """The operand's elements keep their order; `regrouped` follows an axis.

    Any other operand gives only sizes.
    """

    operand: Operand


# A tuple describes the parts of a result that is one.
Outcome = Axes | Reshaped | tuple["Outcome", ...]
# It is called as the op is, with an `Operand` in place of each tensor.
AxisRule = Callable[..., Outcome]


def position(axis: Any, rank: int) -> int:
    """`axis` counted from the front. One that is computed at run time is unknown."""
    if not isinstance(axis, int):
        raise Undecided
    return axis % max(rank, 1)


def aligned(x: Operand, first: int = 0, mixed: Iterable[int] = ()) -> Route:
    """The axes of `x` keep their order, from the result's axis `first` on."""
    return Route(x, tuple(range(first, first + x.rank)), frozenset(mixed))


def operands_in(*values: Any) -> list[Operand]:
    found: list[Any] = []
    fx.node.map_aggregate(values, found.append)
    return [value for value in found if isinstance(value, Operand)]


def regrouped(
    before: Shape, after: Shape, axis: int, outer: Dim, size: Dim
) -> tuple[int, Dim] | None:
    """Where a reshape puts one factor of an axis; None if it can't be seen to survive.

    `before[axis]` is `outer * size * inner`, with `outer` varying slowest. The answer
    is the axis of `after` that holds `size` whole, and the `outer` that it has there.
    """
    outside = dims.mul(dims.product(before[:axis]), outer)
    for index, dim in enumerate(after):
        left = dims.exact_quotient(outside, dims.product(after[:index]))
        if left is not None and dims.exact_quotient(dim, dims.mul(left, size)):
            return index, left
    return None
