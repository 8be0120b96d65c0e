"""Turns nodes that depend on constants alone into stored tensors.

Its users only choose the nodes: `lower` one operator's, and a pass whole chains.
"""

import math
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.evaluate import evaluate
from onnx2fx.ir.nodes import info, stored
from onnx2fx.reader.limits import MAX_FOLDED_BYTES
from onnx2fx.reader.stored import Stored


class Folder:
    def __init__(self) -> None:
        self.left = MAX_FOLDED_BYTES

    def admits(self, node: fx.Node, limit: int, free: int = 0) -> bool:
        """Take room for a tensor of at most `limit` items. `free` ones need none."""
        known = info(node)
        shape = dims.static(known.shape)
        if shape is None or (items := math.prod(shape)) > limit or not known.is_tensor:
            return False
        self.left -= items * (known.dtype or torch.float32).itemsize
        return self.left >= 0 or items <= free

    def fold(self, node: fx.Node, known: dict[fx.Node, Any]) -> Stored | None:
        """None if the node fails, since it may lie in a branch that is never taken."""
        if data := stored(node):
            return data
        try:
            with torch.no_grad():
                data = Stored.of(evaluate(node, known).clone())
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return None
        data.narrow = info(node).narrow
        return data
