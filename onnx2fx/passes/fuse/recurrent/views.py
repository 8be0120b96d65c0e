"""Follows a sequence through transposing, reversing, and picking one step."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.keys import ALL, Key
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import same_module
from onnx2fx.passes.pattern import arguments
from onnx2fx.passes.simplify.indexing import full_key, indexed
from onnx2fx.passes.simplify.views import axis_order, permuted

_MAX_STEPS = 16


@dataclass(frozen=True)
class View:
    source: fx.Node
    axes: tuple[int | None, ...]  # the source's axis at each place; None is a new one
    # Each other axis of the source, with its index. The last index is always -1.
    picks: frozenset[tuple[int, int]] = frozenset()
    flipped: frozenset[int] = frozenset()

    @classmethod
    def of(cls, source: fx.Node) -> "View":
        return cls(source, tuple(range(info(source).rank or 0)))

    @property
    def sizes(self) -> Shape:
        return info(self.source).shape or ()

    def after(self, node: fx.Node) -> "View | None":
        """What `node` makes of this view, which is its operand."""
        if order := axis_order(node):
            return self.permuted(*order)
        if op_name(node) == "flip" and len(node.args) == 2 and self.axes:
            return self.flip(node.args[1]) if isinstance(node.args[1], int) else None
        key = _key(node)
        return None if key is None else self._indexed(key)

    def permuted(self, *order: int) -> "View":
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def flip(self, place: int) -> "View":
        axis = self.axes[place]
        return self if axis is None else replace(self, flipped=self.flipped ^ {axis})

    def build(self, x: Tensor | None = None) -> Tensor:
        """The fewest calls that take this view of its source, or else of `x`."""
        x, picks = Tensor(self.source) if x is None else x, dict(self.picks)
        kept = [axis for axis in self.axes if axis is not None]
        x = indexed(x, [picks.get(a, ALL) for a in range(len(kept) + len(picks))])
        x = permuted(x, [sorted(kept).index(axis) for axis in kept])
        for axis in sorted(self.flipped):
            x = x.flip(kept.index(axis))
        return indexed(x, [None if axis is None else ALL for axis in self.axes])

    def _indexed(self, key: Key) -> "View | None":
        axes: list[int | None] = []
        rest, picks = list(self.axes), set(self.picks)
        for item in key:
            axis = None if item is None else rest.pop(0)
            if item in (None, ALL):
                axes.append(axis)
                continue
            size = 1 if axis is None else self.sizes[axis]
            if (index := _one_index(item, size)) is None:
                return None
            if axis is not None:
                index = -1 - index if axis in self.flipped else index
                if isinstance(size, int):
                    index = (index + 1) % size - 1
                picks.add((axis, index))
            axes += [None] * isinstance(item, slice)
        flipped = self.flipped.intersection(axes)
        return View(self.source, tuple(axes), frozenset(picks), flipped)


def view_behind(node: fx.Node, picking: bool = False) -> View:
    """`node` as a view of the tensor before all its transposing and reversing."""
    chain = [node]
    while len(chain) < _MAX_STEPS and same_module(last := chain[-1], node):
        if not (
            axis_order(last) or op_name(last) == "flip" or (picking and _key(last))
        ):
            break
        operand = last.all_input_nodes[0]
        chain.append(operand.all_input_nodes[0] if info(operand).parts else operand)
    view = View.of(chain.pop())
    for step in reversed(chain):
        view = view.after(step) or View.of(step)
    return view


def ends_of(source: fx.Node) -> dict[fx.Node, View]:
    """The views of `source` that anything but another view reads."""
    pending, ends = [(source, View.of(source))], {}
    while pending:
        node, view = pending.pop()
        for user in node.users:
            steps = list(user.users) if has(user, Trait.SPLIT) else [user]
            found = [(step, after) for step in steps if (after := view.after(step))]
            if len(found) == len(steps) and same_module(user, source):
                pending += found
            else:
                ends[node] = view
    return ends


def _key(node: fx.Node) -> Key | None:
    """As `full_key`, and for an item of a split into single positions."""
    if len(node.all_input_nodes) != 1:
        return None
    [split], index = node.all_input_nodes, node.args[-1]
    if op_name(node) != "getitem" or not has(split, Trait.SPLIT):
        return full_key(node)
    whole, axis = Tensor(split.all_input_nodes[0]), (arguments(split) or [None])[-1]
    if not (whole.rank and isinstance(axis, int) and isinstance(index, int)):
        return None
    key: Key = [ALL] * whole.rank
    if op_name(split) == "unbind":
        key[axis] = index
    elif all(part.shape and part.shape[axis] == 1 for part in info(split).parts or ()):
        key[axis] = slice(index, index + 1 or None)
    return key if key[axis] != ALL and info(split).parts else None


def _one_index(item: Any, size: Dim) -> int | None:
    """The one position that `item` takes of an axis that isn't empty."""
    if isinstance(item, int):
        return item if not isinstance(size, int) or -size <= item < size else None
    if isinstance(size, int):
        return range(size)[item][0] if len(range(size)[item]) == 1 else None
    return item.start or 0 if item in (slice(None, 1), slice(-1, None)) else None
