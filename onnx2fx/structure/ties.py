"""Tells weights that are tied from weights that an exporter found to be equal."""

from collections import defaultdict
from dataclasses import replace

from torch import fx

from onnx2fx.graph.nodes import all_nodes, stored
from onnx2fx.graph.notes import notes
from onnx2fx.reader.stored import Stored
from onnx2fx.structure.layout import Path
from onnx2fx.structure.paths import innermost, original_path
from onnx2fx.structure.scopes import Origin, Scopes

_MAX_MERGED_ITEMS = 2**14


def settle_ties(graph: fx.Graph, scopes: Scopes) -> None:
    uses: defaultdict[Stored, defaultdict[Path, list[fx.Node]]]
    uses = defaultdict(lambda: defaultdict(list))
    for node in all_nodes(graph):
        if (data := stored(node)) and data.learned:
            module = innermost(scopes.of.get(next(iter(node.users)), ()))
            uses[data.root][module].append(node)
    for root, by_module in uses.items():
        for module, nodes in by_module.items():
            for group in [nodes] if module else _by_other_weights(nodes):
                _join_repeated_calls(group)
        if scopes.origin is Origin.TORCH and len(by_module) > 1 and _is_untrained(root):
            _separate(root, by_module)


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
