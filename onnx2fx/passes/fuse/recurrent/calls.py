"""Gives each call of a recurrent layer the form that a person would write."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_graphs, info, layer, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.recurrence import by_direction, run_layer
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import Editor, before
from onnx2fx.passes.fuse.recurrent.runs import Run, runs_by_layer
from onnx2fx.passes.fuse.recurrent.views import View, ends_of, view_behind
from onnx2fx.passes.pattern import arguments
from onnx2fx.runtime import masked_steps

_TIME, _DIRECTION, _FEATURES = 0, 2, 3  # the axes that `by_direction` gives
_PACKED = (Info(),) * 4  # a PackedSequence is a named tuple


def finish_calls(root: fx.Graph) -> bool:
    runs = runs_by_layer(root)
    chosen: dict[Layer, Layer] = {}
    for graph in all_graphs(root) if runs else ():
        editor = Editor(graph)
        with editor.activate():
            for node in list(graph.nodes):
                if node._erased:
                    continue
                editor.note(node)
                if (old := layer(node)) in runs and not old.arguments["batch_first"]:
                    if old not in chosen:
                        first = {"batch_first": _wants_batch_first(runs[old])}
                        chosen[old] = replace(old, arguments=old.arguments | first)
                    _finish(Run(node), chosen[old])
    return bool(runs)


def _wants_batch_first(runs: list[Run]) -> bool:
    """Whether the model has its batch before its time, until the layer's call."""
    axes: Any = view_behind(runs[0].x).axes
    return any(run.mask for run in runs) or (len(axes) == 3 and axes[1] < axes[0])


def _finish(run: Run, called: Layer) -> None:
    swaps = called.arguments["batch_first"]
    with before(run.node):
        x = view_behind(run.x).permuted(1, 0, 2).build() if swaps else Tensor(run.x)
        if run.mask:
            y, finals = _run_masked(run, called, x)
        else:
            y, finals = run_layer(called, x, run.states)
        halves = y.chunk(2, dim=-1)
        half = Info(y.dtype, (*(y.shape or ())[:2], called.arguments["hidden_size"]))
        halves.typed(parts=(half, half))
    new = {}
    for node, view in _uses(run).items():
        picks, source = dict(view.picks), y
        with before(node):
            if len(view.sizes) == 4 and _DIRECTION in picks:
                direction, view = -picks[_DIRECTION], _without(view, _DIRECTION)
                # The last steps lie at both ends, and the state has them side by side.
                if picks.get(_TIME) == direction - 1 and not run.mask:
                    new[node] = _without(view, _TIME).build(finals[0][direction])
                    continue
                source = halves[direction]
            elif len(view.sizes) == 4:
                source = by_direction(y)
            new[node] = (_swapped(view) if swaps else view).build(source)
    run.replace(new, finals)


def _uses(run: Run) -> dict[fx.Node, View]:
    """What is read of the outputs, as views of them or of `by_direction` of them."""
    uses: dict[fx.Node, View] = {}
    for y in run.outputs:
        halves = (2, run.layer.arguments["hidden_size"])
        shape = (*(info(y).shape or ())[:2], *halves)
        splits = [
            u for u in y.users if op_name(u) == "reshape" and info(u).shape == shape
        ]
        uses |= ends_of(y)
        ends = {node: view for split in splits for node, view in ends_of(split).items()}
        joins = {
            user: replace(view, source=y)
            for node in ends
            for user in node.users
            if (view := _joined(user, ends))
        }
        uses |= {n: v for n, v in ends.items() if not joins.keys() >= n.users.keys()}
        uses |= joins
    return uses


def _joined(node: fx.Node, views: dict[fx.Node, View]) -> View | None:
    """If `node` puts both directions back side by side, that view of the outputs."""
    parts, axis = (op_name(node) == "cat" and arguments(node)) or ((), None)
    found = (
        [views.get(part) for part in parts] if isinstance(parts, list | tuple) else []
    )
    if len(found) != 2 or not (first := found[0]) or _FEATURES in first.flipped:
        return None
    others = first.picks - {(_DIRECTION, 0)}
    second = replace(first, picks=others | {(_DIRECTION, -1)})
    fits = others != first.picks and first.axes[axis] == _FEATURES
    return _without(first, _DIRECTION) if fits and found[1] == second else None


def _without(view: View, gone: int) -> View:
    """`view`, for a source from which this axis has already been picked."""
    picks = frozenset(pick for pick in view.picks if pick[0] != gone)
    return _renumbered(
        replace(view, picks=picks), {a: a - (a > gone) for a in range(4)}
    )


def _swapped(view: View) -> View:
    """`view`, for a source whose first two axes have changed places."""
    return _renumbered(view, dict(enumerate([1, 0, 2, 3])))


def _renumbered(view: View, new: dict[int, int]) -> View:
    return View(
        view.source,
        tuple(None if axis is None else new[axis] for axis in view.axes),
        frozenset((new[axis], index) for axis, index in view.picks),
        frozenset(new[axis] for axis in view.flipped),
    )


def _run_masked(run: Run, called: Layer, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The layer gets only the steps that count, and its outputs go back in place."""
    assert run.mask and x.shape
    mask = view_behind(run.mask.flags, picking=True).permuted(1, 0).build()
    count = 1 + called.arguments["bidirectional"]
    batch, time = x.shape[:2]
    shape = batch, time, count * called.arguments["hidden_size"]
    from_zero = run.states[0] is None
    # Packing stops each sequence at its end, but needs the lengths on the CPU.
    if count == 1 and all(from_zero and not position for position, _ in run.finals):
        x = call(masked_steps.unmasked_first, x, mask).like(x)
        y = run_layer(called, x, run.states)[0]
        y = call(masked_steps.repeat_over_masked, y, mask).typed(x.dtype, shape)
        finals = [y[None, :, -1]]
    else:
        packed = call(masked_steps.pack_unmasked, x, mask).typed(parts=_PACKED)
        notes(packed.node).role = "packed"
        y, finals = run_layer(called, packed, run.states, batch)
        notes(y.node).role = "packed"
        y = call(masked_steps.unpack_over_masked, y, mask).typed(x.dtype, shape)
        # A sequence with no step keeps the state that it started with.
        ran = mask.any(dim=1, keepdim=True).typed(torch.bool, (batch, 1))
        finals = [
            call(torch.where, ran, final, 0.0 if start is None else start).like(final)
            for final, start in zip(finals, run.states, strict=True)
        ]
    return (y if run.mask.repeats else (y * mask.unsqueeze(-1)).like(y)), finals
