"""Passes that keep results right in half precision, and at the limits of a float."""

import torch
from torch import fx

from onnx2fx.ir.nodes import all_graphs
from onnx2fx.passes.numerics.defaults import cast_defaults
from onnx2fx.passes.numerics.fourier import widen_transforms
from onnx2fx.passes.numerics.model_dtype import model_dtype
from onnx2fx.passes.numerics.positions import pin_positions


def allow_other_dtypes(root: fx.Graph) -> None:
    """Add the casts that keep the model right after `.half()` or `.bfloat16()`."""
    dtype = model_dtype(root)
    if dtype is None or dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return
    pin_positions(root, dtype)
    for graph in all_graphs(root):
        if dtype == torch.float32:
            cast_defaults(graph)
        widen_transforms(graph, dtype)
