"""Finds where a BatchNorm was folded into a convolution, or left as scale and shift."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, layer, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program, Record
from onnx2fx.recover.anatomy import streams, takers
from onnx2fx.recover.blocks.steps import activates, kernel_of
from onnx2fx.recover.layers import count_uses
from onnx2fx.recover.paths import original_path
from onnx2fx.recover.roles import is_norm
from onnx2fx.runtime.affine import ChannelAffine

_CONVOLUTIONS = [
    getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in (1, 2, 3)
]
_SQUASHING = ("sigmoid", "hardsigmoid", "tanh", "softplus", "clamp")  # as heads end
_REACH = 4  # steps, in which a neighbouring norm is looked for


def sites(program: Program) -> list[fx.Node]:
    """In the graph's order. Nothing can be folded back into a shared weight."""
    calls, read = (
        Counter(map(layer, all_nodes(program.graph))),
        count_uses(program.graph),
    )
    once = {
        node: it
        for node in program.graph.nodes
        if (it := layer(node)) and calls[it] == 1
        if read.keys().isdisjoint(it.tensors.values())
    }
    convolutions = [
        node
        for node, called in once.items()
        if called.cls in _CONVOLUTIONS
        and "bias" in called.tensors  # folding always leaves one
        and not any(map(is_norm, node.users))
    ]
    hidden = _hidden(program.graph)
    # PyTorch's exporters fold every norm that they can, and rename what they change.
    found = {n for n in convolutions if _lost_its_name(once[n])}
    if program.record is not Record.TORCH or not found:
        found = {n for n in convolutions if n in hidden and _is_a_norms_place(n)}
    found |= {n for n in once if n in hidden and _was_a_norm(n, once[n])}
    return [node for node in once if node in found]


def _lost_its_name(convolution: Layer) -> bool:
    path = original_path(convolution.tensors["bias"]) or ("",)
    return path[-1] != "bias"


def _hidden(graph: fx.Graph) -> set[fx.Node]:
    """The steps that a later kernel or a hidden layer's activation works on."""
    found = set[fx.Node]()
    for node in reversed(graph.nodes):
        if node in found or _rectifies(node) or _has_kernel(node):
            found.update(streams(node))
    return found


def _has_kernel(node: fx.Node) -> bool:
    """A learned one: YOLO decodes its boxes with a fixed convolution."""
    return bool(layer(node) and kernel_of(node))


def _rectifies(node: fx.Node) -> bool:
    return activates(node) and op_name(node) not in _SQUASHING


def _is_a_norms_place(convolution: fx.Node) -> bool:
    """Not in a gate, before a reshape, or near another kind of norm."""
    if all(size == 1 for size in (info(convolution).shape or ())[2:]):
        return False
    leaves = Trait.RESHAPE | Trait.PERMUTE
    if any(
        has(user, leaves) or op_name(user) in ("sigmoid", "hardsigmoid", "softmax")
        for user in takers(convolution)
    ):
        return False
    around = _near(convolution, streams) | _near(convolution, takers)
    return not any(map(_is_another_norm, around))


def _was_a_norm(node: fx.Node, called: Layer) -> bool:
    """A scale and shift for the second axis, that aren't those of another norm."""
    if called.cls is not ChannelAffine:
        return False
    rank = called.arguments["spatial_dims"] + 2
    before = _near(node, streams)
    spelled_out = any(op_name(n) in ("rsqrt", "sqrt") for n in before)
    normed = spelled_out or any(map(_is_another_norm, before))
    return info(node).rank == rank <= 5 and not normed


def _is_another_norm(node: fx.Node) -> bool:
    name = called.cls.__name__ if (called := layer(node)) else op_name(node)
    return is_norm(node) and not name.startswith("Batch") and "Affine" not in name


def _near(node: fx.Node, step: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """What lies a few steps away in one direction, with no kernel in between."""
    found, front = set[fx.Node](), [node]
    for _ in range(_REACH):
        front = [n for each in front for n in step(each) if not kernel_of(n)]
        found.update(front)
    return found
