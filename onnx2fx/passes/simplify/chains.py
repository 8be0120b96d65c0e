"""Writes a chain of reshapes, permutes and new or dropped axes in the fewest steps.

It writes no size of its own: those of the chain's last reshape serve, so the result
takes every input that the chain took.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.axes import axes_of
from onnx2fx.ir.axes.routes import Axes, Undecided
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, names_with
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import module_of, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall, arguments
from onnx2fx.passes.simplify.views import (
    Picks,
    all_axes,
    axis_order,
    is_reshape,
    viewed,
)

RULES = Rules()

_LONGEST = 8
# How many calls it takes, and how to add them.
Spelling = tuple[int, Callable[[], Tensor]]


@RULES.add(lambda: AnyCall(names_with(Trait.RESHAPE | Trait.PERMUTE | Trait.INDEX)))
def shorten(root: Tensor) -> Tensor | None:
    chain = _chain(root.node)
    for start in range(len(chain) - 1):
        steps = chain[start:]
        shorter = [way for way in _spellings(steps) if way[0] < len(steps)]
        if shorter:
            return min(shorter, key=lambda way: way[0])[1]()
    return None


def absorbs(user: fx.Node, shape: Shape | None, picks: Picks) -> bool:
    """Whether `shorten` drops this view of a tensor, if `user` comes after it."""
    if shape is None or not _is_view(user) or not _keeps_order(shape, picks):
        return False
    own = picks_of(user)
    if own is None:
        return sizes_of(user) is not None
    return _steps(len(shape), _composed(picks, own)) < 2


def is_absorbed(source: fx.Node, picks: Picks) -> bool:
    """Whether `shorten` makes one step of `source` and this view of it."""
    if not _is_view(source):
        return False
    if (own := picks_of(source)) is not None:
        rank = info(source.all_input_nodes[0]).rank or 0
        return _steps(rank, _composed(own, picks)) < 2
    sizes = sizes_of(source)
    return sizes is not None and _keeps_order(sizes, picks)


def picks_of(node: fx.Node) -> Picks | None:
    """For a view that only moves, adds and drops axes: which its result has."""
    if not _is_view(node):
        return None
    try:
        axes = axes_of(node)
    except Undecided:
        return None
    if not isinstance(axes, Axes):
        return None
    to = axes.routes[0].to
    return tuple(to.index(a) if a in to else None for a in range(axes.rank or 0))


def _is_view(node: fx.Node) -> bool:
    if not (is_reshape(node) or axis_order(node)) or notes(node).keeps_layout:
        return False
    return all(info(n).shape is not None for n in (node, node.all_input_nodes[0]))


def _chain(last: fx.Node) -> list[fx.Node]:
    """The views that end in `last`, and that nothing else needs."""
    chain, node = list[fx.Node](), last
    while _is_view(node) and module_of(node) == module_of(last):
        if len(chain) == _LONGEST or (chain and len(node.users) > 1):
            break
        chain.append(node)
        node = node.all_input_nodes[0]
    return chain[::-1]


def _composed(first: Picks, second: Picks) -> Picks:
    return tuple(None if axis is None else first[axis] for axis in second)


def _steps(rank: int, picks: Picks) -> int:
    """How many calls `viewed` adds."""
    kept = [axis for axis in picks if axis is not None]
    return (len(kept) < rank) + (kept != sorted(kept)) + (None in picks)


def _keeps_order(shape: Sequence[Any], picks: Picks) -> bool:
    """Whether this view is sure to leave the elements in their order."""
    long = [axis for axis in picks if axis is not None and shape[axis] != 1]
    return long == sorted(long) and not _moves_chance_one(shape, picks)


def _moves_chance_one(shape: Sequence[Any], picks: Picks) -> bool:
    """Whether it moves an axis that may be longer in another block, or for another
    batch or number of classes. Those of an image pooled to one pixel never are."""
    kept = [axis for axis in picks if axis is not None]
    pooled = len(shape) > 3 and sum(size != 1 for size in shape[1:]) == 1
    return any(
        shape[axis] == 1
        and not (pooled and axis)
        and set(kept[:place]) != {other for other in kept if other < axis}
        for place, axis in enumerate(kept)
    )


def sizes_of(node: fx.Node) -> tuple[Any, ...] | None:
    """The sizes that a `reshape` is given, if they are listed."""
    args = arguments(node) if op_name(node) == "reshape" else None
    return args[1] if args and isinstance(args[1], tuple) else None


def _spellings(steps: list[fx.Node]) -> Iterator[Spelling]:
    x = Tensor(steps[0].all_input_nodes[0])
    # The source and each reshape, with the axes that are then taken from it.
    runs: dict[fx.Node, Picks] = {x.node: all_axes(x.node)}
    last = x.node
    for step in steps:
        if (own := picks_of(step)) is None:
            last, runs[step] = step, all_axes(step)
        else:
            runs[last] = _composed(runs[last], own)
    if last is x.node:
        yield _steps(x.rank or 0, runs[last]), lambda: viewed(x, runs[last])
    elif found := _factors(runs):
        yield from _regrouping(x, *found, last, runs[last])


@dataclass(eq=False)
class _Factor:
    """Part of an axis, which no step takes apart. None has the size 1."""

    size: Dim


Groups = list[list[_Factor]]  # for each axis, slowest first


def _factors(runs: dict[fx.Node, Picks]) -> tuple[Groups, Groups] | None:
    """The axes before and after a chain; None if they can't be followed."""
    source = next(iter(runs))
    first = [[_Factor(size)] * (size != 1) for size in info(source).shape or ()]
    groups = first
    # An axis of size 1 that neither end of the chain has is an exporter's spare one.
    ends = source, next(reversed(runs))
    by_chance = any(1 in (info(node).shape or ())[1:] for node in ends)
    by_chance |= bool(module_of(ends[1]))  # there its author wrote each axis
    for node, picks in runs.items():
        shape = info(node).shape or ()
        if 0 in shape or (by_chance and _moves_chance_one(shape, picks)):
            return None
        reshaped = _regrouped(_flat(groups), shape, first)
        if not reshaped or any(g for a, g in enumerate(reshaped) if a not in picks):
            return None
        groups = [[] if axis is None else reshaped[axis] for axis in picks]
    return first, groups


def _regrouped(pending: list[_Factor], shape: Shape, first: Groups) -> Groups | None:
    """Deal factors out to the axes. One that must be split is so in `first` too."""
    groups: Groups = []
    for size in shape:
        groups.append([])
        while size != 1:
            if not pending:
                return None
            factor = pending.pop(0)
            if (rest := dims.exact_quotient(size, factor.size)) is None:
                if (inner := dims.exact_quotient(factor.size, size)) is None:
                    return None
                pending.insert(0, _Factor(inner))
                factor.size, rest = size, 1
                home = next(group for group in first if factor in group)
                home.insert(home.index(factor) + 1, pending[0])
            groups[-1].append(factor)
            size = rest
    return None if pending else groups


def _flat(groups: Groups) -> list[_Factor]:
    return [factor for group in groups for factor in group]


def _arrangement(groups: Groups, wanted: list[_Factor]) -> Picks | None:
    """The order of the axes that gives `wanted`. Those of size 1 stay in place."""
    long = [axis for axis, group in enumerate(groups) if group]
    moved = iter(sorted(long, key=lambda axis: wanted.index(groups[axis][0])))
    order = [next(moved) if group else axis for axis, group in enumerate(groups)]
    return tuple(order) if _flat([groups[a] for a in order]) == wanted else None


def _regrouping(
    x: Tensor, before: Groups, after: Groups, last: fx.Node, picks: Picks
) -> Iterator[Spelling]:
    """`picks` takes the result's axes from those of `last`."""
    moved = _arrangement(before, _flat(after))
    if moved is not None and [before[a or 0] for a in moved] == after:
        yield _steps(len(before), moved), lambda: viewed(x, moved)
    given = sizes_of(last)
    if given is None or any(s != 1 for a, s in enumerate(given) if a not in picks):
        return
    sizes = [1 if axis is None else wrap(given[axis]) for axis in picks]

    def reshaped(y: Tensor, order: Sequence[Any]) -> Tensor:
        shape = [dims.product(f.size for f in after[axis]) for axis in order]
        result = y.reshape(*[sizes[axis] for axis in order] or [()]).typed(shape=shape)
        # The input checks look for it under the ONNX node whose sizes it has.
        notes(result.node).origin = notes(last).origin
        return result

    if moved is not None:
        count = _steps(len(before), moved) + 1
        yield count, lambda: reshaped(viewed(x, moved), range(len(after)))
    if (order := _arrangement(after, _flat(before))) is not None:
        back = tuple(map(order.index, range(len(order))))
        yield _steps(len(after), back) + 1, lambda: viewed(reshaped(x, order), back)
