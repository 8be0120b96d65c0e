"""Tells weights that are tied from weights that an exporter found to be equal."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.ir.nodes import all_nodes, op_name, stored
from onnx2fx.ir.notes import Path, create, notes
from onnx2fx.ir.program import Program, Record
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.paths import innermost, original_path

_MAX_MERGED_ITEMS = 2**14
_STATISTICS = {1: "running_mean", 2: "running_var"}  # among batch_norm's arguments


def settle_ties(program: Program) -> None:
    graph = program.graph
    uses: defaultdict[Stored, defaultdict[Path, list[fx.Node]]]
    uses = defaultdict(lambda: defaultdict(list))
    for node in all_nodes(graph):
        if (data := stored(node)) and data.learned:
            module = innermost(notes(next(iter(node.users))).scope)
            uses[data.root][module].append(node)
    for root, by_module in uses.items():
        for module, nodes in by_module.items():
            for group in [nodes] if module else _by_other_weights(nodes):
                _join_repeated_calls(group)
        if (
            program.record is Record.TORCH
            and len(by_module) > 1
            and _is_untrained(root)
        ):
            _separate(root, by_module)
    _separate_statistics(graph)


def note_results(program: Program) -> None:
    """So that `update` can tell which nodes are whose, if copies train apart."""
    for node in all_nodes(program.graph):
        if member := notes(node).member:
            found = program.results.setdefault(member, set())
            for noted in map(notes, node.users if stored(node) else [node]):
                found.update(
                    noted.values or (noted.origin.outputs if noted.origin else ())
                )


def _separate_statistics(graph: fx.Graph) -> None:
    """Training updates a BatchNorm's statistics, so nothing else may share them."""
    # The uses of each tensor, by the norm's weight and its slot; None for the rest.
    uses: defaultdict[Stored, defaultdict[Any, list[tuple[fx.Node, int]]]]
    uses = defaultdict(lambda: defaultdict(list))
    for user in all_nodes(graph):
        is_norm = op_name(user) == "batch_norm"
        for index, node in enumerate(user.args if is_norm else user.all_input_nodes):
            if data := stored(node):
                slot = _STATISTICS.get(index) if is_norm else None
                uses[data][slot and (stored(user.args[3]), slot)].append((user, index))
    for data, by_norm in uses.items():
        if len(by_norm) == 1 and not data.learned:
            continue
        for weight, slot in filter(None, by_norm):
            module = ((weight and original_path(weight)) or ())[:-1]
            name = ".".join((*module, slot)) if module else ""
            own = replace(data, name=name, learned=False, copy_of=None)
            for user, index in by_norm[weight, slot]:
                shared: Any = user.args[index]
                with user.graph.inserting_before(user):
                    noted = notes(shared).copy(member=own)
                    node = create(user.graph, "get_attr", "stored", noted=noted)
                user.update_arg(index, node)
                if not shared.users:
                    user.graph.erase_node(shared)


def _join_repeated_calls(nodes: list[fx.Node]) -> None:
    """Copies behind Identity nodes are one weight if one module uses them all."""
    first = notes(nodes[0]).member
    for node in nodes[1:]:
        data = stored(node)
        if data and data.copy_of and len(original_path(data) or ()) < 2:
            notes(node).member = first


def _by_other_weights(nodes: list[fx.Node]) -> list[list[fx.Node]]:
    """With no names, a layer that is called again shows in a bias that is shared."""
    groups: defaultdict[Stored, list[fx.Node]] = defaultdict(list)
    for node in nodes:
        others = [
            stored(n)
            for user in node.users
            for n in user.all_input_nodes
            if n is not node
        ]
        if other := next((data for data in others if data and data.learned), None):
            groups[other].append(node)
    return list(groups.values())


def _is_untrained(data: Stored) -> bool:
    if not 0 < data.numel <= _MAX_MERGED_ITEMS:
        return False
    values = data.read().reshape(-1)
    return bool((values == values[0]).all())


def _separate(root: Stored, by_module: dict[Path, list[fx.Node]]) -> None:
    """The dynamo exporter merges the ones and zeros of all fresh layers."""
    path = original_path(root)
    for module, nodes in by_module.items():
        if path and module and module != path[:-1]:
            own = replace(root, name=".".join((*module, path[-1])))
            for node in nodes:
                if notes(node).member is root:
                    notes(node).member = own
