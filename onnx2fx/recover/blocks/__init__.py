"""Finds a graph's modules from its data flow. `docs/structure.md` has the method.

`regions` nests the steps between each fork and its join. Along the `chains` in each,
`motifs` and `plain` find units and blocks. `inside`, `backbone` and `head` say which
of those are modules and what they are called, and `members` turns that into paths.
"""

from collections.abc import Iterator

from onnx2fx.ir.control import branch
from onnx2fx.ir.nodes import all_nodes, bodies
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program, Record
from onnx2fx.recover.blocks.chains import flattened
from onnx2fx.recover.blocks.members import Members
from onnx2fx.recover.blocks.model import arrange_model
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.dataflow import Dataflow
from onnx2fx.recover.groups import Group

_ARMS = ("then_branch", "else_branch")
_MIN_ARM = 3  # kernels; fewer read well inside the `if`


def has_no_tree(program: Program) -> bool:
    """Whether the file's names, if it has any, show no modules."""
    scopes = (notes(node).scope for node in all_nodes(program.graph))
    return program.record in (Record.NONE, Record.WEIGHTS) and not any(scopes)


def blocks(program: Program, flow: Dataflow) -> Iterator[Group]:
    """Of the model and its bodies at once, since their members may share a module."""
    if flow.graph is program.graph and has_no_tree(program):
        trees = {flow: arrange_model(flow)}
        for node in all_nodes(flow.graph):
            for index, body in enumerate(map(Dataflow, bodies(node))):
                trees[body] = arrange_model(body)
                if node.target is branch and len(kernels_in(trees[body])) >= _MIN_ARM:
                    trees[body] = [Part.of(Kind.RUN, trees[body]).called(_ARMS[index])]
        members = Members(program, flattened(trees.values()))
        for each, parts in trees.items():
            yield from members.groups(parts, each)
