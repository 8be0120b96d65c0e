"""How far onnxruntime's InstanceNormalization is itself from the exact result.

It sums a whole image in float32, which loses digits if the mean is far from zero.
"""

from collections.abc import Mapping
from typing import Any

import torch

from onnx2fx.reader.model import Graph
from onnx2fx.reader.tensors import from_numpy


def own_errors(graph: Graph, values: Mapping[str, Any]) -> dict[str, float]:
    """By the norm's result: its largest distance from float64, on the same operand."""
    found = {}
    for node in (node for node in graph.nodes if node.op == "InstanceNormalization"):
        names = *node.inputs, *node.outputs
        known = {n: graph.constants[n].read() for n in names if n in graph.constants}
        given = {name: values[name] for name in names if name in values}
        known |= {
            n: v if torch.is_tensor(v) else from_numpy(v) for n, v in given.items()
        }
        if len(known) == len(set(names)) and known[names[0]].numel():
            x, weight, bias, y = (known[name].double() for name in names)
            x, eps = x.flatten(2), node.attributes.get("epsilon", 1e-5)
            variance, mean = torch.var_mean(x, 2, correction=0, keepdim=True)
            x = (x - mean) * (weight[:, None] / (variance + eps).sqrt()) + bias[:, None]
            found[names[-1]] = float((y.flatten(2) - x).nan_to_num(0, 0, 0).abs().max())
    return found
