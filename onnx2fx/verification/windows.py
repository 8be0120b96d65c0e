"""Tells whether an input is large enough for a model's pools and convolutions.

onnxruntime answers even where a window is larger than what it slides over, with an
empty tensor or a part of the window. torch raises an error there.
"""

from collections.abc import Sequence

import onnx

from onnx2fx.reader.model import Graph, Node

_SLIDING = {"MaxPool", "AveragePool", "LpPool", "Conv"}


def expose_shapes(proto: onnx.ModelProto, graph: Graph) -> dict[str, Node]:
    """Adds an output for the shape that each window slides over."""
    reachable = {name for node in proto.graph.node for name in node.output}
    exposed: dict[str, Node] = {}
    for node in graph.nodes:
        has_window = node.op in _SLIDING and "kernel_shape" in node.attributes
        if has_window and not node.domain and node.outputs[0] in reachable:
            name = f"onnx2fx.window.{len(exposed)}"
            proto.graph.node.add(op_type="Shape", input=node.inputs[:1], output=[name])
            proto.graph.output.add(name=name)
            exposed[name] = node
    return exposed


def window_fits(node: Node, shape: Sequence[int]) -> bool:
    if str(node.attributes.get("auto_pad")).startswith("SAME"):
        return True
    kernel = node.attributes["kernel_shape"]
    rank, get = len(kernel), node.attributes.get
    dilations, pads = get("dilations") or [1] * rank, get("pads") or [0] * 2 * rank
    # In ceil mode, a window may hang over the end by less than one stride.
    strides = (get("ceil_mode") and get("strides")) or [1] * rank
    return all(
        size + pads[axis] + pads[axis + rank] + strides[axis] - 1
        > (kernel[axis] - 1) * dilations[axis]
        for axis, size in enumerate(shape[2:])
    )
