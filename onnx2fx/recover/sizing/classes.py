"""Finds the size that counts a classifier's or a detector's classes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from torch import fx, nn

from onnx2fx.ir.nodes import info, layer, op_name, placeholders, results
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.layers import STATELESS
from onnx2fx.recover.sizing.flow import Flow, Kernel
from onnx2fx.recover.sizing.system import Size, Unknown, is_free

_SCORES = re.compile(r"logit|class|cls|score|prob|label|conf|seg", re.I)
_OTHERS = re.compile(r"emb|feat|hidden|pool|latent|desc|box|loc|reg|value|mean", re.I)
_CALLS = {cls: name for name, cls in STATELESS.items()}
_BOX = 4  # numbers


@dataclass(frozen=True)
class _Axis:
    """One that could count classes: only the last kernels' widths grow with it."""

    size: Unknown
    count: int
    heads: frozenset[fx.Node]
    is_whole: bool  # each head gives nothing but one score for each class


def class_sizes(flow: Flow, outputs: Sequence[str]) -> tuple[list[Unknown], int]:
    """The sizes, and how many classes there are. Heads that disagree give none."""
    finder = _Finder(flow, outputs)
    found = [*finder.normalised()] or [*finder.raw()]
    found = [axis for axis in found if axis.is_whole] or found
    found = [axis for axis in found if axis.count > 1] or found
    sizes = [*dict.fromkeys(axis.size for axis in found)]
    # A single class, and beside it the score of there being an object at all.
    segments = flow.system.segments.values()
    joined = any(sum(s.root in sizes for s in each) > 1 for each in segments)
    if joined or len({axis.count for axis in found}) != 1:
        return [], 0
    return sizes, found[0].count


def step_name(node: fx.Node) -> str:
    """An op's name, also where a layer stands for it."""
    called = layer(node)
    return _CALLS.get(called.cls, "") if called else op_name(node)


def is_norm(node: fx.Node) -> bool:
    called = layer(node)
    return "Norm" in called.cls.__name__ if called else has(node, Trait.NORM)


class _Finder:
    def __init__(self, flow: Flow, outputs: Sequence[str]) -> None:
        self.flow, self.outputs = flow, outputs
        self.kernels = {kernel.node: kernel for kernel in flow.kernels}
        feeding = (kernel.operand for kernel in flow.kernels)
        self.early = set(depth_first(feeding, lambda node: node.all_input_nodes))
        inputs = (flow.shapes[node][0] or () for node in placeholders(flow.graph))
        sizes = [size for each in inputs for size in each]
        for kernel in flow.kernels:
            sizes += kernel.inputs * (kernel.kind is not Trait.LOOKUP)
        self.held = {size.root for size in sizes if size}

    def normalised(self) -> Iterator[_Axis]:
        """The axes of the last softmaxes and sigmoids."""
        maps = []
        for node in (n for n in self.flow.graph.nodes if n not in self.early):
            name = step_name(node)
            if name not in ("softmax", "log_softmax", "argmax", "sigmoid"):
                continue
            sizes = self.flow.static(node.all_input_nodes[0])
            if name == "sigmoid":
                found = self._first(sizes[:0:-1] or sizes)
                maps += [] if _is_row(sizes) else found
                yield from found if _is_row(sizes) else ()
            elif sizes and isinstance(axis := _axis_of(node), int):
                yield from self._first([sizes[axis]])
        # An image's colours or a mask may end in a sigmoid too, but not at each scale.
        heads = {head for axis in maps for head in axis.heads}
        if len(heads) > 1 or any(map(_SCORES.search, self.outputs)):
            yield from maps

    def raw(self) -> Iterator[_Axis]:
        """Those of logits: by an output's name, or as all that a deep model gives."""
        for name, node in zip(self.outputs, results(self.flow.graph), strict=False):
            sizes = self.flow.static(node)
            deep = len(self.kernels) > 1 and len(self.outputs) == 1
            shaped = _is_row(sizes) or self._labels_pixels(node)
            plain = deep and shaped and not _OTHERS.search(name)
            if (_SCORES.search(name) or plain) and self._is_bare(node):
                for axis in self._first(sizes[:0:-1]):
                    if axis.count > 1 or _SCORES.search(name):
                        yield axis

    def _labels_pixels(self, output: fx.Node) -> bool:
        """A map of the one image's size, whose channels aren't that image's colours."""
        shapes = [info(n).shape or () for n in (*placeholders(self.flow.graph), output)]
        if len(shapes) != 2 or not len(shapes[0]) == len(shapes[1]) >= 4:
            return False
        return sum(a != b for a, b in zip(*shapes, strict=True)) == 1

    def _is_bare(self, output: fx.Node) -> bool:
        """Features are normalised or squashed at the end, and logits aren't."""
        steps = depth_first(
            [output], lambda n: [] if n in self.kernels else n.all_input_nodes
        )
        squashes = ("tanh", "normalize", "norm", "linalg_vector_norm", "sqrt", "rsqrt")
        if any(is_norm(node) or step_name(node) in squashes for node in steps):
            return False
        return not has(output, Trait.ACTIVATION) and info(output).is_tensor

    def _first(self, sizes: Iterable[Size]) -> list[_Axis]:
        free = (size.root for size in sizes if size and is_free(size))
        return next(([axis] for size in free if (axis := self._axis(size))), [])

    def _axis(self, size: Unknown) -> _Axis | None:
        growth = self.flow.system.grow({size: Fraction(1)}, self.held)
        if not growth or any(slope.denominator > 1 for slope in growth.values()):
            return None
        heads: dict[fx.Node, Fraction] = {}
        for kernel in self.kernels.values():
            if slope := sum(growth.get(s.root, 0) for s in kernel.outputs if s):
                heads[kernel.node] = Fraction(slope)
        if not heads or not self.early.isdisjoint(heads):
            return None
        segments = self.flow.system.segments.get(size, [size])
        others = sum(each.value for each in segments if each.root not in growth)
        # A detector's row has a box first, and with anchors also an object's score.
        anchored, count = min(heads.values()) > 1, size.value
        if others in (_BOX, _BOX + 1) and (anchored or len(heads) > 1):
            count -= _BOX + 1 if anchored else others
        whole = all(_width(self.kernels[node]) == count for node in heads)
        return _Axis(size, count, frozenset(heads), whole) if count else None


def _width(kernel: Kernel) -> int | None:
    return kernel.outputs[0].value if kernel.outputs[0] else None


def _is_row(sizes: Sequence[Size]) -> bool:
    """One vector for each sample."""
    return len(sizes) > 1 and all(size and size.value == 1 for size in sizes[2:])


def _axis_of(node: fx.Node) -> object:
    called = layer(node)
    if called and called.cls is nn.Softmax:
        return called.arguments.get("dim")
    return node.args[1] if node.args[1:] else node.kwargs.get("dim")
