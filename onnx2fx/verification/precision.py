"""Finds the values of a model that half precision or quantisation has rounded."""

import torch

from onnx2fx.reader.dtypes import ONNX_TYPES
from onnx2fx.reader.model import Graph, Node
from onnx2fx.samples.ports import tensor_type
from onnx2fx.verification.divergence import downstream

RTOL = 1e-4
_COARSE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}  # the coarser one last
_RESHAPING = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}


def coarse_values(graph: Graph) -> dict[str, float]:
    """For each, the share of its scale that this rounding can plausibly reach."""
    found: dict[str, float] = {}
    for dtype, share in _COARSE.items():
        found |= dict.fromkeys(downstream(graph, _sources(graph, dtype)), share)
    return found


def _sources(graph: Graph, dtype: torch.dtype) -> set[str]:
    code = ONNX_TYPES[dtype]
    ports = [*graph.inputs, *graph.outputs]
    names = {port.name for port in ports if tensor_type(port).elem_type == code}
    names.update(name for name, each in graph.constants.items() if each.dtype == dtype)
    for node in graph.nodes:
        is_cast = node.op == "Cast" and node.attributes.get("to") == code
        if is_cast or any(_sources(body, dtype) for body in node.graphs):
            names.update(filter(None, node.outputs))
    return names


def quantises(node: Node) -> bool:
    """Whether its first output is rounded to integers."""
    return node.op.endswith("QuantizeLinear") or node.op.startswith(
        ("QLinear", "QGemm")
    )


def quantisation_step(graph: Graph, name: str) -> float:
    """The step that a value is rounded to; 0 if it isn't quantised."""
    for node in reversed(graph.nodes):
        if name not in node.outputs[:1]:
            continue
        if quantises(node):
            return 1.0
        if node.op == "DequantizeLinear" and node.inputs[1] in graph.constants:
            return float(graph.constants[node.inputs[1]].read().max())
        if node.op in _RESHAPING:
            name = node.inputs[0]
    return 0.0
