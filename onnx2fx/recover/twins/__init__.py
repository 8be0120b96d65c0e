"""Weaves the two bodies of an `if` into one graph, where they use the same weights.

A merged decoder holds one model twice, traced with a cache and without. What both
bodies compute is computed once, and a small `if` is left where they differ. However
the nodes are paired, each path still makes its own body's calls on the same values.
"""

from onnx2fx.ir import control
from onnx2fx.ir.nodes import remove_dead_code
from onnx2fx.ir.program import Program
from onnx2fx.recover.twins.pairs import Twins
from onnx2fx.recover.twins.plan import plan
from onnx2fx.recover.twins.weave import weave


def weave_branches(program: Program) -> None:
    graph = program.graph
    for branch in list(graph.find_nodes(op="call_function", target=control.branch)):
        twins = Twins(branch)
        if twins.pair_up() and (found := plan(twins)):
            weave(twins, found)
            remove_dead_code(graph)
