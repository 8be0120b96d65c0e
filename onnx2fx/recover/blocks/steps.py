"""What one step does, as far as the structure around it goes."""

import math
from enum import Enum, auto

from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import bodies, info, layer, op_name, stored
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.dataflow import members

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Layers whose constructor takes one of these hold a kernel, a matrix or a table.
_WIDTHS = {"in_channels", "in_features", "num_embeddings", "input_size"}
_NO_KERNEL = Trait.BROADCASTS | Trait.JOIN | Trait.SELECTS | Trait.NORM


class Kernel(Enum):
    """What a step with a learned kernel, matrix or table mixes."""

    POINTWISE = auto()  # the features of one position
    DEPTHWISE = auto()  # the positions of one feature
    SPATIAL = auto()
    LOOKUP = auto()
    OTHER = auto()  # a recurrent layer, or a branch or loop with kernels in it


def kernel_of(node: fx.Node) -> Kernel | None:
    called = layer(node)
    if bodies(node):
        inner = (each for body in bodies(node) for each in body.nodes)
        return Kernel.OTHER if any(map(kernel_of, inner)) else None
    if has(node, Trait.LOOKUP) or (called and "num_embeddings" in called.arguments):
        return Kernel.LOOKUP
    if called and "input_size" in called.arguments:
        return Kernel.OTHER
    shape = _weight_shape(node)
    if shape is None:
        return None
    if math.prod(shape[2:]) == 1:
        return Kernel.POINTWISE
    channels = (info(node.all_input_nodes[0]).shape or ())[1:2]
    return Kernel.DEPTHWISE if shape[1] == 1 and channels != (1,) else Kernel.SPATIAL


def _weight_shape(node: fx.Node) -> tuple[int, ...] | None:
    if called := layer(node):
        shapes = [data.shape for data in called.tensors.values()]
        has_kernel = shapes and not _WIDTHS.isdisjoint(called.arguments)
        return max(shapes, key=len) if has_kernel else None
    if has(node, _NO_KERNEL) or all(map(stored, node.all_input_nodes)):
        return None
    if has(node, Trait.KERNEL) and isinstance(weight := node.args[1], fx.Node):
        return tuple(d if isinstance(d, int) else 2 for d in info(weight).shape or ())
    shapes = [m.shape for m in members(node) if not isinstance(m, Layer)]
    return next((s for s in shapes if sum(dim > 1 for dim in s) > 1), None)


def attends(node: fx.Node) -> bool:
    """Whether it is attention, or the softmax of one that is spelled out."""
    if op_name(node) != "softmax":
        return has(node, Trait.ATTENTION)
    users = [*node.users, *(each for user in node.users for each in user.users)]
    products = (user for user in users if op_name(user) in ("matmul", "einsum"))
    return any(not any(map(stored, each.all_input_nodes)) for each in products)


def mixes_tokens(node: fx.Node) -> bool:
    """Whether it is a matrix across positions, just after a norm of their features."""
    called = layer(node)
    if not called or "in_features" not in called.arguments:
        return False
    turned = node.all_input_nodes[0]
    if op_name(turned) not in ("transpose", "permute") or info(turned).rank != 3:
        return False
    normed = turned.all_input_nodes[0]
    sizes = {(info(each).shape or ())[-1:] for each in (normed, turned)}
    return name_of(normed) in ("LayerNorm", "RMSNorm") and len(sizes) > 1


def upsamples(node: fx.Node) -> bool:
    if called := layer(node):
        return called.cls in _TRANSPOSED and called.arguments.get("stride", 1) != 1
    name = op_name(node)
    return name in ("interpolate", "pixel_shuffle") or name.startswith("resize.")


def activates(node: fx.Node) -> bool:
    called = layer(node)
    if called:
        return called.cls is nn.PReLU
    return has(node, Trait.ACTIVATION) or op_name(node) in ("prelu", "clamp")


def rearranges(node: fx.Node) -> bool:
    return has(node, Trait.SELECTS | Trait.JOIN | Trait.SPLIT)


def resamples(node: fx.Node) -> bool:
    called = layer(node)
    stride: object = (called.arguments if called else node.kwargs).get("stride", 1)
    return stride != 1 or upsamples(node) or "pool" in op_name(node)


def pads(node: fx.Node) -> bool:
    return op_name(node) == "pad" or op_name(node).startswith("padding.")


def name_of(node: fx.Node) -> str:
    called = layer(node)
    return called.cls.__name__ if called else op_name(node)
