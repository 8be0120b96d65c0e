"""Passes that keep results right in half precision, and at the limits of a float."""

from torch import fx

from onnx2fx.graph.nodes import all_graphs, all_nodes, stored
from onnx2fx.passes.numerics.casts import is_float32
from onnx2fx.passes.numerics.defaults import cast_defaults
from onnx2fx.passes.numerics.fourier import widen_transforms
from onnx2fx.passes.numerics.positions import pin_positions


def allow_other_dtypes(root: fx.Graph) -> None:
    """Add the casts that keep the model right after `.half()` or `.bfloat16()`."""
    if any(map(_brings_float32, all_nodes(root))):
        for graph in all_graphs(root):
            pin_positions(graph)
            cast_defaults(graph)
            widen_transforms(graph)


def _brings_float32(node: fx.Node) -> bool:
    """Whether this is an input or a weight that `.half()` would change."""
    data = stored(node)
    return is_float32(node) and (data.learned if data else node.op == "placeholder")
