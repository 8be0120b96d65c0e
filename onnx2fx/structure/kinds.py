"""What sort of step a node is, for naming and laying out code."""

from torch import fx

from onnx2fx.graph.nodes import layer, op_name

ACTIVATIONS = frozenset(
    "relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid tanh softplus "
    "hardswish hardsigmoid hardtanh".split()
)
VIEWS = frozenset(
    "getitem unsqueeze squeeze to expand reshape view flatten unflatten permute "
    "transpose".split()
)
ATTENTION = "scaled_dot_product_attention"


def layer_name(node: fx.Node) -> str:
    """The name of the `torch.nn` class that `node` calls, if any."""
    called = layer(node)
    return called.cls.__name__ if called else ""


def is_norm(node: fx.Node) -> bool:
    return "Norm" in layer_name(node) or op_name(node).endswith("_norm")
