"""Removes the results of control flow that nothing needs, and what computes them."""

from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.nodes import bodies, info, placeholders, remove_dead_code, results
from onnx2fx.ir.notes import notes


def prune(graph: fx.Graph) -> None:
    """Remove dead code. Each user of a control flow node must pick one result."""
    remove_dead_code(graph)
    while _prune_once(graph):
        remove_dead_code(graph)


def _prune_once(graph: fx.Graph) -> bool:
    changed = False
    for node in graph.nodes:
        if not bodies(node):
            continue
        picked: list[Any] = [user.args[1] for user in node.users]
        needed = set(picked)
        if node.target is control.loop:
            needed = _with_dependencies(node, needed)
        if len(needed) < len(info(node).parts or ()):
            _keep(node, {old: new for new, old in enumerate(sorted(needed))})
            changed = True
        for body in bodies(node):
            changed |= _prune_once(body)
    return changed


def _with_dependencies(node: fx.Node, needed: set[int]) -> set[int]:
    """Add the condition, and each carried value that a needed result depends on."""
    [body] = bodies(node)
    arguments: Any = node.args
    carried = placeholders(body)[1 : 1 + len(arguments[2])]
    positions, values = {each: i for i, each in enumerate(carried)}, results(body)
    needed = needed | ({0} if arguments[1] else set())
    pending, seen = [values[index] for index in needed], set()
    while pending:
        if isinstance(value := pending.pop(), fx.Node) and value not in seen:
            seen.add(value)
            pending += value.all_input_nodes
            if value in positions:
                needed.add(positions[value])
                pending.append(values[positions[value]])
    return needed


def _keep(node: fx.Node, kept: dict[Any, int]) -> None:
    """`kept` gives the new position of each result that stays."""
    for user in node.users.copy():
        user.update_arg(1, kept[user.args[1]])
    parts = info(node).parts or ()
    notes(node).type = replace(info(node), parts=tuple(parts[i] for i in kept))
    for body in bodies(node):
        body.output_node().args = (tuple(map(results(body).__getitem__, kept)),)
        remove_dead_code(body)
    if node.target is control.loop:
        [body] = bodies(node)
        initial: Any = node.args[2]
        for index, carried in enumerate(placeholders(body)[1 : 1 + len(initial)]):
            if index not in kept:
                body.erase_node(carried)
        states = [value for index, value in enumerate(initial) if index in kept]
        node.update_arg(2, states)
        node.update_arg(3, len(kept) - len(states))
