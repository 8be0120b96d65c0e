"""Proposes modules where the file records none.

A proposer looks at one graph (the model's, or a body's), and yields groups of its
steps, each before those that lie inside it. A group's path is its name in the module
around it: `("gate",)`, or `("blocks", "0")` for an item of a list. Two groups of one
name there are two calls of one module, so they must use the same weights.
"""

from collections.abc import Callable, Iterable

from onnx2fx.ir.nodes import all_graphs, all_nodes, bodies
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.recover.blocks import blocks
from onnx2fx.recover.cells import unrolled_cells
from onnx2fx.recover.dataflow import Dataflow
from onnx2fx.recover.groups import Group
from onnx2fx.recover.paths import innermost

Proposer = Callable[[Program, Dataflow], Iterable[Group]]

# A later one can propose groups only beside or inside those of an earlier one.
PROPOSERS: list[Proposer] = [blocks, unrolled_cells]


def propose_groups(program: Program) -> None:
    for graph in all_graphs(program.graph):
        flow = Dataflow(graph)
        for propose in PROPOSERS:
            for group in propose(program, flow):
                _accept(group)
        for step in flow.steps:
            for node in (node for body in bodies(step) for node in body.nodes):
                notes(node).scope = notes(node).scope or notes(step).scope


def _accept(group: Group) -> None:
    """Unless it takes in a module that is already known, or a part of one."""
    scope, *others = {notes(node).scope for node in group.steps}
    if not others:
        inner = (*scope, innermost(scope) + group.path)
        nested = (n for s in group.steps for body in bodies(s) for n in all_nodes(body))
        for node in (*group.steps, *nested):
            if notes(node).scope == scope:
                notes(node).scope = inner
