"""Builds the nodes of loops and branches over a module's own members."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import control, dims
from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.info import Info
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


def add_loop(
    trip: Callable[..., fx.Node],
    start: fx.Node | None,
    zipped: Sequence[tuple[fx.Node, Info, str]],
    known: Info,
    trips: int | None = None,
) -> fx.Node:
    """`trip` gets its number, the carried value and an item of each `zipped` list.

    With no `start`, nothing is carried, and the loop gives the list of its results.
    """
    body, initial = Builder(fx.Graph(), active()), [start] if start else []
    index = body.placeholder(counter())
    notes(index).name = "i"
    parameters = [body.placeholder(known) for _ in initial]
    for _, item, name in zipped:
        parameters.append(body.placeholder(item))
        notes(parameters[-1]).name = name
    with body.activate():
        body.graph.output((trip(index, *parameters),))
    lists = [node for node, _, _ in zipped]
    args = trips, False, initial, int(not start), lists, list(body.captures)
    return _one_result(control.loop, args, [body], known)


def add_branch(
    test: fx.Node, then: Callable[[], fx.Node], otherwise: Callable[[], fx.Node]
) -> fx.Node:
    arms = [Builder(fx.Graph(), active()) for _ in range(2)]
    for arm, build in zip(arms, (otherwise, then), strict=True):
        with arm.activate():
            result = arm.local(build())
            arm.graph.output((result,))
    captures = (list(arm.captures) for arm in arms[::-1])
    return _one_result(
        control.branch, (test, *captures), arms[::-1], notes(result).type
    )


def _one_result(
    target: Any, args: tuple[Any, ...], bodies: Sequence[Builder], known: Info
) -> fx.Node:
    node = add(target, args, Info(parts=(known,)))
    notes(node).bodies = tuple(body.graph for body in bodies)
    return add(operator.getitem, (node, 0), known)
