"""Rearranging and padding images."""

from typing import Any

import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall

RULES = Rules()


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


@RULES.add(lambda: AnyCall(("conv1d", "conv2d", "conv3d")))
def padded_convolution(root: Tensor) -> Tensor | None:
    """A convolution can add zeros itself, if both sides of each axis get as many."""
    padded, *weights = wrap(root.node.args)
    args = inputs_of(padded, "pad")
    if args is None or not used_once(padded) or len(weights) > 2:
        return None
    x, pads, mode, value = args
    rank = int(op_name(root.node)[4])
    settings: dict[str, Any] = dict(wrap(dict(root.node.kwargs)))
    own = settings.get("padding", 0)
    own = (own,) * rank if isinstance(own, int) else own
    if mode != "constant" or value not in (None, 0) or not _are_counts(pads, own):
        return None
    if len(pads) > 2 * rank or pads[::2] != pads[1::2] or len(own) != rank:
        return None
    added = [*pads[::2], *[0] * (rank - len(pads) // 2)][::-1]
    total = tuple(a + b for a, b in zip(own, added, strict=True))
    settings["padding"] = total[0] if len(set(total)) == 1 else total
    order = [key for key in ("stride", "padding") if key in settings]
    settings = {key: settings[key] for key in [*order, *settings]}
    return call(root.node.target, x, *weights, **settings)


def _are_counts(*lists: Any) -> bool:
    return all(
        isinstance(items, tuple | list)
        and all(isinstance(item, int) and item >= 0 for item in items)
        for items in lists
    )
