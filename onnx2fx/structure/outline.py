"""Gives each call a graph of its own. What crosses its border is passed or returned."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx

from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import (
    all_nodes,
    bodies,
    info,
    layer,
    placeholders,
    results,
    stored,
)
from onnx2fx.graph.notes import Notes, notes
from onnx2fx.structure import hints
from onnx2fx.structure.calls import Call
from onnx2fx.structure.flow import Flow, depth_first, reorder, weights
from onnx2fx.structure.layout import Member, Path
from onnx2fx.structure.paths import is_below

Operand = Callable[[fx.Node], fx.Node]


@dataclass(eq=False)
class Block:
    """One call of a module, with its `forward`."""

    path: Path
    graph: fx.Graph = field(default_factory=fx.Graph)
    # The nodes of the flat graph that its parameters and its results stand for.
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    children: list[Block] = field(default_factory=list)

    def walk(self) -> Iterator[Block]:
        yield self
        for child in self.children:
            yield from child.walk()


def merge_values(graphs: list[fx.Graph]) -> None:
    """The first graph gets printed, so its nodes stand for the others' values too."""
    for nodes in zip(*map(all_nodes, graphs), strict=True):
        values = [value for node in nodes for value in notes(node).values]
        notes(nodes[0]).values = tuple(values)


class Outliner:
    def __init__(
        self,
        graph: fx.Graph,
        flow: Flow,
        homes: Mapping[fx.Node, Call],
        paths: Mapping[Member, Path],
    ) -> None:
        self.graph, self.flow, self.paths = graph, flow, paths
        live = depth_first([graph.output_node()], lambda node: node.all_input_nodes)
        self.live = set(live)
        self.inputs = {node: index for index, node in enumerate(placeholders(graph))}
        self.sizes: dict[Call, list[fx.Node]] = {}
        for node in live:
            if node in flow.sizes:
                self.sizes.setdefault(homes[node], []).append(node)

    def outline(self, call: Call) -> Block:
        block = Block(call.path)
        sizes = [n for each, _ in call.walk() for n in self.sizes.get(each, [])]
        # A step that was only measured is dead if its size is now read elsewhere.
        nodes = [*filter(self.live.__contains__, call.steps), *sizes]
        if call.path:
            inside = set(nodes)
            block.inputs = self._inputs(call, nodes, inside)
            block.outputs = [
                node
                for node in nodes
                if any(user not in inside and user in self.live for user in node.users)
            ]
            block.outputs.sort(key=lambda node: not _is_activation(node))
        else:
            block.inputs, block.outputs = (
                placeholders(self.graph),
                [*results(self.graph)],
            )
        writer = _Writer(block, self.paths)
        for item in call.items:
            if isinstance(item, Call):
                if not self.live.isdisjoint(item.steps):
                    writer.add_call(self.outline(item))
            elif item in self.live:
                writer.local(item)
        block.graph.output(tuple(map(writer.local, block.outputs)))
        reorder(block.graph)
        return block

    def _inputs(
        self, call: Call, nodes: list[fx.Node], inside: set[fx.Node]
    ) -> list[fx.Node]:
        found: dict[object, fx.Node] = {}
        for node in nodes:
            for operand in node.all_input_nodes:
                data = stored(operand)
                if operand not in inside and not (
                    data and is_below(self.paths[data], call.path)
                ):
                    found.setdefault(_identity(operand), operand)
        inputs = list(found.values())
        if not call.path[-1].isdigit() and all(n in self.inputs for n in inputs):
            return sorted(inputs, key=self.inputs.__getitem__)
        # First the main stream, which the first layer takes; last what layers share.
        first = sorted(filter(weights, call.steps), key=_is_lookup)[:1]
        stream = set(
            depth_first(first, lambda n: n.all_input_nodes if n in inside else ())
        )
        return sorted(
            inputs,
            key=lambda n: (
                info(n).host,
                n not in stream,
                n not in stream and hints.is_shared(n),
            ),
        )


def _is_lookup(node: fx.Node) -> bool:
    """An embedding may come first and yet be a side branch, as a position bias is."""
    return not any(map(_is_activation, node.all_input_nodes))


def _is_activation(node: fx.Node) -> bool:
    known = info(node)
    is_float = known.is_tensor and known.dtype and known.dtype.is_floating_point
    return bool(is_float) and not stored(node) and notes(node).name != "mask"


def _identity(node: fx.Node) -> object:
    """Each use of a stored tensor has its own node, but it is passed once."""
    return stored(node) or node


class _Writer:
    """Copies nodes of the flat graph into a block's."""

    def __init__(self, block: Block, paths: Mapping[Member, Path]) -> None:
        self.block, self.paths = block, paths
        self.copies: dict[object, fx.Node] = {}
        for outer in block.inputs:
            node = self.copies[_identity(outer)] = block.graph.placeholder("value")
            node.target = node.name
            node.meta["notes"] = (
                Notes(info(outer)) if block.path else notes(outer).copy()
            )

    def local(self, outer: fx.Node) -> fx.Node:
        def lacking(node: fx.Node) -> list[fx.Node]:
            return [n for n in node.all_input_nodes if _identity(n) not in self.copies]

        # Operands first, since a chain of sizes may be longer than Python's stack.
        if _identity(outer) not in self.copies:
            for node in depth_first([outer], lacking):
                if (key := _identity(node)) not in self.copies:
                    self.copies[key] = self._copy(node, self.block.graph, self.local)
        return self.copies[_identity(outer)]

    def add_call(self, child: Block) -> None:
        graph = self.block.graph
        self.block.children.append(child)
        args = tuple(map(self.local, child.inputs))
        call = graph.create_node("call_module", "block", args, name="v")
        notes(call).path = child.path[len(self.block.path) :]
        notes(call).type = Info(parts=tuple(map(info, child.outputs)))
        for index, outer in enumerate(child.outputs):
            node = call
            if len(child.outputs) > 1:
                node = graph.call_function(operator.getitem, (call, index))
            notes(node).type, node.meta["outer"] = info(outer), outer
            noun = hints.describe(outer) if info(outer).host else hints.noun(outer)
            if noun := notes(outer).name or noun:
                notes(node).role = noun
            self.copies[_identity(outer)] = node

    def _copy(self, outer: fx.Node, graph: fx.Graph, operand: Operand) -> fx.Node:
        args, kwargs = fx.map_arg((outer.args, outer.kwargs), operand)
        node = graph.create_node(outer.op, outer.target, name="v")
        node.args, node.kwargs, node.meta = (
            args,
            kwargs,
            {"notes": notes(outer).copy(), "outer": outer},
        )
        if member := stored(outer) or layer(outer):
            notes(node).path = self.paths[member][len(self.block.path) :]
        if bodies(outer):
            notes(node).bodies = tuple(map(self._copy_body, bodies(outer)))
        return node

    def _copy_body(self, body: fx.Graph) -> fx.Graph:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in body.nodes:
            copies[node] = self._copy(node, graph, copies.__getitem__)
        return graph
