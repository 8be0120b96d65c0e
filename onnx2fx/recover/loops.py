"""Chains of calls become one call of a Sequential, or a loop."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Any

from torch import fx

from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import (
    all_graphs,
    all_nodes,
    copy_graph,
    info,
    op_name,
    placeholders,
    results,
)
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.program import Program
from onnx2fx.recover import loop_nodes, signature
from onnx2fx.recover.activated import roll_activated
from onnx2fx.recover.cache.loop import roll_mixed
from onnx2fx.recover.growing import pass_lists_whole, roll_growing
from onnx2fx.recover.layers import as_stateless_layer
from onnx2fx.recover.loop_nodes import MODULES, add, add_for
from onnx2fx.recover.parallel import roll_parallel
from onnx2fx.recover.recurrences import roll_recurrences

_MIN_TRIPS = 3  # two calls are shorter than a loop over them


def roll_loops(program: Program) -> None:
    modules = [m for _, m in program.root.modules() if m.forward]
    graphs = {m: m.forward for m in modules if m.forward and not _become_sequential(m)}
    # A list of one or two is rolled too, if that makes its module like a longer one.
    alike: defaultdict[Hashable, dict[Module, fx.Graph]] = defaultdict(dict)
    for module, graph in graphs.items():
        paths = (notes(node).path for node in graph.find_nodes(op="call_module"))
        if module.path and any(path[-1][-1].isdigit() for path in paths):
            _roll(rolled := copy_graph(graph), module, least=1)
            alike[signature.of_graph(rolled, without_sizes=True)][module] = rolled
    for copies in alike.values():
        if len({len(graphs[module].nodes) for module in copies}) > 1:
            graphs |= copies
    for module, forward in graphs.items():
        module.forward = forward
        for graph in list(all_graphs(module.forward)):
            _roll(graph, module, _MIN_TRIPS)
        pass_lists_whole(module)
        for node in all_nodes(module.forward):
            called = (path := _called_path(node)) and module.find(path)
            if isinstance(called, Module) and not called.forward:
                called.sequential = True


def _called_path(node: fx.Node) -> Path | None:
    """Of the member that `node` calls, whole or as a slice."""
    if node.op == "call_module":
        return notes(node).path
    part: Any = node.args[0] if node.target is operator.call else None
    is_slice = op_name(part) == "getitem" and isinstance(part.args[1], slice)
    return notes(part.args[0]).path if is_slice else None


def _roll(graph: fx.Graph, module: Module, least: int) -> None:
    with Builder(graph).activate():
        roll_growing(graph, module, least)
        roll_mixed(graph, module)
        chains = list(_chains(graph))
        long = {notes(c[0]).path[:-1] for c in chains if len(c) >= _MIN_TRIPS}
        for chain in chains:
            _roll_chain(chain, module, least, notes(chain[0]).path[:-1] in long)
        roll_activated(graph, module)
        roll_recurrences(graph, module)
        roll_parallel(graph, module)


def return_tuples_whole(program: Program) -> None:
    """`return self.inner(x)`, and not its results unpacked and packed again."""
    for graph in (cls.forward for cls in program.classes):
        outputs = results(graph)
        picks = outputs and op_name(outputs[0]) == "getitem"
        if picks and (call := outputs[0].args[0]).op == "call_module":
            items = [(call, index) for index in range(len(info(call).parts or ()))]
            if [n.args for n in outputs if len(n.users) == 1] == items and (
                len(outputs) == len(items)
            ):
                graph.output_node().args = ((call,),)
                for node in outputs:
                    graph.erase_node(node)


def _become_sequential(module: Module) -> bool:
    """A module that only runs its items in turn needs no class."""
    graph, indices = module.forward, module.indices
    assert graph
    if not module.path:
        return False
    nodes = [node for node in graph.nodes if node.op != "output"]
    if len(placeholders(graph)) != 1 or results(graph) != (nodes[-1],):
        return False
    if not indices or len(indices) < len(module.members):
        return False
    index, seen, added = -1, [], {}
    for before, node in pairwise(nodes):
        if node.all_input_nodes != [before] or info(node).parts is not None:
            return False
        path = notes(node).path
        if node.op == "call_module" and len(path) == 1 and int(path[0]) > index:
            index = int(path[0])
            seen.append(index)
        elif str(index + 1) not in module.members and (new := as_stateless_layer(node)):
            # A file with weight names only says nothing of where activations stood.
            index += 1
            added[str(index)] = new
        else:
            return False
    if seen == indices:
        module.members.update(added)
        module.sequential = True
    return module.sequential


def _chains(graph: fx.Graph) -> Iterator[list[fx.Node]]:
    """Runs of calls into one container, where each result goes only to the next.

    Their other arguments are the same.
    """
    chains: dict[fx.Node, list[fx.Node]] = {}  # by their last call
    for node in graph.find_nodes(op="call_module"):
        ends = (n for n in node.all_input_nodes if n in chains)
        before = next((n for n in ends if _continues(chains[n], node)), None)
        chains[node] = chains.pop(before) if before else []
        chains[node].append(node)
    return iter(chains.values())


def _continues(chain: list[fx.Node], node: fx.Node) -> bool:
    before = chain[-1]
    if len(before.users) > 1 or info(before).parts is not None:
        return False
    first, second = notes(before).path, notes(node).path
    if len(chain) > 1 and (first == second) != (first == notes(chain[0]).path):
        return False
    numbered = first[-1].isdigit() and second[-1].isdigit()
    in_order = numbered and int(first[-1]) < int(second[-1])
    if first != second and not (in_order and first[:-1] == second[:-1]):
        return False
    if len(before.args) != len(node.args) or node.args.count(before) != 1:
        return False
    carried = node.args.index(before)
    if len(chain) > 1 and before.args[carried] is not chain[-2]:
        return False
    same = _others(before, carried) == _others(node, carried)
    return info(node).parts is None and same


def _carried(chain: list[fx.Node]) -> int:
    return chain[1].args.index(chain[0]) if chain[1:] else 0


def _others(call: fx.Node, carried: int) -> tuple[Any, ...]:
    return call.args[:carried] + call.args[carried + 1 :]


def _roll_chain(chain: list[fx.Node], module: Module, least: int, pairs: bool) -> None:
    """With `pairs`, two calls become a slice too, like their longer neighbours."""
    path, carried = notes(chain[0]).path, _carried(chain)

    def roll(calls: list[fx.Node], container: Path | None, part: Any = None) -> None:
        def trip(_: fx.Node, x: fx.Node, item: Any = None) -> list[fx.Node]:
            return [_call_like(calls[0], carried, x, item)]

        # A slice of a list with a class of its own would need that class's arguments.
        has_class = container is not None and bool(module.at(container).forward)
        _replace_with_loop(calls, trip, container, part, copied=has_class)

    if chain[1:] and path == notes(chain[1]).path:
        return roll(chain, None) if len(chain) >= _MIN_TRIPS else None
    streams = chain[0].args and info(chain[0]).is_tensor
    if not (path[-1].isdigit() and streams) or len(chain) < min(least, 2):
        return
    container = module.at(path[:-1])
    present, indices = container.indices, [int(notes(n).path[-1]) for n in chain]
    only_items = len(present) == len(container.members)
    whole = only_items and indices == present
    if whole and len(chain[0].args) == 1 and not container.forward:
        with chain[-1].graph.inserting_before(chain[-1]):
            call = active().add("call_module", "module", chain[0].args, known=Info())
        notes(call).path = path[:-1]
        _replace(chain, call)
    elif whole and indices[-1] < len(chain) and (path[1:] or len(chain) >= least):
        roll(chain, path[:-1])
    elif only_items:
        # An Identity stands for a lost item, and takes one argument only.
        order = present if len(chain[0].args) == 1 else range(present[-1] + 1)
        following, start = dict(pairwise(order)), 0
        for end in range(1, len(chain) + 1):
            if end == len(chain) or indices[end] != following[indices[end - 1]]:
                stop = indices[end - 1] + 1
                bounds = indices[start] or None, None if stop > present[-1] else stop
                calls, part = chain[start:end], any(bounds) and slice(*bounds)
                if part and len(calls[0].args) == 1 and not container.forward:
                    if len(calls) >= (2 if pairs else _MIN_TRIPS):
                        _replace_with_slice(calls, part)
                elif len(calls) >= _MIN_TRIPS:
                    roll(calls, path[:-1], part)
                start = end


def _replace_with_slice(chain: list[fx.Node], part: slice) -> None:
    """`self.features[:5](x)`."""
    with chain[-1].graph.inserting_before(chain[-1]):
        items = loop_nodes.read_items(notes(chain[0]).path[:-1])
        items = add(operator.getitem, (items, part), MODULES)
        _replace(chain, add(operator.call, (items, *chain[0].args), Info()))


def _replace_with_loop(
    chain: list[fx.Node],
    trip: Callable[..., list[fx.Node]],
    container: Path | None,
    part: Any,
    copied: bool,
) -> None:
    """Loop over a `part` of the `container`; with none, over the number of calls."""
    start, last = chain[0].args[_carried(chain)], chain[-1]
    assert isinstance(start, fx.Node)
    with last.graph.inserting_before(last):
        if container is None:
            [result] = add_for(trip, [(start, info(last))], [], len(chain))
        else:
            items = loop_nodes.read_items(container)
            items = add(list, (items,), MODULES) if part and copied else items
            items = add(operator.getitem, (items, part), MODULES) if part else items
            zipped = items, Info(is_module=True), loop_nodes.item_name(container)
            [result] = add_for(trip, [(start, info(last))], [zipped])
    notes(result.all_input_nodes[0]).maker = notes(last).path
    _replace(chain, result)


def _call_like(
    call: fx.Node, carried: int, x: fx.Node, item: fx.Node | None
) -> fx.Node:
    args = (*call.args[:carried], x, *call.args[carried + 1 :])
    if item:
        return add(operator.call, (item, *args), info(call))
    node = active().add("call_module", "module", args, known=info(call))
    notes(node).path = notes(call).path
    return node


def _replace(chain: list[fx.Node], node: fx.Node) -> None:
    noted, last = notes(node), chain[-1]
    noted.type, noted.maker = info(last), notes(last).path
    noted.values = tuple(value for call in chain for value in notes(call).values)
    last.replace_all_uses_with(node)
    for call in reversed(chain):
        call.graph.erase_node(call)
