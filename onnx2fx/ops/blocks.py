"""Operators that move blocks of pixels between channels and space."""

from collections.abc import Sequence

import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Ints, fixed
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.scalars import HostList
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import compact, per_axis, settings
from onnx2fx.runtime.blocks import fold_nd


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, *space = _image_shape(x, blocksize, mode)
    depth = _divided(channels, blocksize**2)
    if mode == "DCR" and depth != 1:
        x = _swap_channels(x, blocksize**2, -1)
    shape = (batch, depth, *(dims.mul(size, blocksize) for size in space))
    return call(F.pixel_shuffle, x, blocksize).typed(x.info.dtype, shape)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, *space = _image_shape(x, blocksize, mode)
    depth = dims.mul(channels, blocksize**2)
    shape = (batch, depth, *(_divided(size, blocksize) for size in space))
    y = call(F.pixel_unshuffle, x, blocksize).typed(x.info.dtype, shape)
    return _swap_channels(y, -1, blocksize**2) if mode == "DCR" and channels != 1 else y


def _image_shape(x: Tensor, blocksize: int, mode: str) -> dims.Shape:
    if mode not in ("DCR", "CRD"):
        raise InvalidModelError(f"mode can't be {mode!r}")
    if blocksize < 1:
        raise InvalidModelError(f"blocksize must be positive, not {blocksize}")
    if x.rank not in (None, 4):
        raise InvalidModelError(f"the input must have rank 4, not {x.rank}")
    return x.shape or tuple(dims.fresh() for _ in range(4))


def _divided(size: Dim, divisor: int) -> Dim:
    if isinstance(size, int) and size % divisor:
        raise InvalidModelError(f"a size of {size} is not a multiple of {divisor}")
    return dims.floordiv(size, divisor)


def _swap_channels(x: Tensor, outer: int, inner: int) -> Tensor:
    """Between ONNX's DCR order and torch's, which is CRD."""
    return x.unflatten(1, (outer, inner)).transpose(1, 2).flatten(1, 2).like(x)


@op("Col2Im", since=18)
def col2im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    count = (
        image_shape.length if isinstance(image_shape, HostList) else len(image_shape)
    )
    shape = None
    if count is not None:
        block, columns = fixed(block_shape), x.dim_at(1)
        known = block is not None and columns is not None
        depth = (
            dims.floordiv(columns or 0, dims.product(block or ())) if known else None
        )
        space = image_shape if isinstance(image_shape, tuple) else [None] * count
        shape = (x.dim_at(0), depth, *space)
        gaps = per_axis("dilations", dilations, count, least=1)
        steps = per_axis("strides", strides, count, least=1)
        edges = per_axis("pads", pads, 2 * count, least=0)
        if count == 2 and edges[:2] == edges[2:] and x.dtype.is_floating_point:
            options = settings(
                dilation=(compact(gaps), 1),
                padding=(compact(edges[:2]), 0),
                stride=(compact(steps), 1),
            )
            kernel = compact(block) if block else block_shape
            return call(F.fold, x, image_shape, kernel, **options).typed(x.dtype, shape)
    options = settings(dilation=(dilations, ()), pads=(pads, ()), stride=(strides, ()))
    y = call(fold_nd, x, image_shape, block_shape, **options)
    return y.typed(x.info.dtype, shape)
