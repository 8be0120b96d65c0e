"""The floats that a model's quantised values stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch

from onnx2fx.reader.model import Graph
from onnx2fx.verification.precision import quantises

_CODES = torch.int8, torch.uint8, torch.int16, torch.uint16


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int

    def floats(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.float() - self.zero_point) * self.scale

    def codes(self, x: torch.Tensor) -> torch.Tensor | None:
        """None unless every item of `x` is exactly on the grid."""
        codes = (x / self.scale).round() + self.zero_point
        return codes if torch.equal(self.floats(codes), x) else None


def grids(graph: Graph, values: Mapping[str, torch.Tensor]) -> dict[str, Grid]:
    """Of the values that a node rounds with one scale."""

    def lone(name: str) -> torch.Tensor | None:
        stored = graph.constants.get(name)
        value = stored.read() if stored and stored.numel == 1 else values.get(name)
        return value if value is not None and value.numel() == 1 else None

    found = {}
    for node in filter(quantises, graph.nodes):
        codes = values.get(node.outputs[0])
        if codes is None or codes.dtype not in _CODES or not codes.numel():
            continue
        # The result's scale is the last float operand, and its zero point the next.
        names = node.inputs[:2] if node.op == "QLinearConcat" else node.inputs[1:]
        for scale, zero in pairwise([*map(lone, names), None]):
            if scale is not None and scale.is_floating_point():
                shift = 0 if zero is None else int(zero)
                found[node.outputs[0]] = Grid(float(scale), shift)
    return found
