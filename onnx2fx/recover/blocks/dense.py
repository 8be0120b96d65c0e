"""Makes the layers of a dense block alike."""

from torch import fx

from onnx2fx.ir.nodes import all_nodes, info, op_name
from onnx2fx.ir.ops import op_of
from onnx2fx.ir.program import Program
from onnx2fx.recover.blocks import has_no_tree


def extend_concatenations(program: Program) -> None:
    """`cat([a, b, c])` is `cat([ab, c])` where `ab` was made before.

    Each layer then takes one tensor and returns it with its own features added.
    """
    made: dict[tuple[object, ...], fx.Node] = {}
    for node in all_nodes(program.graph) if has_no_tree(program) else ():
        if op_name(node) == "cat" and isinstance(tensors := node.args[0], list | tuple):
            axis = node.kwargs.get("dim", op_of(node).parameters["dim"])
            rest = node.args[1:], axis, info(node).dtype
            if before := made.get((*tensors[:-1], rest)):
                node.update_arg(0, [before, tensors[-1]])
            made[*tensors, rest] = node
