"""What giving a region another layout would cost, and how it is done."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.ir.axes.routes import Undecided
from onnx2fx.ir.axes.turning import Order, turnable
from onnx2fx.ir.builder import active
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.notes import create, notes
from onnx2fx.ir.values import Tensor, constant
from onnx2fx.passes.edit import before, erase_unused, module_of
from onnx2fx.passes.layout.regions import Region, items_of
from onnx2fx.passes.relays import swap_operands
from onnx2fx.passes.simplify.chains import absorbs, is_absorbed
from onnx2fx.passes.simplify.views import (
    Picks,
    all_axes,
    axis_order,
    reads_size,
    viewed,
)
from onnx2fx.reader.stored import Stored

# A value that will exist, and the axes to take from it.
View = tuple[fx.Node, Picks]


class Border:
    """A region, with the permutes around it."""

    def __init__(self, region: Region, uses: Counter[Stored]) -> None:
        self.region, self.uses = region, uses
        # Described afresh, since a neighbour's new layout changes their operands.
        self.calls = {call.node: call for call in map(turnable, region.nodes) if call}
        self.makers = {v: call for n, call in self.calls.items() for v in items_of(n)}
        values = [*self.makers, *(v for c in self.calls.values() for v in c.operands)]
        self.permutes: dict[fx.Node, Order] = {}
        for value in dict.fromkeys(values):
            for node in () if stored(value) else (value, *value.users):
                order = axis_order(node)
                own = order and module_of(node) == region.module
                if order and own and len(order) == region.rank:
                    self.permutes[node] = order
        self.inside = {*self.calls, *self.makers, *self.permutes}

    def orders(self) -> list[Order]:
        """The layouts that would make one of the permutes needless, commonest first."""
        found = Counter(
            order if node.args[0] in self.makers else inverse(order)
            for node, order in self.permutes.items()
        )
        return [order for order, _ in found.most_common()]

    def outside(self, value: fx.Node) -> list[fx.Node]:
        return [user for user in value.users if user not in self.inside]


class Plan:
    def __init__(self, border: Border, order: Order) -> None:
        self.border, self.order = border, order
        self.calls = border.calls
        self.made: dict[View, fx.Node] = {}
        self.turned: dict[fx.Node, fx.Node] = {}

    def gain(self) -> tuple[int, int]:
        """How many views it saves, and how many zeros in the arguments of `F.pad`."""
        try:
            turned: dict[fx.Node, Any] = {
                node: (node.args, call.arguments(self.order).args)
                for node, call in self.calls.items()
            }
        except Undecided:
            return 0, 0
        pads = (turned[node] for node in turned if op_name(node) == "pad")
        zeros = sum(len(old[1]) - len(new[1]) for old, new in pads)
        needed = {view for view in self._views() if not self._is_free(view)}
        return len(self.border.permutes) - len(needed), zeros

    def _views(self) -> Iterator[View]:
        for node in self.calls:
            for operand in filter(_is_tensor, node.all_input_nodes):
                yield self._operand(node, operand)
        for value in (*self.border.makers, *self.border.permutes):
            users = [u for u in self.border.outside(value) if not reads_size(u)]
            view = self._view(value, all_axes(value))
            shape = self._type(view[0]).shape
            if not all(absorbs(user, shape, view[1]) for user in users):
                yield view

    def _is_free(self, view: View) -> bool:
        source, picks = view
        if picks == all_axes(source):
            return True
        if data := stored(source):
            alone = self.border.uses[data] == 1 and data.copy_of is None
            return data.foldable or (alone and data.may_change_layout)
        alone = len(source.users) == 1 and source not in self.border.makers
        own = module_of(source) == self.border.region.module
        return alone and own and is_absorbed(source, picks)

    def _operand(self, node: fx.Node, value: fx.Node) -> View:
        data, picks = stored(value), all_axes(value)
        if value in self.calls[node].operands and not (data and data.numel == 1):
            lined_up = (None,) * (len(self.order) - len(picks)) + picks
            picks = tuple(lined_up[axis] for axis in self.order)
            while picks[:1] == (None,):
                picks = picks[1:]
        return self._view(value, picks)

    def _view(self, value: fx.Node, picks: Picks) -> View:
        while order := self.border.permutes.get(value):
            value, picks = value.all_input_nodes[0], _through(order, picks)
        if maker := self.border.makers.get(value):
            picks = _through(inverse(maker.result_order(self.order)), picks)
        return value, picks

    def _type(self, node: fx.Node) -> Info:
        call = self.calls.get(node) or self.border.makers.get(node)
        return (
            _turned(info(node), call.result_order(self.order)) if call else info(node)
        )

    def carry_out(self) -> None:
        """Build the region anew: the input checks read the old nodes' types."""
        old = sorted(self.border.inside)
        swaps: defaultdict[fx.Node, dict[fx.Node, fx.Node]] = defaultdict(dict)
        for node in old:
            with before(node):
                if node not in self.border.permutes:
                    self._rebuild(node)
                for user in self.border.outside(node):
                    source, picks = view = self._view(node, all_axes(node))
                    if reads_size(user):
                        axis: Any = user.args[1]
                        user.args = self.turned.get(source, source), picks[axis]
                    else:
                        swaps[user][node] = self._make(view)
        for user, own in swaps.items():
            swap_operands(user, own)
        for node in old:
            same = info(node).is_tensor and self._view(node, all_axes(node))
            if same and (new := self.made.get(same)):
                notes(new).values += notes(node).values
                notes(new).name = notes(new).name or notes(node).name
        erase_unused(old)

    def _rebuild(self, node: fx.Node) -> None:
        args: Any = node.args, node.kwargs
        if call := self.calls.get(node):
            given = call.arguments(self.order)
            args = tuple(given.args), given.kwargs

        def operand(value: fx.Node) -> fx.Node:
            if call and _is_tensor(value):
                return self._make(self._operand(node, value))
            return self.turned.get(value, value)

        args, kwargs = fx.map_arg(args, operand)
        noted = notes(node).copy(type=self._type(node), values=())
        self.turned[node] = create(
            node.graph, node.op, node.target, args, dict(kwargs), noted
        )

    def _make(self, view: View) -> fx.Node:
        if view not in self.made:
            source, picks = view
            new = self.turned.get(source, source)
            if picks != all_axes(source):
                new = _folded(viewed(Tensor(new), picks).node, stored(source))
                if source.op == "placeholder" and not self.border.region.module:
                    notes(
                        new
                    ).origin = None  # in the first block, it would set it apart
            self.made[view] = new
        return self.made[view]


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def _through(order: Order, picks: Picks) -> Picks:
    return tuple(None if axis is None else order[axis] for axis in picks)


def _is_tensor(value: fx.Node) -> bool:
    return info(value).is_tensor


def _turned(known: Info, order: Order) -> Info:
    if known.parts is not None:
        return replace(known, parts=tuple(_turned(p, order) for p in known.parts))
    assert known.shape is not None
    return replace(known, shape=tuple(known.shape[axis] for axis in order))


def _folded(view: fx.Node, data: Stored | None) -> fx.Node:
    """A fixed tensor is stored as it is needed."""
    if not (data and data.foldable and (folded := active().folder.fold(view, {}))):
        return view
    erase_unused([view])
    return constant(folded).node
