"""Operators that read an image at computed positions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.coerce import Ints
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import microsoft
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import per_axis, settings
from onnx2fx.runtime import sampling

_MODES = {
    "linear": "bilinear",
    "bilinear": "bilinear",
    "nearest": "nearest",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}


@op("GridSample", since=16)
@op("GridSample", domain=microsoft.DOMAIN)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    if mode not in _MODES:
        raise InvalidModelError(f"mode can't be {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise InvalidModelError(f"padding_mode can't be {padding_mode!r}")
    rank = x.rank or grid.rank
    native = rank == 4 or (rank == 5 and _MODES[mode] != "bicubic")
    real = torch.promote_types(x.dtype, grid.dtype)
    if not x.dtype.is_floating_point or not native:
        real = torch.promote_types(real, torch.float32)
    options = settings(
        mode=(_MODES[mode], "bilinear"), padding_mode=(padding_mode, "zeros")
    )
    # Torch warns unless it is told of the corners.
    options["align_corners"] = bool(align_corners)
    function = F.grid_sample if native else sampling.grid_sample
    y = call(function, x.to(real), grid.to(real), **options)
    shape = (x.dim_at(0), x.dim_at(1), *grid.shape[1:-1]) if grid.shape else None
    return y.typed(real, shape).to(x.dtype)


@op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    if align_corners and isinstance(size, tuple) and 1 in size[2:]:
        raise UnsupportedError(
            "with align_corners, the standard doesn't say where an axis of size 1 lies"
        )
    grid = call(F.affine_grid, theta, size, align_corners=bool(align_corners))
    if isinstance(size, tuple):
        return grid.typed(theta.dtype, (size[0], *size[2:], len(size) - 2))
    rows = theta.dim_at(1)
    count = rows if isinstance(rows, int) else size.length and size.length - 2
    shape = (theta.dim_at(0), *[None] * count, count) if count else None
    return grid.typed(theta.dtype, shape)


@op("DeformConv", since=19, fold=False)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = x.rank or w.rank or offset.rank
    count = rank - 2 if rank else len(strides or dilations) or len(pads) // 2
    ones = (1,) * count
    options = settings(
        bias=(b, None),
        mask=(mask, None),
        stride=(per_axis("strides", strides, count, least=1), ones),
        padding=(per_axis("pads", pads, 2 * count, least=0)[:count], (0,) * count),
        dilation=(per_axis("dilations", dilations, count, least=1), ones),
        groups=(group, 1),
        offset_groups=(offset_group, 1),
    )
    shape = (x.dim_at(0), w.dim_at(0), *offset.shape[2:]) if offset.shape else None
    return call(sampling.deform_conv, x, w, offset, **options).typed(x.dtype, shape)
