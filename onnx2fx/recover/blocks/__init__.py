"""Finds a graph's modules from its data flow. `docs/structure.md` has the method.

`regions` nests the steps between each fork and its join, `motifs` finds the blocks
along each of the `chains`, `arrange` and `backbone` say which of those are modules and
what they are called, and `members` turns that into paths.
"""

from collections.abc import Iterator
from itertools import islice

from onnx2fx.ir.nodes import all_graphs
from onnx2fx.ir.program import Program, Record
from onnx2fx.recover.blocks.backbone import arrange_model
from onnx2fx.recover.blocks.members import Members
from onnx2fx.recover.blocks.regions import find_regions
from onnx2fx.recover.dataflow import Dataflow
from onnx2fx.recover.groups import Group


def blocks(program: Program, flow: Dataflow) -> Iterator[Group]:
    """Of the model and its bodies at once, since their members may share a module."""
    if program.record is Record.NONE and flow.graph is program.graph:
        flows = [flow, *map(Dataflow, islice(all_graphs(flow.graph), 1, None))]
        trees = {each: arrange_model(find_regions(each), each) for each in flows}
        members = Members(program, [part for tree in trees.values() for part in tree])
        for each, parts in trees.items():
            yield from members.groups(parts, each)
