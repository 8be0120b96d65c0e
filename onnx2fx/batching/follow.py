"""Follows the batch from a graph's inputs to its outputs, and stops where items mix."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from onnx2fx.batching.calls import MIXES, check_shared, through
from onnx2fx.batching.counting import through_counting
from onnx2fx.batching.places import (
    BatchError,
    KnownSizes,
    Place,
    State,
    Taint,
    Unclear,
    origin,
)
from onnx2fx.ir import containers, control, dims
from onnx2fx.ir.axes import axes_of, with_operands
from onnx2fx.ir.axes.indexing import key_by_axis
from onnx2fx.ir.axes.routes import Axes, Undecided, position
from onnx2fx.ir.nodes import bodies, info, op_name, placeholders, results
from onnx2fx.ops.custom import CustomOp

# Calls that make or grow a tensor by sizes, and whose values don't depend on those.
_GROW = frozenset("expand repeat zeros ones empty full new_zeros new_ones".split())
# Other calls whose values don't depend on the sizes that they are given.
_SHAPED = frozenset(
    "reshape view unflatten shapes.reshape_keeping affine_grid sequences.stack_trips "
    "resize.resize indexing.wrap_negative slicing.from_start".split()
)
_RANDOM = frozenset("rand randn rand_like randn_like bernoulli multinomial".split())
_STACK = ("stack", "sequences.stack_trips")
_REPACK = (list, operator.concat, containers.present, containers.absent)


class Follower:
    def __init__(self, sizes: KnownSizes) -> None:
        self.sizes = sizes
        self.states: dict[fx.Node, State] = {}
        self.warnings: list[str] = []
        # While a loop is worked out, a value may seem shared that has the batch.
        self.settled = True
        self.item_loops: set[fx.Node] = set()  # those with one trip for each item

    def follow(self, graph: fx.Graph, batched: Sequence[int]) -> None:
        """Fills `states`. Raises a `BatchError` at the first call that mixes items."""
        count = len(placeholders(graph))
        inputs = [Place(0) if index in batched else None for index in range(count)]
        outputs = zip(results(graph), self._graph(graph, inputs), strict=True)
        for node, state in outputs:
            _check_output(node, state)

    def _graph(self, graph: fx.Graph, inputs: Sequence[State]) -> list[State]:
        self.states.update(zip(placeholders(graph), inputs, strict=True))
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                try:
                    self.states[node] = self._node(node)
                except Undecided:
                    reason = "has a shape or an axis that isn't known until it runs"
                    raise Unclear(reason, node) from None
        return self._states(results(graph))

    def _states(self, values: Any) -> list[State]:
        return [self.states[v] if isinstance(v, fx.Node) else None for v in values]

    def _node(self, node: fx.Node) -> State:
        name = op_name(node)
        if node.target is control.branch:
            return self._branch(node)
        if node.target is control.loop:
            return self._loop(node)
        if isinstance(node.target, CustomOp):
            return self._custom(node)
        if name in _RANDOM:
            raise BatchError("draws random numbers", node)
        given = {
            n: s for n in node.all_input_nodes if any(_leaves(s := self.states[n]))
        }
        if not given:
            return None
        first = node.all_input_nodes[0]
        if any(self.item_loops & {*each.all_input_nodes} for each in given):
            return self._stacked(node, given.get(first))
        if name == "getitem" and not (info(first).is_tensor or info(first).host):
            return self._item(node, given)
        if node.target in _REPACK or name == "sequences.without_item":
            parts = [n for n in node.all_input_nodes if n in given or not info(n).host]
            return self._joined(node, [(n, self.states[n]) for n in parts])
        if name in ("dim", "is_not", "builtins.len"):
            return None
        if name in ("size", "numel", "builtins.getattr"):
            return self._size(node, given.get(first))
        flat = {
            n: self._joined(node, [(n, s) for s in _leaves(given[n])]) for n in given
        }
        return self._call(node, flat)

    def _item(self, node: fx.Node, given: dict[fx.Node, State]) -> State:
        whole, key = node.all_input_nodes[0], node.args[1]
        if given.keys() != {whole}:
            raise BatchError("picks by the size of the batch", node)
        state = given[whole]
        return (
            state[key] if isinstance(state, tuple) and isinstance(key, int) else state
        )

    def _size(self, node: fx.Node, state: State) -> State:
        if not isinstance(state, Place):
            return state
        if op_name(node) == "size" and isinstance(axis := node.args[-1], int):
            [x, _], _ = with_operands(node, self.sizes.shape)
            if (axis if axis >= 0 else position(axis, x.rank)) != state.axis:
                return None
        return Taint.SIZE

    def _call(self, node: fx.Node, given: dict[fx.Node, State]) -> State:
        name = op_name(node)
        places = {n: state for n, state in given.items() if isinstance(state, Place)}
        taints = {n: state for n, state in given.items() if isinstance(state, Taint)}
        if set(taints.values()) - {Taint.SIZE}:
            return self._in_item_loop(node, places, taints)
        values = [n for n in taints if not _gives_size(node, n)]
        if taints and not places:
            return Taint.SIZE if values else self._made(node)
        if values:
            raise BatchError("computes with the size of the batch", node)
        if name == "getitem" and _is_template(node, places, self.sizes):
            return None
        outcome = axes_of(node, self.sizes.shape)
        if outcome is None:
            raise BatchError("isn't known to keep the items of a batch apart", node)
        if isinstance(outcome, Axes) and self.sizes.shape(node) is None:
            self._note_rank(node, outcome.rank)
        counts = any(place.stride for place in places.values())
        state = (through_counting if counts else through)(
            node, outcome, places, self.sizes
        )
        if self.settled:
            check_shared(node, outcome, state, places)
        if taints and state is None:
            return self._made(node)
        if name in _GROW and len(self.sizes.batch_axes(self.sizes.shape(node))) > 1:
            raise BatchError("computes with the size of the batch", node)
        return state

    def _note_rank(self, node: fx.Node, rank: int | None) -> None:
        if rank is not None and info(node).is_tensor:
            self.sizes.shapes[node] = tuple(dims.fresh() for _ in range(rank))

    def _made(self, node: fx.Node) -> State:
        """A tensor that is made from shared values, to a size that holds the batch."""
        name, shape = op_name(node), self.sizes.shape(node)
        if name not in _GROW and name != "arange":
            return Taint.SIZE
        axes = self.sizes.batch_axes(shape)
        if not axes and dims.static(shape) is None:
            raise Undecided
        if shape is None or not axes:
            return None
        each = self.sizes.per_item(shape[axes[0]])
        if len(axes) > 1 or not each or self.sizes.has_batch(each):
            return Taint.SIZE
        return Place(axes[0], stride=each if name == "arange" else 0)

    def _in_item_loop(
        self, node: fx.Node, places: dict[fx.Node, Place], taints: dict[fx.Node, Taint]
    ) -> State:
        """In a loop over the items, a trip may read its own item and no other."""
        kinds, name = set(taints.values()), op_name(node)
        args, _ = with_operands(node, self.sizes.shape)
        if kinds == {Taint.TRIP} and name == "getitem" and len(places) == 1:
            picked = [a for a, key in key_by_axis(*args) if key in list(taints)]
            if [Place(axis) for axis in picked if axis is not None] == [
                places.get(args[0].node)
            ]:
                return Taint.ITEM
        if kinds == {Taint.ITEM} and not places:
            return Taint.ITEM
        raise BatchError(MIXES, node)

    def _stacked(self, node: fx.Node, state: State) -> Place:
        """A use of what a loop over the items gathered."""
        if op_name(node) not in _STACK or state is not Taint.ITEM:
            raise BatchError(MIXES, node)
        (items, *_), kwargs = with_operands(node, self.sizes.shape)
        dim = kwargs.get("dim", 0)
        return Place(dim if dim >= 0 else position(dim, items.rank + 1))

    def _custom(self, node: fx.Node) -> State:
        """A plugin's function has no rule, so the trial alone can judge it."""
        found = [s for n in node.all_input_nodes for s in _leaves(self.states[n]) if s]
        if not found:
            return None
        if not all(isinstance(s, Place) and not s.stride for s in found):
            raise BatchError("computes with the size of the batch", node)
        self.warnings.append(
            f"--free-batch can't see into {origin(node)}: only a trial on a few items "
            "shows that it keeps them apart"
        )
        return found[0]

    def _branch(self, node: fx.Node) -> State:
        condition, *captured = node.args
        if any(self._states([condition])):
            raise BatchError("takes one branch for the whole batch", node)
        sides = [
            zip(results(body), self._graph(body, self._states(outer)), strict=True)
            for body, outer in zip(bodies(node), captured, strict=True)
        ]
        return tuple(self._joined(node, pair) for pair in zip(*sides, strict=True))

    def _loop(self, node: fx.Node) -> State:
        trips, conditional, initial, _, _, captured = control.For.of(node)
        [body], carried, count = bodies(node), self._states(initial), len(initial)
        [length] = self._states([trips])
        over_items = bool(length) and self.sizes.integer(trips) == self.sizes.batch
        trip = Taint.TRIP if over_items and not conditional else None
        enclosing, self.settled = self.settled, False
        while True:
            if (length and not trip) or (conditional and carried[0]):
                raise BatchError("runs the same trips for the whole batch", node)
            ends = self._graph(body, [trip, *carried, *self._states(captured)])
            starts = zip(initial, carried, strict=True)
            pairs = zip(starts, zip(results(body), ends, strict=True), strict=False)
            joined = [self._joined(node, pair) for pair in pairs]
            if trip and (any(joined) or set(ends[count:]) - {None, Taint.ITEM}):
                raise BatchError(MIXES, node)
            if joined == carried:
                if self.settled == enclosing:
                    break
                self.settled = enclosing
            carried = joined
        if trip:
            self.item_loops.add(node)
            return (*[Taint.SIZE] * count, *[Taint.ITEM] * len(ends[count:]))
        return (*carried, *ends[count:])

    def _joined(self, node: fx.Node, values: Sequence[tuple[Any, State]]) -> State:
        """The state of a value that may be any of these."""
        states = {state for _, state in values} - {None}
        if len(states) > 1:
            raise Unclear("has the batch in different places", node)
        state = next(iter(states), None)
        for value, own in values if self.settled else ():
            if isinstance(state, Place) and own is None and _holds_tensor(value):
                shape = self.sizes.shape(value)
                if shape is None:
                    raise Undecided
                if state.stride or shape[state.axis : state.axis + 1] != (1,):
                    raise Unclear("has a value that fits only one batch size", node)
        return state


def _leaves(state: State) -> Iterator[State]:
    if isinstance(state, tuple):
        for part in state:
            yield from _leaves(part)
    else:
        yield state


def _gives_size(node: fx.Node, operand: fx.Node) -> bool:
    """Whether `operand` only says how large the result is."""
    name = op_name(node)
    if not info(operand).host:
        return False
    if name == "full":
        return operand is not node.args[1]
    return name in _GROW | _SHAPED or (name == "arange" and len(node.args) == 1)


def _is_template(
    node: fx.Node, places: dict[fx.Node, Place], sizes: KnownSizes
) -> bool:
    """Whether this is the `x[:1]` of `ones_like(x[:1])`, whose values go unread."""
    if {op_name(user) for user in node.users} - {"ones_like", "zeros_like"}:
        return False
    (x, key), _ = with_operands(node, sizes.shape)
    taken = [axis for axis, item in key_by_axis(x, key) if item == slice(1)]
    return places.keys() == {x.node} and places[x.node].axis in taken


def _holds_tensor(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return False
    failed = any(
        node.target is control.fail for node in [value, *value.all_input_nodes]
    )
    return not (failed or containers.is_vacant(value))


def _check_output(node: fx.Node, state: State) -> None:
    if isinstance(state, Place) and state.stride:
        raise BatchError("depends on where an item lies in the batch", node)
    if isinstance(state, Place) and state.outer != 1:
        raise BatchError("interleaves the items of a batch in an output", node)
    if not isinstance(state, Place) and state is not None:
        raise BatchError("computes with the size of the batch", node)
