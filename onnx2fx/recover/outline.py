"""Gives each group a graph of its own. What crosses its border is passed or returned.

The flat graph is copied, not cut up, since a module may have to be given up again.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Invocation, Module
from onnx2fx.ir.nodes import (
    all_graphs,
    all_nodes,
    bodies,
    info,
    placeholders,
    results,
    stored,
)
from onnx2fx.ir.notes import Notes, Path, Scope, create, notes
from onnx2fx.ir.program import Program
from onnx2fx.ir.pruning import prune
from onnx2fx.recover import roles, signature
from onnx2fx.recover.arguments import name_shared_values, order_arguments
from onnx2fx.recover.dataflow import Dataflow, depth_first, members, reorder
from onnx2fx.recover.groups import Group, group_steps
from onnx2fx.recover.paths import innermost, is_below
from onnx2fx.recover.placement import PathTable, place_layers, place_tensors
from onnx2fx.recover.sizes import localise


def outline(program: Program, flat: bool) -> None:
    """Replace the flat graph with a tree of modules."""
    layers = place_layers(program, flat)
    outliner = _Outliner(program, layers)
    while dissolved := outliner.attempt():
        outliner.dissolved |= dissolved
    root = program.root = Module()
    for path, member in outliner.table.members.items():
        root.at(path[:-1]).members[path[-1]] = member
    for path, calls in outliner.calls.items():
        module = root.at(path)
        module.forward = calls[0][0]
        module.calls = [invocation for _, invocation in calls]
        merge_values([graph for graph, _ in calls])
        if any(map(bodies, module.forward.nodes)):
            prune(module.forward)  # of sizes that are now read elsewhere
    name_shared_values(root, outliner.originals)


def merge_values(graphs: list[fx.Graph]) -> None:
    """The first graph gets printed, so its nodes stand for the others' values too."""
    for nodes in zip(*map(all_nodes, graphs), strict=True) if graphs[1:] else ():
        notes(nodes[0]).values = tuple(v for node in nodes for v in notes(node).values)


@dataclass
class _Region:
    """A graph that has groups in it: the model's, or a body's."""

    flow: Dataflow
    root: Group
    live: set[fx.Node] = field(default_factory=set)
    sizes: dict[Group, list[fx.Node]] = field(default_factory=dict)

    def read_sizes_locally(self) -> None:
        output = self.flow.graph.output_node()
        homes = localise(self.root, self.flow, output)
        live = depth_first([output], lambda node: node.all_input_nodes)
        self.live = set(live)
        for node in filter(self.flow.sizes.__contains__, live):
            self.sizes.setdefault(homes.get(node, self.root), []).append(node)

    def nodes(self, group: Group) -> list[fx.Node]:
        # A step that was only measured is dead if its size is now read elsewhere.
        sizes = (n for each, _ in group.walk() for n in self.sizes.get(each, []))
        return [*filter(self.live.__contains__, group.steps), *sizes]


class _Outliner:
    def __init__(self, program: Program, layers: PathTable) -> None:
        self.graph, self.layers = program.graph, layers
        self.flows = {graph: Dataflow(graph) for graph in all_graphs(self.graph)}
        self.dissolved: set[Path] = set()

    def attempt(self) -> set[Path]:
        """Outline all groups, unless some must first be dissolved: return those."""
        self.regions: dict[fx.Graph, _Region] = {}
        self.table = self.layers.copy()
        scopes = dict(self._group(self.graph, (), ()))
        place_tensors(self.graph, scopes, self.table)
        # Nothing is passed to a body, and a tensor that it shares has only now a home.
        if cut_off := {
            level
            for node, scope in scopes.items()
            if bodies(node)
            for level in set(scope) - set(_reaching(node, scope, self.table))
        }:
            return cut_off
        for region in self.regions.values():
            region.read_sizes_locally()
        self.calls = defaultdict[Path, list[tuple[fx.Graph, Invocation]]](list)
        self.originals: dict[fx.Node, fx.Node] = {}  # of each copied node
        steps, inputs = self.flows[self.graph].steps, placeholders(self.graph)
        whole = Invocation(steps, inputs, [*results(self.graph)])
        self.calls[()].append((self._copy_graph(self.graph, ()), whole))
        reorder(self.calls[()][0][0])
        # A module has one `forward`, so its calls must not differ.
        return {
            path
            for path, calls in self.calls.items()
            if calls[1:] and len({signature.of_graph(g) for g, _ in calls}) > 1
        }

    def _group(
        self, graph: fx.Graph, around: Scope, wanted: Scope
    ) -> Iterator[tuple[fx.Node, Scope]]:
        """Group a graph whose step `wanted` one scope and got the scope `around`."""
        yield from ((node, around) for node in graph.nodes)
        steps, base = [(node, around) for node in graph.nodes], innermost(around)
        if flow := self.flows.get(graph):
            levels = {
                node: [
                    level
                    for level in _reaching(node, notes(node).scope, self.layers)
                    if is_below(level, base)
                    and level not in wanted
                    and level not in self.dissolved
                ]
                for node in flow.steps
            }
            if graph is self.graph or any(levels.values()):
                root = group_steps(flow, base, levels)
                self.regions[graph] = _Region(flow, root)
                groups = list(root.walk(around))
                self.table.add_modules(group.path for group, _ in groups)
                steps = [(n, scope) for group, scope in groups for n in group.own_steps]
        for node, scope in steps:
            yield node, scope
            for body in bodies(node):
                yield from self._group(body, scope, notes(node).scope)

    def _copy_graph(self, graph: fx.Graph, path: Path) -> fx.Graph:
        """The model's graph or a body, as a part of the module at `path`."""
        copier = _Copier(self, path)
        if region := self.regions.get(graph):
            for node in placeholders(graph):
                copier.add_input(node, notes(node).copy())
            self._fill(copier, region, region.root)
        else:
            for node in graph.nodes:
                if node.op != "output":
                    copier.copies[node] = copier.copy(node)
        return copier.finish(results(graph))

    def _fill(self, copier: _Copier, region: _Region, group: Group) -> None:
        for item in group.items:
            if isinstance(item, fx.Node):
                if item in region.live:
                    copier.local(item)
            elif not region.live.isdisjoint(item.steps):
                copier.add_call(item.path, self._outline(region, item))

    def _outline(self, region: _Region, group: Group) -> Invocation:
        nodes = region.nodes(group)
        inside, passed = set(nodes), dict[object, fx.Node]()
        for operand in (operand for node in nodes for operand in node.all_input_nodes):
            data = stored(operand)
            own = data and is_below(self.table.paths[data], group.path)
            if not own and operand not in inside:
                passed.setdefault(_identity(operand), operand)
        outputs = [
            node
            for node in nodes
            if any(user not in inside and user in region.live for user in node.users)
        ]
        outputs.sort(key=lambda node: not roles.is_activation(node))
        inputs = order_arguments([*passed.values()], group, inside)
        invocation = Invocation(nodes, inputs, outputs)
        copier = _Copier(self, group.path)
        self.calls[group.path].append((copier.graph, invocation))
        for node in inputs:
            copier.add_input(node, Notes(info(node)))
        self._fill(copier, region, group)
        reorder(copier.finish(tuple(outputs)))
        return invocation


def _reaching(node: fx.Node, scope: Scope, table: PathTable) -> Scope:
    """A module can only call its own layers. Others' tensors can be passed to it."""
    needed = [
        table.paths[member]
        for member in members(node)
        if member in table.paths and (isinstance(member, Layer) or bodies(node))
    ]
    return tuple(
        level
        for level in scope
        if all(is_below(path, level) for path in needed) and table.may_hold(level)
    )


def _identity(node: fx.Node) -> object:
    """Each use of a stored tensor has its own node, but it is passed once."""
    return stored(node) or node


@dataclass
class _Copier:
    """Copies nodes of the flat graph into a graph of the module at `path`."""

    outliner: _Outliner
    path: Path
    graph: fx.Graph = field(default_factory=fx.Graph)
    copies: dict[object, fx.Node] = field(default_factory=dict)

    def add_input(self, outer: fx.Node, noted: Notes) -> None:
        node = create(self.graph, "placeholder", "value", noted=noted)
        self.copies[_identity(outer)] = node

    def local(self, outer: fx.Node) -> fx.Node:
        """The copy of `outer`. Sizes and stored tensors are copied on demand."""
        if outer in self.copies:
            return self.copies[outer]
        for node in depth_first([outer], self._missing_operands):
            if _identity(node) not in self.copies:
                self.copies[_identity(node)] = self.copy(node)
        return self.copies[_identity(outer)]

    def _missing_operands(self, node: fx.Node) -> list[fx.Node]:
        return [n for n in node.all_input_nodes if n not in self.copies]

    def copy(self, outer: fx.Node) -> fx.Node:
        args, kwargs = fx.map_arg((outer.args, outer.kwargs), self.local)
        noted = notes(outer).copy(scope=())
        if noted.member:
            noted.path = self.outliner.table.paths[noted.member][len(self.path) :]
        copy_graph = self.outliner._copy_graph
        noted.bodies = tuple(copy_graph(body, self.path) for body in noted.bodies)
        node = create(self.graph, outer.op, outer.target, args, kwargs, noted)
        self.outliner.originals[node] = outer
        return node

    def add_call(self, path: Path, invocation: Invocation) -> None:
        args, outputs = tuple(map(self.local, invocation.inputs)), invocation.outputs
        noted = Notes(Info(parts=tuple(map(info, outputs))))
        noted.path = path[len(self.path) :]
        node = call = create(self.graph, "call_module", "module", args, noted=noted)
        for index, outer in enumerate(outputs):
            if len(outputs) > 1:
                node = create(
                    self.graph, "call_function", operator.getitem, (call, index)
                )
            role = roles.describe(outer) if info(outer).host else roles.noun(outer)
            notes(node).type, notes(node).role = info(outer), notes(outer).name or role
            self.copies[_identity(outer)] = node
            self.outliner.originals[node] = outer

    def finish(self, outputs: tuple[fx.node.Argument, ...]) -> fx.Graph:
        self.graph.output(fx.map_arg(outputs, self.local))
        return self.graph
