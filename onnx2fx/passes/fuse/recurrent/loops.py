"""A loop that runs one cell along a sequence becomes a recurrent layer."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import (
    all_nodes,
    bodies,
    info,
    layer,
    op_name,
    placeholders,
    results,
)
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.recurrence import is_zero
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import Editor, before, substitute
from onnx2fx.passes.fuse.recurrent.runs import (
    LAYERS,
    Mask,
    Run,
    layer_of,
    states_given,
    time_at,
)
from onnx2fx.passes.fuse.selects import choices
from onnx2fx.passes.predicates import meet
from onnx2fx.passes.simplify.indexing import full_key, indexed
from onnx2fx.passes.simplify.views import is_reshape, permuted


@dataclass(frozen=True)
class _Steps:
    """A tensor from outside a loop, of which each trip takes one step."""

    whole: fx.Node
    axis: int

    def time_first(self) -> Tensor:
        x = Tensor(self.whole)
        others = [axis for axis in range(x.rank or 0) if axis != self.axis]
        return permuted(x, [self.axis, *others])


@dataclass
class _Recurrence:
    loop: fx.Node
    cell: Layer
    x: _Steps
    flags: _Steps | None
    repeats: bool  # see `Mask`
    slots: list[int]  # of the states, among the carried values


def fuse_loops(root: fx.Graph) -> bool:
    nodes = list(all_nodes(root))
    loops = [node for node in nodes if node.target is control.loop]
    with Editor(root).activate():
        found = [each for each in map(_recurrence, loops) if each]
    # A cell that is also called elsewhere stays, or its weights would train apart.
    left = Counter(map(layer, nodes)) - Counter(each.cell for each in found)
    layers: dict[Layer, Layer] = {}
    for each in reversed(found):
        if each.cell not in left and (whole := layer_of(each.cell)):
            with Editor(each.loop.graph).activate():
                _replace(each, layers.setdefault(each.cell, whole))
    return bool(layers)


def _recurrence(node: fx.Node) -> _Recurrence | None:
    loop, [body] = control.For.of(node), bodies(node)
    calls = [(n, c) for n in body.nodes if (c := layer(n)) and c.cls in LAYERS]
    if loop.conditional or loop.zipped or len(calls) != 1 or len(calls[0][0].args) < 2:
        return None
    [(step, cell)] = calls
    carried = placeholders(body)[1 : 1 + len(loop.initial)]
    states = states_given(step)
    x = _steps(step.all_input_nodes[0], node)
    if x is None or info(x.whole).rank != 3:
        return None
    if len(set(states).intersection(carried)) < len(states):
        return None
    slots = [carried.index(state) for state in states]
    updates = [_update(value, step) for value in results(body)]
    flags = updates[slots[0]][1]
    if any(update[0] is None or update[1] is not flags for update in updates):
        return None
    outputs = [each for slot, each in enumerate(updates) if slot not in slots]
    if [updates[slot][0] for slot in slots] != list(range(len(slots))):
        return None
    if any(position != 0 for position, _, _ in outputs):
        return None
    lists = [user for user in node.users if info(user).containers]
    if not all(
        _stacking_axis(user) is not None for each in lists for user in each.users
    ):
        return None
    if flags is None:
        return _Recurrence(node, cell, x, None, True, slots)

    def repeats(old: Any) -> bool:
        """Whether `old` is the last output so far, and zero before there is one."""
        slot = carried.index(old) if old in carried else None
        kept = slot is not None and updates[slot] == (0, flags, old)
        return kept and is_zero(loop.initial[slot or 0])

    olds = [old for _, _, old in outputs]
    held = all(map(repeats, olds))
    outer = control.captures(node, body)
    zeroed = len(slots) == len(carried) and all(is_zero(outer.get(o, o)) for o in olds)
    if [updates[slot][2] for slot in slots] != states or not (held or zeroed):
        return None
    steps = _mask(flags, step.all_input_nodes[0], node)
    return _Recurrence(node, cell, x, steps, held, slots) if steps else None


def _update(value: Any, step: fx.Node) -> tuple[int | None, Any, Any]:
    """Which new state `value` is, on what condition, and what it is otherwise."""
    for flags, new, old in choices(value):
        if (position := _position(new, step)) is not None:
            return position, flags, old
    return _position(value, step), None, None


def _position(value: Any, step: fx.Node) -> Any:
    if not info(step).parts:
        return 0 if value is step else None
    return value.args[1] if value in step.users else None


def _steps(item: fx.Node, loop: fx.Node) -> _Steps | None:
    """If `item` is `whole[trip]` along some axis, and the trips cover that axis."""
    key = [k for k in full_key(item) or () if k is not None]
    whole = (
        control.captures(loop, item.graph).get(item.all_input_nodes[0]) if key else None
    )
    axes = [axis for axis, k in enumerate(key) if k != ALL]
    trip = placeholders(item.graph)[0]
    if whole is None or len(axes) != 1 or item.all_input_nodes[1:] != [trip]:
        return None
    if isinstance(key[axes[0]], slice):
        return None
    trips = control.For.of(loop).trips
    count = info(trips).value if isinstance(trips, fx.Node) else trips
    covers = count != 0 and meet(count, Tensor(whole).dim_at(axes[0]))
    return _Steps(whole, axes[0]) if covers else None


def _mask(flags: fx.Node, x: fx.Node, loop: fx.Node) -> _Steps | None:
    """If there is one flag for each sequence at each step."""
    batch = Tensor(x).dim_at(0)
    if has(flags, Trait.EXPAND | Trait.REPEAT):
        wide, flags = flags, flags.all_input_nodes[0]
        if (info(wide).shape or ())[:1] != (info(flags).shape or ())[:1]:
            return None
    shape = info(flags).shape or ()
    if len(shape) != 2 or shape[1] != 1 or (shape[0] == 1) != (batch == 1):
        return None
    while is_reshape(flags):
        flags = flags.all_input_nodes[0]
    steps = _steps(flags, loop)
    sizes = [*(info(steps.whole).shape or ())] if steps else []
    if steps:
        del sizes[steps.axis]
    return steps if sizes in ([shape[0]], [shape[0], 1]) else None


def _stacking_axis(node: fx.Node) -> Any:
    stacks = op_name(node) in ("stack", "sequences.stack_trips")
    return node.kwargs.get("dim", 0) if stacks else None


def _replace(found: _Recurrence, called: Layer) -> None:
    starts, users = control.For.of(found.loop).initial, list(found.loop.users)
    with before(found.loop):
        mask = None
        if found.flags:
            flags = found.flags.time_first()
            flags = indexed(flags, [ALL, ALL, 0]) if flags.rank == 3 else flags
            mask = Mask(flags.node, found.repeats)
        states = [starts[slot] for slot in found.slots]
        given = [None if is_zero(s) else Tensor(s).unsqueeze(0) for s in states]
        y, finals = Run.add(called, found.x.time_first(), given, mask)
        values: dict[fx.Node, Tensor] = {}
        for user in users:
            slot: Any = user.args[1]
            if slot in found.slots:
                values[user] = finals[found.slots.index(slot)][0]
            elif not info(user).containers:
                values[user] = y[-1]
            for stack in user.users if info(user).containers else ():
                values[stack] = permuted(y, time_at(_stacking_axis(stack)))
    for old, new in values.items():
        substitute(old, new.node)
