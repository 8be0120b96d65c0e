"""Parallel branches that a join gathers, such as a detector's heads, become a loop."""

import operator
from typing import Any

from torch import fx

from onnx2fx.ir.builder import active
from onnx2fx.ir.containers import sequence_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import bodies, info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover import signature
from onnx2fx.recover.loop_nodes import add, add_for, item_name, read_items

_MIN_BRANCHES = 3


def roll_parallel(graph: fx.Graph, module: Module) -> None:
    lists: dict[tuple[Any, ...], fx.Node] = {}
    for join in [node for node in graph.nodes if has(node, Trait.JOIN)]:
        ends: Any = join.args[0]
        if isinstance(ends, fx.Node) or len(set(ends)) < max(len(ends), _MIN_BRANCHES):
            continue
        branches = list(map(_branch, ends))
        if not all(branches) or len(set(map(_form, branches))) > 1:
            continue
        path = notes(branches[0][0]).path[:-1]
        wanted = [
            (*path, name) for name in module.at(path).item_names if name.isdigit()
        ]
        if [notes(branch[0]).path for branch in branches] == wanted:
            with graph.inserting_before(join):
                join.update_arg(0, _roll(branches, lists))
            erase_unused(ends)


def _branch(end: fx.Node) -> list[fx.Node]:
    """The steps from the call of a list's item to `end`, if they serve nothing else."""
    steps = [end]
    while len((node := steps[-1]).users) == 1 and node.args and not bodies(node):
        if node.op == "call_module" and notes(node).path[-1].isdigit():
            return steps[::-1]
        if not isinstance(node.args[0], fx.Node) or node.op == "call_module":
            break
        steps.append(node.args[0])
    return []


def _form(branch: list[fx.Node]) -> Any:
    call, *rest = branch

    def operand(node: fx.Node) -> Any:
        return branch.index(node) if node in branch else node

    return call.args[1:], *(signature.of_node(node, operand, False) for node in rest)


def _roll(branches: list[list[fx.Node]], lists: dict[Any, fx.Node]) -> fx.Node:
    call, *rest = branches[0]
    path, inputs = notes(call).path[:-1], tuple(each[0].args[0] for each in branches)
    tensor = Info(info(call.all_input_nodes[0]).dtype)
    zipped = [(read_items(path), Info(is_module=True), item_name(path))]
    if len(set(inputs)) > 1:
        if inputs not in lists:
            lists[inputs] = add(list, ([*inputs],), sequence_of(tensor))
            notes(lists[inputs]).role = "features"
        zipped.append((lists[inputs], tensor, "x"))

    def trip(_: fx.Node, item: fx.Node, x: Any = inputs[0]) -> list[fx.Node]:
        last = add(operator.call, (item, x, *call.args[1:]), Info(info(call).dtype))
        copies = {call: last}
        for node in rest:
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda n: copies.get(n, n)
            )
            known = Info(info(node).dtype, pinned=info(node).pinned)
            last = copies[node] = active().add(
                node.op, node.target, args, kwargs, known
            )
        return [last]

    return add_for(trip, [], zipped)[0]
