"""Rearranging and pooling images."""

import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.windows import compact
from onnx2fx.passes.edit import before, inputs_of, module_of, used_once
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse.statistics import mean_of
from onnx2fx.passes.pattern import either
from onnx2fx.passes.simplify.reductions import reduced_axes
from onnx2fx.passes.simplify.views import is_reshape

RULES = Rules()
# For after the norms, which need the axes of their means kept.
LATER = Rules()


def _blocks(root: Tensor) -> dims.Shape | None:
    """The shape of rank 6 that was permuted and then reshaped into `root`."""
    return Tensor(root.node.all_input_nodes[0].all_input_nodes[0]).shape


@RULES.add(lambda x, a, b: x.reshape(a).permute((0, 1, 4, 2, 5, 3)).reshape(b))
def pixel_shuffle(x: Tensor, root: Tensor) -> Tensor | None:
    if (blocks := _blocks(root)) is None:
        return None
    batch, channels, r, other, height, width = blocks
    if not isinstance(r, int) or r != other or r < 1:
        return None
    if x.shape != (batch, dims.mul(channels, r * r), height, width):
        return None
    wanted = batch, channels, dims.mul(height, r), dims.mul(width, r)
    return call(F.pixel_shuffle, x, r) if root.shape == wanted else None


@RULES.add(lambda x, a, b: x.reshape(a).permute((0, 1, 3, 5, 2, 4)).reshape(b))
def pixel_unshuffle(x: Tensor, root: Tensor) -> Tensor | None:
    if (blocks := _blocks(root)) is None or not x.shape or x.rank != 4:
        return None
    batch, channels, height, r, width, other = blocks
    if not isinstance(r, int) or r != other or r < 1:
        return None
    smaller = tuple(dims.floordiv(size, r) for size in x.shape[2:])
    if x.shape[:2] != (batch, channels) or smaller != (height, width):
        return None
    wanted = batch, dims.mul(channels, r * r), height, width
    return call(F.pixel_unshuffle, x, r) if root.shape == wanted else None


@LATER.add(lambda y, a: either(y.squeeze(a), y.reshape(a)))
def drop_pooled_axes(y: Tensor, root: Tensor) -> Tensor | None:
    """A global pool or a reduction need not keep the axes that go straight after."""
    if not used_once(y) or module_of(y.node) or is_reshape(y.node) or not y.shape:
        return None
    if mean := mean_of(y):
        x, axes, method = mean.x, mean.axes, "mean"
    elif args := inputs_of(y, "amax", "sum"):
        x, axes, method = args[0], reduced_axes(*args[:2]) or (), op_name(y.node)
    else:
        return None
    left = tuple(size for axis, size in enumerate(y.shape) if axis not in axes)
    if not axes or x.rank != y.rank or root.shape != left:
        return None
    with before(root.node, y.node):
        return call(method, x, dim=compact(axes))
