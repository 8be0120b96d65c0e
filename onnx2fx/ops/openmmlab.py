"""The plugin operators that mmdeploy and mmcv export."""

from collections.abc import Sequence

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.values import Tensor
from onnx2fx.ops.registry import op
from onnx2fx.ops.sampling import deform_conv, grid_sample

# In the order of torch's own codes.
_MODES = dict(enumerate(("bilinear", "nearest", "bicubic")))
_PADDING_MODES = dict(enumerate(("zeros", "border", "reflection")))


@op("grid_sampler", domain="mmdeploy")
@op("grid_sampler", domain="mmcv")
def grid_sampler(
    x: Tensor,
    grid: Tensor,
    *,
    interpolation_mode: int = 0,
    padding_mode: int = 0,
    align_corners: int = 0,
) -> Tensor:
    if interpolation_mode not in _MODES or padding_mode not in _PADDING_MODES:
        raise InvalidModelError("interpolation_mode and padding_mode must be 0, 1 or 2")
    mode, padding = _MODES[interpolation_mode], _PADDING_MODES[padding_mode]
    return grid_sample(
        x, grid, mode=mode, padding_mode=padding, align_corners=align_corners
    )


@op("MMCVModulatedDeformConv2d", domain="mmdeploy", fold=False)
@op("MMCVModulatedDeformConv2d", domain="mmcv", fold=False)
def modulated_deform_conv(
    x: Tensor,
    offset: Tensor,
    mask: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    return deform_conv(
        x,
        w,
        offset,
        b,
        mask,
        strides=_pair(stride),
        pads=_pair(padding) * 2,
        dilations=_pair(dilation),
        group=groups,
        offset_group=deform_groups,
    )


def _pair(setting: Sequence[int] | int) -> tuple[int, ...]:
    """The exporter writes a layer's setting as it finds it: one number, or two."""
    return (setting, setting) if isinstance(setting, int) else tuple(setting)
