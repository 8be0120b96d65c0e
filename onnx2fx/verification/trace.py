"""Collects onnxruntime's value of everything that the generated code should compute."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from onnx2fx.ir.nodes import all_nodes, info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.ops.custom import CustomOp
from onnx2fx.verification.oracle import Feeds, Oracle

MEMORY_BUDGET = 4 * 2**30

# The types that onnxruntime can hand over. None is a type that is not known.
_PLAIN = {None, torch.float64, torch.float32, torch.float16, torch.bool, torch.uint8}
_PLAIN |= {torch.int8, torch.int16, torch.int32, torch.int64}


def trace(
    oracle: Oracle, program: Program, feeds: Feeds, size: int, scratch: Path
) -> dict[str, torch.Tensor]:
    """If `size`, in bytes, is over the budget, the values are kept in `scratch`."""
    names = [
        name
        for node in program.graph.nodes
        if node.op not in ("placeholder", "get_attr")
        and info(node).is_tensor
        and info(node).dtype in _PLAIN
        and not info(node).narrow
        for name in notes(node).values
    ]
    names = list(dict.fromkeys(names))
    passes = max(1, math.ceil(size / MEMORY_BUDGET))
    values: dict[str, torch.Tensor] = {}
    for index in range(passes):
        part = oracle.values(names[index::passes], feeds)
        part = {name: value for name, value in part.items() if torch.is_tensor(value)}
        if passes > 1:
            save_file(part, file := scratch / f"{index}.safetensors")
            part = load_file(file)  # mapped, not read
        values |= part
    return values


def random_values(program: Program) -> list[str]:
    """The outputs of the random operators, or of the If and Loop nodes around them."""
    drawn = {
        notes(node).origin
        for node in all_nodes(program.graph)
        # Custom operators have the mark only so that their calls are never merged.
        if notes(node).random and not isinstance(node.target, CustomOp)
    }
    return [
        name
        for node in program.model.graph.nodes
        if node in drawn or any(drawn.intersection(g.all_nodes()) for g in node.graphs)
        for name in filter(None, node.outputs)
    ]
