"""Chains of calls become one call of a Sequential, or a `for` loop."""

from collections import Counter
from itertools import pairwise
from typing import Any

from torch import fx

from onnx2fx.graph.nodes import info, placeholders, results
from onnx2fx.graph.notes import Notes, notes
from onnx2fx.structure.layers import as_stateless_layer
from onnx2fx.structure.layout import Path, each
from onnx2fx.structure.tree import Tree

_MIN_TRIPS = 3  # two calls are shorter than a loop over them


def roll(tree: Tree, is_root: bool) -> None:
    """Rewrite the `forward` of one module."""
    graph = tree.calls[0].graph
    if not is_root and _become_sequential(tree):
        return
    for chain in _chains(graph, alike=False):
        _roll_alternating(chain, tree)
    for chain in _chains(graph, alike=True):
        _roll_chain(chain, tree)


def _become_sequential(tree: Tree) -> bool:
    """A module that only runs its items in turn needs no class."""
    graph = tree.calls[0].graph
    nodes = [node for node in graph.nodes if node.op != "output"]
    if len(placeholders(graph)) != 1 or results(graph) != (nodes[-1],):
        return False
    if not tree.indices or len(tree.indices) < len(tree.children):
        return False
    index, seen, added = -1, [], {}
    for before, node in pairwise(nodes):
        if node.all_input_nodes != [before] or info(node).parts is not None:
            return False
        path = notes(node).path
        if node.op == "call_module" and len(path) == 1 and int(path[0]) > index:
            index = int(path[0])
            seen.append(index)
        elif (layer := as_stateless_layer(node)) and index + 1 not in tree.indices:
            # A file with weight names only says nothing of where activations stood.
            index += 1
            added[str(index)] = layer
        else:
            return False
    if seen != tree.indices:
        return False
    for name, layer in added.items():
        tree.at((name,)).member = layer
    tree.sequential = True
    return True


def _chains(graph: fx.Graph, alike: bool) -> list[list[fx.Node]]:
    """Runs of calls into one container, where each result goes only to the next.

    If `alike`, their other arguments are the same.
    """
    chains: dict[fx.Node, list[fx.Node]] = {}  # by their last call
    for node in graph.find_nodes(op="call_module"):
        before = next(
            (n for n in node.all_input_nodes if _continues(n, node, chains, alike)),
            None,
        )
        chains[node] = chains.pop(before) if before else []
        chains[node].append(node)
    return [chain for chain in chains.values() if len(chain) > 1]


def _continues(
    before: fx.Node, node: fx.Node, chains: dict[fx.Node, list[fx.Node]], alike: bool
) -> bool:
    if before not in chains or len(before.users) > 1 or info(before).parts is not None:
        return False
    first, second = notes(before).path, notes(node).path
    chain = chains[before]
    if len(chain) > 1 and (first == second) != (first == notes(chain[0]).path):
        return False
    in_order = (
        first[-1].isdigit()
        and second[-1].isdigit()
        and int(first[-1]) < int(second[-1])
    )
    if first != second and not (in_order and first[:-1] == second[:-1]):
        return False
    if len(before.args) != len(node.args) or node.args.count(before) != 1:
        return False
    carried = node.args.index(before)
    if len(chain) > 1 and before.args[carried] is not chain[-2]:
        return False
    same = _others(before, carried) == _others(node, carried)
    return info(node).parts is None and (same or not alike)


def _others(call: fx.Node, carried: int) -> tuple[Any, ...]:
    return call.args[:carried] + call.args[carried + 1 :]


def _roll_alternating(chain: list[fx.Node], tree: Tree) -> None:
    """Every n-th layer takes other arguments, as with global and local attention."""
    path, carried = notes(chain[0]).path[:-1], chain[1].args.index(chain[0])
    names = [str(index) for index in range(len(chain))]
    others = [_others(call, carried) for call in chain]
    if [notes(call).path[-1] for call in chain] != names or len(set(others)) != 2:
        return
    usual, rare = (each_one for each_one, _ in Counter(others).most_common())
    first, *later = (index for index, args in enumerate(others) if args == rare)
    if len(later) < 2 or len(tree.at(path).children) != len(chain):
        return
    period = later[0] - first
    if [first, *later] == list(range(first % period, len(chain), period)):
        start = chain[0].args[carried]
        args, instead = ((*a[:carried], start, *a[carried:]) for a in (usual, rare))
        meta = {"path": path, "range": (0, 0), "every": (period, first)}
        loop = _replace(chain, "call_function", each, (carried, *args), **meta)
        loop.kwargs = {"instead": instead}


def _roll_chain(chain: list[fx.Node], tree: Tree) -> None:
    path: Path = notes(chain[0]).path
    if path == notes(chain[1]).path:
        if len(chain) >= _MIN_TRIPS:
            _replace_with_loop(chain, path=path, times=len(chain))
        return
    container = tree.at(path[:-1])
    indices = [int(notes(node).path[-1]) for node in chain]
    whole = indices == container.indices and len(indices) == len(container.children)
    if whole and len(chain[0].args) == 1 and not container.calls:
        container.sequential = True
        _replace(chain, "call_module", "block", chain[0].args, path=path[:-1])
    elif (
        whole
        and indices[-1] == len(indices) - 1
        and (path[:-1] or len(chain) >= _MIN_TRIPS)
    ):
        _replace_with_loop(chain, path=path[:-1], range=(0, 0))
    elif not container.calls and len(container.indices) == len(container.children):
        start = 0
        for end in range(1, len(chain) + 1):
            if end == len(chain) or indices[end] > indices[end - 1] + 1:
                stop = indices[end - 1] + 1
                bounds = indices[start], 0 if stop > container.indices[-1] else stop
                if end - start >= _MIN_TRIPS:
                    _replace_with_loop(chain[start:end], path=path[:-1], range=bounds)
                start = end


def _replace_with_loop(chain: list[fx.Node], **meta: object) -> None:
    carried = chain[1].args.index(chain[0])
    _replace(chain, "call_function", each, (carried, *chain[0].args), **meta)


def _replace(
    chain: list[fx.Node], op: str, target: Any, args: tuple[Any, ...], **meta: object
) -> fx.Node:
    last, graph = chain[-1], chain[-1].graph
    with graph.inserting_before(last):
        node = graph.create_node(op, target, args, name="v")
    values = tuple(value for call in chain for value in notes(call).values)
    node.meta = {
        "notes": Notes(info(last), values=values, path=meta.pop("path")),  # type: ignore[arg-type]
        "last": notes(last).path,
        **meta,
    }
    last.replace_all_uses_with(node)
    for call in reversed(chain):
        graph.erase_node(call)
    return node
