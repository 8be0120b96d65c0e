"""Finds the dtype that `.half()` and its kin replace."""

from collections import Counter

import torch
from torch import fx

from onnx2fx.graph.nodes import all_nodes, info, layer, placeholders, stored
from onnx2fx.reader.stored import Stored


def model_dtype(graph: fx.Graph) -> torch.dtype | None:
    """That of most of the weights or, with none, of the first float input."""
    weights: dict[Stored, None] = {}
    for node in all_nodes(graph):
        if owner := layer(node):
            weights.update(dict.fromkeys(owner.tensors.values()))
        elif (data := stored(node)) and data.learned:
            weights[data] = None
    sizes = Counter[torch.dtype | None]()
    for data in weights:
        sizes[data.dtype] += data.numel
    ranked = [dtype for dtype, size in sizes.most_common() if size]
    ranked += [info(node).dtype for node in placeholders(graph)]
    return next(
        (d for d in ranked if d and d.is_floating_point and d.itemsize > 1), None
    )
