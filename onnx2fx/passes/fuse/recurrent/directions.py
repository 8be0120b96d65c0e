"""A layer and its like on the same sequence reversed become one bidirectional layer."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from posixpath import commonpath

import torch
from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.recurrence import by_direction, initial
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import Editor, before
from onnx2fx.passes.fuse.recurrent.runs import Run, runs_by_layer
from onnx2fx.passes.fuse.recurrent.views import View, ends_of, view_behind


def join_directions(root: fx.Graph) -> bool:
    runs = runs_by_layer(root)
    forward: defaultdict[Hashable, list[Layer]] = defaultdict(list)
    backward: defaultdict[Hashable, list[Layer]] = defaultdict(list)
    for called, calls in runs.items():
        if not called.arguments["bidirectional"] and all(map(_may_join, calls)):
            is_reversed = _reads_backwards(calls[0])
            inputs = tuple(_inputs(run, is_reversed) for run in calls)
            key = called.cls, *called.arguments.items(), inputs
            (backward if is_reversed else forward)[key].append(called)
    pairs = [
        pair
        for key in forward
        for pair in zip(forward[key], backward[key], strict=False)
    ]
    for first, second in pairs:
        calls_by_pairs = list(zip(runs[first], runs[second], strict=True))
        if all(_bring_together(*each) for each in calls_by_pairs):
            reverse = {f"{slot}_reverse": d for slot, d in second.tensors.items()}
            arguments = first.arguments | {"bidirectional": True}
            both = Layer(first.cls, arguments, first.tensors | reverse)
            for each in calls_by_pairs:
                _join(*each, both)
    return bool(pairs)


def _may_join(run: Run) -> bool:
    if run.layer.arguments["batch_first"] or info(run.x).rank != 3:
        return False
    if not run.mask or not run.mask.repeats:
        return True
    # Repeated outputs run one way, so only the last is of use, as the last state.
    views = [view for y in run.outputs for view in ends_of(y).values()]
    from_zero = run.states[0] is None
    return all(from_zero and view.picks == {(0, -1)} for view in views)


def _reads_backwards(run: Run) -> bool:
    view = view_behind(run.x)
    return view.axes[0] in view.flipped


def _inputs(run: Run, is_reversed: bool) -> Hashable:
    """The sequence and its mask, as the forward layer would take them."""
    views = [view_behind(run.x)]
    if run.mask:
        views.append(view_behind(run.mask.flags, picking=True))
    views = [view.flip(0) if is_reversed else view for view in views]
    return *views, run.mask and run.mask.repeats


def _bring_together(forward: Run, backward: Run) -> bool:
    """Move the later call's operands before the earlier, unless they depend on it."""
    first, last = sorted([forward.node, backward.node])
    between, pending = set(), list(last.all_input_nodes)
    while pending:
        if (node := pending.pop()) is first:
            return False
        if node > first and node not in between:
            between.add(node)
            pending += node.all_input_nodes
    for node in sorted(between):
        first.prepend(node)
    return True


def _join(forward: Run, backward: Run, both: Layer) -> None:
    _name_after_both(forward.node, backward.node)
    first = min(forward.node, backward.node)
    with Editor(first.graph).activate(), before(first, forward.node):
        states = list(map(_stacked, forward.states, backward.states))
        y, finals = Run.add(both, Tensor(forward.x), states, forward.mask)
        y = by_direction(y)
        outputs = y[:, :, 0], y[:, :, 1].flip(0)
        halves = [[each[:1] for each in finals], [each[1:] for each in finals]]
    for run, output, half in zip((forward, backward), outputs, halves, strict=True):
        new = dict.fromkeys(run.outputs, output)
        if run.mask and run.mask.repeats:
            ends = [end for y in new for end in ends_of(y).items()]
            new = {node: _from_state(node, view, half[0]) for node, view in ends}
        run.replace(new, half)


def _from_state(node: fx.Node, last_step: View, h: Tensor) -> Tensor:
    with Editor(node.graph).activate(), before(node):
        return last_step.build(h)


def _stacked(forward: Tensor | None, backward: Tensor | None) -> Tensor | None:
    given = initial([forward, backward])
    return call(torch.cat, list(given[0])) if given else None


def _name_after_both(forward: fx.Node, backward: fx.Node) -> None:
    """From `encoder/forward/while` and `encoder/backward/while`, `encoder/while`."""
    first, second = notes(forward).origin, notes(backward).origin
    if first and second:
        around = commonpath([first.name.strip("/"), second.name.strip("/")])
        name = f"{around}/{first.op}" if around else first.name
        notes(forward).origin = replace(first, name=name)
