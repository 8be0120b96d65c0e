"""The arguments with which a call does the same to operands in another layout.

An order is what `permute` takes: axis `i` of the new operand is `order[i]` of the old.
"""

from collections.abc import Callable, KeysView
from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx2fx.ir.axes import axes_of, general, indexing, layers
from onnx2fx.ir.axes.general import Along
from onnx2fx.ir.axes.routes import Axes, Operand, Undecided, position
from onnx2fx.ir.axes.table import LAYERS
from onnx2fx.ir.nodes import info, layer
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import op_of

Order = tuple[int, ...]
_ALL = slice(None)


@dataclass
class Arguments:
    args: list[Any]
    kwargs: dict[str, Any]

    def get(self, index: int, name: str, default: Any = None) -> Any:
        given = index < len(self.args)
        return self.args[index] if given else self.kwargs.get(name, default)

    def set(self, index: int, name: str, value: Any) -> None:
        if index < len(self.args):
            self.args[index] = value
        else:
            self.kwargs[name] = value


# It edits the arguments, or raises `Undecided` if it can't for this order.
Turn = Callable[[Arguments, Order], None]


@dataclass(frozen=True)
class Turnable:
    """A call that takes its operands in any layout, and gives its result in that."""

    node: fx.Node
    turn: Turn
    rank: int
    operands: KeysView[fx.Node]  # that turn; their axes line up at the end
    left: Order  # the axes that its result still has

    def arguments(self, order: Order) -> Arguments:
        arguments = Arguments(list(self.node.args), dict(self.node.kwargs))
        self.turn(arguments, order)
        return arguments

    def result_order(self, order: Order) -> Order:
        return tuple(self.left.index(axis) for axis in order if axis in self.left)


def turnable(node: fx.Node) -> Turnable | None:
    """None if the call needs its operands' axes just where they are."""
    called = layer(node)
    rule = LAYERS.get(called.cls) if called else op_of(node).axes
    turn = _along(rule) if isinstance(rule, Along) else _TURNS.get(rule)
    results = info(node).parts or (info(node),)
    if turn is None or notes(node).random or not all(r.is_tensor for r in results):
        return None
    try:
        axes = axes_of(node)
        if not isinstance(axes, Axes) or not axes.routes:
            return None
        routes = axes.routes[:1] if rule is layers.scaled else axes.routes
        widest = max(routes, key=lambda route: route.operand.rank)
        left = tuple(axis for axis, to in enumerate(widest.to) if to is not None)
        operands = dict.fromkeys(route.operand.node for route in routes).keys()
        found = Turnable(node, turn, widest.operand.rank, operands, left)
        found.arguments(tuple(range(found.rank)))
    except Undecided:
        return None
    plain = all(info(x).is_tensor for x in operands)
    return found if plain and all(r.rank == len(left) for r in results) else None


def _moved(axes: Any, order: Order) -> Any:
    if isinstance(axes, tuple | list):
        return tuple(_moved(axis, order) for axis in axes)
    return order.index(position(axes, len(order)))


def _pointwise(call: Arguments, order: Order) -> None:
    pass


def _along(rule: Along) -> Turn:
    def turn(call: Arguments, order: Order) -> None:
        axes = call.get(rule.index, rule.name, rule.default)
        call.set(rule.index, rule.name, _moved(axes or _none_listed(axes), order))

    return turn


def _none_listed(axes: Any) -> Any:
    """An empty list of axes stands for all of them in order, as None does."""
    return axes if isinstance(axes, int) else None


def _reduction(index: int) -> Turn:
    def turn(call: Arguments, order: Order) -> None:
        _along(Along(index))(call, order)
        if isinstance(axes := call.get(index, "dim"), tuple):
            call.set(index, "dim", tuple(sorted(axes)))

    return turn


def _flip(call: Arguments, order: Order) -> None:
    call.args[1:] = _moved(general.listed(call.args[1:]), order)


def _per_axis(call: Arguments, order: Order) -> None:
    """`expand` and `repeat` take a number for each axis."""
    numbers = general.listed(call.args[1:])
    if len(numbers) != len(order) or len(order) < 2:
        raise Undecided
    call.args[1:] = [numbers[axis] for axis in order]


def _pad(call: Arguments, order: Order) -> None:
    flat, rank = call.get(1, "pad"), len(order)
    if not isinstance(flat, tuple | list):
        raise Undecided
    pairs = [tuple(flat[i : i + 2]) or (0, 0) for i in range(0, 2 * rank, 2)]
    turned = [pairs[-1 - axis] for axis in reversed(order)]
    # A mode that copies elements takes all the axes but one or two, and three at most.
    copies = call.kwargs.get("mode", "constant") != "constant"
    while len(turned) > max(1, (rank - 2) * copies) and turned[-1] == (0, 0):
        turned.pop()
    if copies and len(turned) > min(3, rank - 1):
        raise Undecided
    call.set(1, "pad", tuple(amount for pair in turned for amount in pair))


def _listed_axes(index: int) -> Turn:
    """Other arguments have an item for each of `axes`, or else for every axis."""

    def turn(call: Arguments, order: Order) -> None:
        axes = call.get(index, "axes") or tuple(range(len(order)))
        call.set(index, "axes", _moved(axes, order))

    return turn


def _scaled(call: Arguments, order: Order) -> None:
    if call.kwargs.get("block_size"):
        raise Undecided
    others: list[fx.Node] = []
    fx.map_arg((call.args[1:], call.kwargs), others.append)
    if any(info(each).shape not in ((), (1,)) for each in others):
        axis = _moved(call.kwargs.pop("axis", 1), order)
        call.kwargs |= {} if axis == 1 else {"axis": axis}


def _index(call: Arguments, order: Order) -> None:
    x, key = call.args
    for item in key if isinstance(key, tuple) else (key,):
        number = info(item).shape == () and info(item).host if _is_node(item) else False
        if not (number or item is ... or type(item) in (int, slice)):
            raise Undecided
    placed = indexing.key_by_axis(Operand(x, info(x).shape), key)
    items = [placed[axis][1] for axis in order]
    while items[1:] and items[-1] == _ALL:
        items.pop()
    whole = next((i for i, item in enumerate(items) if item != _ALL), 0)
    if whole > 1 and len(items) == len(order):
        items[:whole] = [...]
    call.args[1] = tuple(items) if items[1:] else items[0]


def _is_node(value: Any) -> bool:
    return isinstance(value, fx.Node)


# By axis rule, so that an op which shares a rule needs no entry of its own.
_TURNS: dict[Any, Turn] = {
    general.pointwise: _pointwise,
    general.first_only: _pointwise,
    general.cast: _pointwise,
    general.cat: _along(Along(1, default=0)),
    general.unbind: _along(Along(1, default=0)),
    general.reduction_by_position: _reduction(1),
    general.reduction: _reduction(2),
    general.flip: _flip,
    general.expand: _per_axis,
    general.repeat: _per_axis,
    general.pad: _pad,
    layers.pad_axes: _listed_axes(2),
    layers.resize: _listed_axes(1),
    layers.scaled: _scaled,
    indexing.getitem: _index,
}
