"""Takes one item's share of a constant that was expanded to the exported batch."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.batching.places import Place
from onnx2fx.compare import Tolerance
from onnx2fx.ir import dims
from onnx2fx.ir.axes import axes_of
from onnx2fx.ir.axes.general import listed
from onnx2fx.ir.axes.routes import Axes, Reshaped, Undecided, regrouped
from onnx2fx.ir.builder import active
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.values import Tensor, constant
from onnx2fx.reader.stored import Stored

Share = tuple[fx.Node, Place]

# The position of the first size among each call's arguments.
_SIZES_FROM = {"zeros": 0, "ones": 0, "full": 0, "expand": 1, "reshape": 1, "repeat": 1}
# An exporter that computes equal rows may round each another way.
_ROUNDING = Tolerance(1e-6)


class _ItemsDiffer(Exception):
    """The value isn't known to be the same for every item."""


class Shrinker:
    """Repeats the calls that made a value, as they would be for a batch of 1."""

    def __init__(self, count: int) -> None:
        self.count = count  # the exported batch size
        self.made: dict[fx.Graph, dict[Share, fx.Node]] = {}
        self.rows: dict[tuple[Stored, Place], Stored] = {}

    def shrink(self, value: Tensor, place: Place) -> Tensor | None:
        made = self.made.setdefault(active().graph, {})
        pending = [(value.node, place)]
        try:
            while pending:
                if pending[-1] in made:
                    pending.pop()
                    continue
                args, operands = self._plan(*pending[-1])
                if missing := [share for share in operands if share not in made]:
                    pending += missing
                else:
                    new = {share[0]: made[share] for share in operands}
                    made[pending[-1]] = self._copy(*pending[-1], args, new)
        except (_ItemsDiffer, Undecided):
            return None
        return Tensor(made[value.node, place])

    def _plan(self, node: fx.Node, place: Place) -> tuple[Any, list[Share]]:
        """The call's arguments for one item, and the operands that must shrink too."""
        name, shape = op_name(node), info(node).shape
        if shape is None or not isinstance(shape[place.axis], int):
            raise Undecided
        if stored(node):
            return (), []
        outcome = axes_of(node)
        if isinstance(outcome, Reshaped):
            x = outcome.operand
            found = regrouped(shape, x.shape, place.axis, place.outer, self.count)
            if found is None:
                raise _ItemsDiffer
            return self._resized(node, place), [(x.node, Place(*found))]
        if not isinstance(outcome, Axes) or notes(node).random:
            raise _ItemsDiffer
        if (
            name == "repeat"
            and place.outer == 1
            and listed(node.args[1:])[place.axis] != 1
        ):
            return self._resized(node, place), []
        operands = []
        for route in outcome.routes:
            if place.axis in route.to:
                axis = route.to.index(place.axis)
                if route.kept(axis) is None:
                    raise _ItemsDiffer
                if route.operand.shape[axis] != 1:
                    operands.append((route.operand.node, Place(axis, place.outer)))
        if not operands and name not in _SIZES_FROM:
            raise _ItemsDiffer
        return self._resized(node, place), operands

    def _resized(self, node: fx.Node, place: Place) -> tuple[Any, ...]:
        if (first := _SIZES_FROM.get(name := op_name(node))) is None:
            return node.args
        sizes = list(listed(node.args[:1] if name == "full" else node.args[first:]))
        size = sizes[place.axis] if len(sizes) == info(node).rank else None
        if not isinstance(size, int) or (size > 1 and size % self.count):
            raise _ItemsDiffer
        sizes[place.axis] = size // self.count if size > 1 else size
        if name == "full":
            return (tuple(sizes), *node.args[1:])
        return (*node.args[:first], *sizes)

    def _copy(
        self, node: fx.Node, place: Place, args: Any, new: dict[fx.Node, fx.Node]
    ) -> fx.Node:
        if data := stored(node):
            if (data, place) not in self.rows:
                self.rows[data, place] = self._first_row(data, place)
            return constant(self.rows[data, place]).node
        shape = list(info(node).shape or ())
        shape[place.axis] = dims.floordiv(shape[place.axis], self.count)
        known = replace(info(node), shape=tuple(shape))
        args, kwargs = fx.map_arg((args, node.kwargs), lambda n: new.get(n, n))
        if op_name(node) == "expand" and info(args[0]).shape == known.shape:
            operand: fx.Node = args[0]
            return operand
        copy = active().add(node.op, node.target, args, kwargs, known)
        notes(copy).origin = notes(node).origin
        return copy

    def _first_row(self, data: Stored, place: Place) -> Stored:
        axis, shape = place.axis, list(data.shape)
        shape[axis] //= self.count

        def rows(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
            assert isinstance(place.outer, int)  # it divides a stored size
            parts = torch.unflatten(tensor, axis, (place.outer, self.count, -1))
            return parts.unbind(axis + 1)

        first, *others = rows(data.read())
        if not all(_ROUNDING.compare(other, first).ok for other in others):
            raise _ItemsDiffer

        def repeated(row: torch.Tensor, *_: object) -> list[torch.Tensor]:
            return [torch.stack([row.reshape(first.shape)] * self.count, axis + 1)]

        what = "one of several nearly equal rows"
        return data.computed(
            what,
            lambda t: rows(t)[0].reshape(shape),
            shape,
            data.dtype,
            inverse=repeated,
        )
