"""A cell called on each step of a sequence in turn becomes a recurrent layer."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, layer, op_name
from onnx2fx.ir.nodes import replace as hand_over
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import Editor, before
from onnx2fx.passes.fuse.recurrent.runs import (
    LAYERS,
    Run,
    layer_of,
    states_given,
    time_at,
)
from onnx2fx.passes.fuse.recurrent.views import View, view_behind
from onnx2fx.passes.pattern import arguments


def fuse_unrolled(root: fx.Graph) -> bool:
    calls: defaultdict[Layer, list[fx.Node]] = defaultdict(list)
    for node in all_nodes(root):
        if (cell := layer(node)) and cell.cls in LAYERS:
            calls[cell].append(node)
    # In order: the outputs of one layer are the steps that the next one picks.
    changed = False
    for cell, steps in calls.items():
        whole = layer_of(cell)
        if whole and len(steps) > 1 and _is_chain(steps) and (x := _sequence(steps)):
            with Editor(steps[0].graph).activate():
                _replace(steps, x, whole)
            changed = True
    return changed


def _made(step: fx.Node) -> list[fx.Node]:
    """The new states that anything reads."""
    return (
        sorted(step.users, key=lambda n: str(n.args[1])) if info(step).parts else [step]
    )


def _is_chain(steps: list[fx.Node]) -> bool:
    """Each takes the states of the one before, and nothing else reads a `c`."""
    return all(
        states_given(later) == _made(step)
        and all(len(c.users) == 1 for c in _made(step)[1:])
        for step, later in pairwise(steps)
    )


def _sequence(steps: list[fx.Node]) -> View | None:
    """The inputs as [time, batch, features], if they are a whole axis of one tensor."""
    views = [view_behind(step.all_input_nodes[0], picking=True) for step in steps]
    first, count = views[0], len(steps)
    for axis, index in first.picks - views[1].picks:
        others = first.picks - {(axis, index)}
        forward = [*range(count - 1), -1]
        expected = [
            replace(first, picks=others | {(axis, t)})
            for t in (forward[::-1] if index else forward)
        ]
        if first.sizes[axis] == count and views == expected:
            whole = replace(first, axes=(axis, *first.axes), picks=others)
            return whole.flip(0) if index else whole
    return None


def _replace(steps: list[fx.Node], x: View, called: Layer) -> None:
    paired = bool(info(steps[0]).parts)
    ends: Any = {n: n.args[1] if paired else 0 for n in _made(steps[-1])}
    outputs = [_made(step)[0] for step in steps[:-1]]
    outputs += [node for node in ends if ends[node] == 0]
    with before(steps[0]):
        given = [Tensor(state).unsqueeze(0) for state in states_given(steps[0])]
        y, finals = Run.add(called, x.build(), given or [None] * (1 + paired), None)
        new = {node: finals[1][0] for node in ends if ends[node]}
        for user in outputs[0].users:
            parts, axis = (op_name(user) == "stack" and arguments(user)) or ((), 0)
            if len(parts) == len(steps) and list(parts) in (outputs, outputs[::-1]):
                view = View.of(y.node)
                view = view if parts[0] is outputs[0] else view.flip(0)
                new[user] = view.permuted(*time_at(axis)).build()
        new |= {node: y[t] for t, node in enumerate(outputs)}
    for old, value in new.items():
        hand_over(old, value.node)
