"""Control flow nodes as Python's `if` and `for`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from onnx2fx.codegen import literals
from onnx2fx.graph import control
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import bodies, info, placeholders
from onnx2fx.structure.identifiers import identifier, singular, snake_case
from onnx2fx.structure.layout import each

if TYPE_CHECKING:
    from onnx2fx.codegen.forward import Block, Step

_COUNTER = Info(torch.int64, (), host=True)
_MODULE = Info(parts=())


def _branch(step: Step) -> None:
    block, node = step.block, step.statement.node
    block.emit(f"if {block.text(node.args[0], node)}:")
    held = dict(block.variables.held)
    captured = [_share_captures(block, node, body) for body in bodies(node)]
    names = step.name_targets()
    for body, reading in zip(bodies(node), captured, strict=True):
        if body is not bodies(node)[0]:
            block.emit("else:")
        inner = block.indented([name for name in names if name not in reading])
        inner.variables.held = dict(held)
        start = len(inner.lines)
        _assign(inner, names, inner.body(body, []))
        if len(inner.lines) == start:
            inner.emit("pass")


def _loop(step: Step) -> None:
    block, node = step.block, step.statement.node
    arguments: Any = node.args
    trips, conditional, initial, _, _ = arguments
    [body] = bodies(node)
    counter, *carried = placeholders(body)[: len(initial) + 1]
    count = None if trips is None else block.text(trips, node)
    starts = [block.text(value, node) for value in initial]
    variables = block.variables
    keep = _share_captures(block, node, body)
    keep += [
        variables.names[n]
        for n in node.all_input_nodes
        if n is trips and n in variables.names
    ]
    names = step.name_targets(keep=tuple(keep))
    for index, placeholder in enumerate(carried):
        if names[index] == "_":
            hint = "running" if conditional and index == 0 else "state"
            names[index] = variables.fresh(hint, info(placeholder))
            keep.append(names[index])
        variables.bind([placeholder], names[index], info(placeholder))
    states, lists = names[: len(carried)], names[len(carried) :]
    _assign(block, states, starts)
    _assign(block, lists, ["[]"] * len(lists))
    inner = block.indented(states)
    inner.variables.live |= set(states)
    index_name = "_"
    if counter.users:
        index_name = inner.variables.fresh("i", _COUNTER)
        inner.variables.bind([counter], index_name, _COUNTER)
    if count is None and not counter.users:
        block.emit(f"while {states[0] if conditional else True}:")
    else:
        trips_text = "itertools.count()" if count is None else f"range({count})"
        block.emit(f"for {index_name} in {trips_text}:")
        if conditional:
            inner.emit(f"if not {states[0]}:")
            inner.indented([]).emit("break")
    start = len(inner.lines)
    values = inner.body(body, carried)
    for name, item in zip(lists, values[len(carried) :], strict=True):
        if name != "_":
            inner.emit(f"{name}.append({item})")
    _assign(inner, states, values[: len(carried)])
    if len(inner.lines) == start:
        inner.emit("pass")
    variables.live -= {name for name in keep if name in step.dying or name in states}


def _each(step: Step) -> None:
    block, node = step.block, step.statement.node
    position: Any = node.args[0]
    arguments = [block.text(value, node) for value in node.args[1:]]
    start = arguments[position]
    others = arguments[:position] + arguments[position + 1 :]
    [name] = step.name_targets(keep=tuple(others))
    _assign(block, [name], [start])
    arguments[position] = name
    path = node.meta["path"]
    if "times" in node.meta:
        module = literals.attribute(path)
        block.emit(f"for _ in range({node.meta['times']}):")
    else:
        word = path[-1] if path and len(path[-1]) > 2 else "layer"
        word = singular(snake_case(identifier(word, "layer"))).rpartition("_")[2]
        module = block.variables.fresh(identifier(word, "layer"), _MODULE)
        first, stop = node.meta["range"]
        part = f"[{first or ''}:{stop or ''}]" if first or stop else ""
        block.emit(f"for {module} in {literals.attribute(path)}{part}:")
    block.indented([]).emit(f"{name} = {module}({', '.join(arguments)})")
    block.variables.live -= set(step.dying) - {name}


def _share_captures(block: Block, node: fx.Node, body: fx.Graph) -> list[str]:
    """A body reads outer values by their own names."""
    shared = {
        placeholder: block.text(outer, node)
        for placeholder, outer in control.captures(node, body).items()
    }
    block.variables.names.update(shared)
    return list(shared.values())


def _assign(block: Block, names: list[str], values: list[str]) -> None:
    """Assign all at once, on separate lines where that means the same."""
    pairs = [(n, v) for n, v in zip(names, values, strict=True) if n not in ("_", v)]
    if any(
        name in value
        for i, (name, _) in enumerate(pairs)
        for _, value in pairs[i + 1 :]
    ):
        pairs = [(", ".join(n for n, _ in pairs), ", ".join(v for _, v in pairs))]
    for name, value in pairs:
        block.emit(f"{name} = {value}")


PRINTERS: dict[Any, Callable[[Step], None]] = {
    control.branch: _branch,
    control.loop: _loop,
    each: _each,
}
