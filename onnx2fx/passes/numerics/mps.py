"""Warns of what torch can't do on MPS. A test holds the rest to its list of kernels."""

import torch

from onnx2fx.ir.nodes import all_nodes, info, op_name
from onnx2fx.ir.program import Program


def warn_of_mps(program: Program) -> None:
    nodes = list(all_nodes(program.graph))
    dtypes = filter(None, (info(node).dtype for node in nodes))
    if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes):
        program.warnings.append(
            "the module needs another device than MPS, which has no float8"
        )
    if torch.__version__ < "2.14" and any(op_name(node) == "det" for node in nodes):
        program.warnings.append(
            "training needs another device than MPS, or torch 2.14, for Det's gradient"
        )
