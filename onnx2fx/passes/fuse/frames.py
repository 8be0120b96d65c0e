"""The same steps on each frame of a sequence become one run on all frames.

Keras unrolls `TimeDistributed` so: it takes the frames apart, and stacks the results.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.axes import axes_of
from onnx2fx.ir.axes.routes import Axes, Undecided
from onnx2fx.ir.builder import active
from onnx2fx.ir.info import Info
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import bodies, info, op_name, readers, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import Editor, before, substitute
from onnx2fx.passes.pattern import arguments
from onnx2fx.passes.simplify.indexing import full_key
from onnx2fx.passes.simplify.views import axis_order, permuted

_MIN_FRAMES = 3

Copies = tuple[fx.Node, ...]  # one call in each frame


class _Run:
    """What leads to a stack, back to the sequences whose frames it starts from."""

    def __init__(self, last: Copies) -> None:
        self.last = last
        self.operands: dict[
            Copies, dict[fx.Node, Copies]
        ] = {}  # by the first frame's node
        self.sources: dict[Copies, tuple[fx.Node, int]] = {}  # with their axis of time

    def trace(self, stack: fx.Node) -> bool:
        """Whether all frames take the same steps, and for this stack alone."""
        pending = [self.last]
        while pending:
            if (step := pending.pop()) in self.operands or step in self.sources:
                continue
            if source := _source(step):
                self.sources[step] = source
            elif (operands := _operands(step)) and _keeps_rows(step[0], operands):
                self.operands[step] = operands
                pending += operands.values()
            else:
                return False
        inside = {stack, *(node for step in self.operands for node in step)}
        shared = any(u not in inside for n in inside - {stack} for u in readers(n))
        return bool(self.operands) and not shared

    @property
    def takes_any_rank(self) -> bool:
        return all(_takes_any_rank(step[0], own) for step, own in self.operands.items())


def join_frames(graph: fx.Graph) -> None:
    rows: dict[fx.Node, Tensor] = {}  # each earlier result, before it was unflattened
    with Editor(graph).activate():
        for node in list(graph.nodes):
            frames, axis = (op_name(node) == "stack" and arguments(node)) or ((), 0)
            if isinstance(frames, fx.Node) or len(frames) < _MIN_FRAMES:
                continue
            if (run := _Run(tuple(frames))).trace(node):
                with before(node):
                    y = _joined(run, node, rows)
                    order = [0, *range(2, y.rank or 0)]
                    order.insert(Tensor(node).axis(axis), 1)
                    result = permuted(y, order)
                substitute(node, result.node)


def _joined(run: _Run, stack: fx.Node, rows: dict[fx.Node, Tensor]) -> Tensor:
    """The result as (batch, frames, ...). Most steps need the frames in the batch."""
    sources = {step: _batch_first(*source) for step, source in run.sources.items()}
    count, values = len(run.last), dict[Copies, fx.Node]()
    folds = not run.takes_any_rank or any(x in rows for x, _ in sources.values())
    for step, (x, order) in sources.items():
        if x in rows and order[:2] == [0, 1]:
            y = permuted(rows[x], [0, *(axis - 1 for axis in order[2:])])
        else:
            y = permuted(Tensor(x), order)
            y = y.flatten(0, 1) if folds else y
        values[step] = y.node
    for step in sorted(run.operands, key=lambda step: step[0]):
        given = {node: values[each] for node, each in run.operands[step].items()}
        batch, *others = info(step[0]).shape or ()
        first = [dims.mul(batch, count)] if folds else [batch, count]
        with before(stack, owner=step[0]):
            values[step] = _copy(step[0], given, (*first, *others))
    y = Tensor(values[run.last])
    if not folds:
        return y
    x, order = next(iter(sources.values()))
    batch, *others = info(run.last[0]).shape or ()
    # With -1 for the batch, a sequence of another length could pass for more of them.
    whole: Tensor = y.unflatten(0, (_batch_of(x, order[0]), count))
    rows[whole.typed(shape=(batch, count, *others)).node] = y
    return whole


def _batch_first(x: fx.Node, axis: int) -> tuple[fx.Node, list[int]]:
    """What `x` is a permutation of, and how to make (batch, frames, ...) of that."""
    order = [each for each in range(info(x).rank or 0) if each != axis]
    order.insert(1, axis)
    while inner := axis_order(x):
        x, order = x.all_input_nodes[0], [inner[each] for each in order]
    return x, order


def _batch_of(x: fx.Node, axis: int) -> Any:
    """It is read even if it is fixed, as the frames' own steps may take any."""
    if not isinstance(size := Tensor(x).size(axis), int):
        return size
    known = Info(torch.int64, (), host=True, value=dims.fresh())
    return Scalar(active().add("call_method", "size", (x, axis), known=known))


def _copy(node: fx.Node, given: dict[fx.Node, fx.Node], shape: Any) -> fx.Node:
    known = replace(info(node), shape=shape)
    if op_name(node) == "reshape":
        args = given[node.all_input_nodes[0]], -1, *shape[1:]
        return active().add("call_method", "reshape", args, known=known)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: given.get(n, n))
    new = active().add(node.op, node.target, args, kwargs, known)
    new.meta["notes"] = notes(node).copy(type=known, values=())
    return new


def _source(step: Copies) -> tuple[fx.Node, int] | None:
    """The tensor and the axis, if the step takes each of its frames in turn."""
    key = full_key(step[0]) or []
    axes = [axis for axis, item in enumerate(key) if item != ALL]
    if len(axes) != 1 or len(key) < 3:
        return None
    x, [axis] = step[0].all_input_nodes[0], axes
    in_turn = all(
        node.all_input_nodes == [x]
        and full_key(node) == [*key[:axis], index, *key[axis + 1 :]]
        for index, node in enumerate(step)
    )
    return (x, axis) if in_turn and Tensor(x).dim_at(axis) == len(step) else None


def _operands(step: Copies) -> dict[fx.Node, Copies] | None:
    """Those that differ between the frames, if nothing else does."""
    first = step[0]
    if not first.op.startswith("call") or bodies(first) or notes(first).random:
        return None
    form = _form(first)
    if any(_form(node) != form for node in step[1:]):
        return None
    columns = zip(*map(_tensors, step), strict=True)
    return {c[0]: c for c in columns if len({stored(n) or n for n in c}) > 1}


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [each for each in node.all_input_nodes if not info(each).host]


def _form(node: fx.Node) -> Any:
    slots = {each: slot for slot, each in enumerate(_tensors(node))}
    given = fx.map_arg((node.args, node.kwargs), lambda n: [slots.get(n, n)])
    settings = None if op_name(node) == "reshape" else given  # its shape says all
    return node.op, node.target, notes(node).member, info(node), settings


def _keeps_rows(node: fx.Node, operands: dict[fx.Node, Copies]) -> bool:
    """Whether each row of the result comes from that row of the frames alone."""
    batch, *others = info(node).shape or [None]
    if not others or any((info(x).shape or ())[:1] != (batch,) for x in operands):
        return False
    try:
        axes = axes_of(node)
    except Undecided:
        return False
    if op_name(node) == "reshape":
        return all(isinstance(size, int) and size for size in others)
    if not isinstance(axes, Axes) or has(node, Trait.EXPAND | Trait.REPEAT):
        return False
    if op_name(node) == "getitem" and (full_key(node) or [None])[0] != ALL:
        return False
    kept = {r.operand.node for r in axes.routes if r.to and r.kept(0) == 0}
    # What all frames share must serve any number of rows.
    broadcasts = has(node, Trait.BROADCASTS) or op_name(node) == "matmul"
    suits = (
        broadcasts and stored(x.node) and x.shape[route.to.index(0)] == 1
        for route in axes.routes
        if (x := route.operand).node not in operands and 0 in route.to
    )
    return kept >= operands.keys() and all(suits)


def _takes_any_rank(node: fx.Node, operands: dict[fx.Node, Copies]) -> bool:
    """Whether it works along the last axis alone."""
    ranks = [info(x).rank for x in _tensors(node) if x not in operands]
    if op_name(node) in ("matmul", "linear"):
        return [*operands] == node.all_input_nodes[:1] and ranks[:1] == [2]
    if op_name(node) in ("softmax", "log_softmax"):
        return (arguments(node) or ())[1:2] == (-1,)
    if has(node, Trait.BROADCASTS):
        return all(rank in (0, 1) for rank in ranks)
    return has(node, Trait.UNARY) and not ranks
