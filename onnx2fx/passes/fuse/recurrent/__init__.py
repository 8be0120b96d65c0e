"""Finds torch's recurrent layers in gates and loops that a file spells out."""

from onnx2fx.ir.nodes import remove_dead_code
from onnx2fx.ir.program import Program
from onnx2fx.passes.fuse.recurrent.calls import finish_calls
from onnx2fx.passes.fuse.recurrent.cells import fuse_cells
from onnx2fx.passes.fuse.recurrent.directions import join_directions
from onnx2fx.passes.fuse.recurrent.loops import fuse_loops
from onnx2fx.passes.fuse.recurrent.unrolled import fuse_unrolled


def fuse_recurrences(program: Program) -> None:
    """One pass, since only its last step makes a masked call one that torch can run."""
    steps = [fuse_cells, fuse_loops, fuse_unrolled, join_directions, finish_calls]
    if program.model.proto.producer_name == "pytorch":
        steps.remove(join_directions)  # two layers there were two modules, with names
    for step in steps:
        if step(program.graph):
            remove_dead_code(program.graph)
