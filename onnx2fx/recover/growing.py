"""A list that grows by one result for each layer, as in DenseNet and YOLO's blocks."""

import operator
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import containers
from onnx2fx.ir.containers import sequence_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import all_graphs, all_nodes, info, op_name, placeholders
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover.loop_nodes import MODULES, add, add_for, item_name, read_items
from onnx2fx.recover.paths import common_prefix

_NAME = "features"


def lift_growing_joins(program: Program) -> None:
    """Layers that each join one more tensor differ, until their caller joins them."""
    for graph in all_graphs(program.graph):
        joins = {
            (*_items(n), _dim(n)): n
            for n in graph.nodes
            if op_name(n) == "cat" and _items(n)
        }
        for (*items, dim), node in joins.items():
            if shorter := joins.get((*items[:-1], dim)):
                for each in (shorter, node):
                    scopes = (notes(n).scope for n in (each, _items(each)[-1]))
                    notes(each).scope = common_prefix(scopes)


def roll_growing(graph: fx.Graph, module: Module, least: int) -> None:
    """Where a join ends with the results of all the `least` or more items of a list."""
    for join in [node for node in graph.nodes if has(node, Trait.JOIN)]:
        items = [] if join._erased else _items(join)
        if not items or items[-1].op != "call_module":
            continue
        path = notes(items[-1]).path[:-1]
        names = module.at(path).item_names
        first, calls = items[: -len(names)], items[-len(names) :]
        whole = [notes(n).path for n in calls] == [(*path, name) for name in names]
        if first and whole and len(calls) >= least and info(calls[0]).is_tensor:
            with graph.inserting_before(join):
                _roll(join, first, calls, names[0].isdigit())


def _roll(
    join: fx.Node, first: list[fx.Node], calls: list[fx.Node], listed: bool
) -> None:
    items, given = [*first, *calls], [call.args[:1] for call in calls]
    chained = given == [(node,) for node in items[len(first) - 1 : -1]]
    joins: list[Any] = [] if chained else [args[0] for args in given if args]
    dense = len(joins) == len(calls) and all(
        _is_join(node, items[:count], join)
        for count, node in enumerate(joins, len(first))
    )
    inside = {join, *calls, *joins}
    if not (chained or dense) or len({call.args[1:] for call in calls}) > 1:
        return
    if not all(inside.issuperset(call.users) for call in calls):
        return
    known, path = sequence_of(Info(info(join).dtype)), notes(calls[0]).path[:-1]

    def trip(_: fx.Node, tensors: fx.Node, layer: fx.Node) -> list[fx.Node]:
        tensor = Info(info(join).dtype)
        if chained:
            x = add(operator.getitem, (tensors, -1), tensor)
        else:
            x = add(torch.cat, (tensors, *join.args[1:]), tensor, **join.kwargs)
        y = add(operator.call, (layer, x, *calls[0].args[1:]), tensor)
        return [add(containers.appended, (tensors, y), known)]

    layers = read_items(path)
    layers = layers if listed else add(containers.children, (layers,), MODULES)
    start = add(list, (_whole_split(first, inside) or first,), known)
    zipped = layers, Info(is_module=True), item_name(path)
    [result] = add_for(trip, [(start, known)], [zipped])
    notes(result).name = _NAME
    join.update_arg(0, result)
    erase_unused([*items])


def pass_lists_whole(module: Module) -> None:
    """Let layers take the list that the loop joins for each of them."""
    assert module.forward
    for loop in [node for node in all_nodes(module.forward) if notes(node).bodies]:
        for join in (
            notes(loop).bodies[0].find_nodes(op="call_function", target=torch.cat)
        ):
            calls = [user for user in join.users if user.target is operator.call]
            if not calls or not isinstance(tensors := join.args[0], fx.Node):
                continue
            source: Any = loop.args[4]
            source = source[0].args[0] if source[0].args else source[0]
            layers = list(module.at(notes(source).path).members.values())
            graphs = [
                each.forward
                for each in layers
                if isinstance(each, Module) and each.forward and not each.sequential
                if len(each.calls) == 1
            ]
            if len(graphs) == len(layers):
                for graph in graphs:
                    _join_first(graph, join)
                join.replace_all_uses_with(tensors)
                join.graph.erase_node(join)


def _join_first(graph: fx.Graph, like: fx.Node) -> None:
    inputs = placeholders(graph)
    x, known = inputs[0], info(inputs[0])
    with graph.inserting_after(inputs[-1]):
        args, kwargs = (None, *like.args[1:]), dict(like.kwargs)
        join = create(graph, "call_function", torch.cat, args, kwargs, Notes(known))
    x.replace_all_uses_with(join)
    join.update_arg(0, x)
    notes(x).type, notes(x).name = sequence_of(Info(known.dtype)), _NAME


def _items(join: fx.Node) -> list[fx.Node]:
    items: Any = join.args[0]
    return [] if isinstance(items, fx.Node) else list(items)


def _dim(join: fx.Node) -> object:
    return join.args[1:], tuple(join.kwargs.items())


def _is_join(node: Any, items: list[fx.Node], like: fx.Node) -> bool:
    if op_name(like) != "cat" or [node] == items:
        return op_name(like) == "cat"
    alike = op_name(node) == "cat" and _dim(node) == _dim(like)
    return alike and len(node.users) == 1 and _items(node) == items


def _whole_split(first: list[fx.Node], inside: set[fx.Node]) -> fx.Node | None:
    """The split whose parts these are, if they are all of them and go nowhere else."""
    split: Any = first[0].args[0] if op_name(first[0]) == "getitem" else None
    parts = range(len(info(split).parts or ()) if has(split, Trait.SPLIT) else 0)
    whole = [node.args for node in first] == [(split, index) for index in parts]
    return split if whole and all(inside.issuperset(n.users) for n in first) else None
