"""Builds the nodes of loops and branches over a module's own members."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import control, dims
from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.containers import sequence_of
from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import Path, notes

MODULES = Info(containers=("sequence",), is_module=True)


def add(target: Any, args: tuple[Any, ...], known: Info, **kwargs: Any) -> fx.Node:
    return active().add("call_function", target, args, kwargs, known)


def counter() -> Info:
    return Info(torch.int64, (), host=True, value=dims.fresh())


def read_items(container: Path) -> fx.Node:
    node = active().add("get_attr", "module", known=MODULES)
    notes(node).path = container
    return node


def item_name(container: Path) -> str:
    """`block` for an item of `down_blocks`."""
    name = container[-1] if container else ""
    word = singular(snake_case(name)).rpartition("_")[2]
    named = re.fullmatch(r"[a-z]{3,}", word) and not name.endswith(word)
    return identifier(word) if named else "layer"


def add_for(
    trip: Callable[..., Sequence[fx.Node]],
    states: Sequence[tuple[fx.Node, Info]],
    zipped: Sequence[tuple[fx.Node, Info, str]],
    trips: int | None = None,
) -> list[fx.Node]:
    """`trip` gets its number, the states, and a named item of each `zipped` list.

    It gives the new states, and then values to collect. Those are the loop's results.
    """
    body = Builder(fx.Graph(), active())
    index = body.placeholder(counter())
    notes(index).name = "i"
    parameters = [body.placeholder(known) for _, known in states]
    for _, item, name in zipped:
        parameters.append(body.placeholder(item))
        notes(parameters[-1]).name = name
    with body.activate():
        body.graph.output(values := tuple(trip(index, *parameters)))
    collected = [sequence_of(info(value)) for value in values[len(states) :]]
    starts, lists = [each[0] for each in states], [each[0] for each in zipped]
    args = trips, False, starts, len(collected), lists, list(body.captures)
    return _results(control.loop, args, [body], [*(k for _, k in states), *collected])


def add_branch(
    test: fx.Node, then: Callable[[], fx.Node], otherwise: Callable[[], fx.Node]
) -> fx.Node:
    return add_branches(test, lambda: [then()], lambda: [otherwise()])[0]


def add_branches(
    test: fx.Node,
    then: Callable[[], list[fx.Node]],
    otherwise: Callable[[], list[fx.Node]],
) -> list[fx.Node]:
    arms, types = [Builder(fx.Graph(), active()) for _ in range(2)], []
    for arm, build in zip(arms, (then, otherwise), strict=True):
        with arm.activate():
            arm.graph.output(values := tuple(map(arm.local, build())))
            types.append(list(map(info, values)))
    captures = (list(arm.captures) for arm in arms)
    return _results(control.branch, (test, *captures), arms, types[0])


def _results(
    target: Any, args: tuple[Any, ...], bodies: Sequence[Builder], types: list[Info]
) -> list[fx.Node]:
    node = add(target, args, Info(parts=tuple(types)))
    notes(node).bodies = tuple(body.graph for body in bodies)
    return [add(operator.getitem, (node, i), known) for i, known in enumerate(types)]
