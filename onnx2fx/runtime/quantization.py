import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def spread_over(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Line up scales or zero points with `x`: one in all, per index or per block."""
    values = values.float()
    if values.numel() == 1:
        return values.reshape(())
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def saturate_to(x: Tensor, dtype: torch.dtype, bits: int | None = None) -> Tensor:
    """Clamp to the range of `dtype`, or of its lowest `bits` bits, and convert."""
    limits = torch.iinfo(dtype)
    unused = limits.bits - (bits or limits.bits)
    return x.clamp(limits.min >> unused, limits.max >> unused).to(dtype)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    dtype: torch.dtype = torch.uint8,
    bits: int | None = None,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """`round(x / scale) + zero_point`, in the zero point's type if there is one."""
    scale = spread_over(scale, x, axis, block_size)
    steps = (x.to(precision) / scale.to(precision)).float().round()
    if zero_point is None:
        return saturate_to(steps, dtype, bits)
    steps = steps + spread_over(zero_point, x, axis, block_size)
    return saturate_to(steps, zero_point.dtype, bits)


def in_steps(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """`x / scale + zero_point`, ready to be rounded to a small float type."""
    scale = spread_over(scale, x, axis, block_size)
    steps = (x.to(precision) / scale.to(precision)).float()
    if zero_point is None:
        return steps
    return steps + spread_over(zero_point, x, axis, block_size)


def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    """`(x - zero_point) * scale`, in the scale's type."""
    steps = x.float()
    if zero_point is not None:
        steps = steps - spread_over(zero_point, x, axis, block_size)
    return (steps * spread_over(scale, x, axis, block_size)).to(scale.dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range, with the scale and the zero point."""
    x = x.float()
    with_zero = F.pad(x.flatten(), (0, 1))
    low, high = with_zero.amin(), with_zero.amax()  # torch 2.11 can't train `aminmax`
    # By a tensor: CUDA divides by a number through its reciprocal, which rounds twice.
    scale = torch.where(high == low, 1.0, (high - low) / low.new_full((), 255))
    zero_point = saturate_to((-low / scale).round(), torch.uint8)
    return saturate_to((x / scale).round() + zero_point, torch.uint8), scale, zero_point


def per_row(values: Tensor) -> Tensor:
    """Make one value, or a vector of one for each row, broadcast over a matrix."""
    if values.numel() == 1:
        return values.reshape(())
    return values[:, None] if values.ndim == 1 else values


def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """The exact int32 product of 8-bit matrices, less their zero points."""
    a = a if a_zero is None else a.short() - per_row(a_zero).short()
    b = b if b_zero is None else b.short() - b_zero.short()
    # Only the CPU multiplies integer matrices, but float32 is exact for 256 terms.
    parts = zip(a.split(256, -1), b.split(256, max(b.ndim - 2, 0)), strict=True)
    with torch.autocast("cpu" if a.is_meta else a.device.type, enabled=False):
        products = ((left.float() @ right.float()).int() for left, right in parts)
        return sum(products, start=a.new_zeros((), dtype=torch.int32))


def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    stride: Sequence[int] | None = None,
    padding: int = 0,
    dilation: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """The exact int32 convolution of 8-bit tensors, less their zero points."""
    # A product of matrices, since the fast algorithms for convolution round.
    x = x if x_zero is None else x.short() - x_zero.short()
    x = F.pad(x, [padding] * 2 * (x.ndim - 2)) if padding else x
    for i, size in enumerate(weight.shape[2:]):
        step, gap = stride[i] if stride else 1, dilation[i] if dilation else 1
        x = x.unfold(2 + i, gap * (size - 1) + 1, step)[..., ::gap]
    batch, positions = x.shape[0], x.shape[2 : weight.ndim]
    x = x.flatten(weight.ndim).movedim(-1, 2)
    patches = x.reshape(batch, groups, weight[0].numel(), math.prod(positions))
    filters = weight.flatten(1)
    if weight_zero is not None:
        filters = filters.short() - per_row(weight_zero).short()
    y = integer_matmul(filters.unflatten(0, (groups, -1)), patches)
    return y.reshape(batch, weight.shape[0], *positions)


def requantize(sums: Tensor, factor: Tensor, zero_point: Tensor) -> Tensor:
    """Scale int32 sums down to the 8-bit type of `zero_point`."""
    steps = (sums * factor.float()).round() + per_row(zero_point)
    return saturate_to(steps, zero_point.dtype)


def with_gradient_of(smooth: Tensor, rounded: Tensor) -> Tensor:
    """`rounded`, through which gradients pass as if it were `smooth`."""
    return rounded + (smooth - smooth.detach())


def float_conv(x: Tensor, weight: Tensor, window: dict[str, Any]) -> Tensor:
    return (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3](x, weight, **window)


def dynamic_linear(
    x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor | None = None
) -> Tensor:
    """Quantise `x`, and multiply it by 8-bit weights of shape (inputs, outputs)."""
    codes, x_scale, x_zero = dynamic_quantize(x.detach())
    y = integer_matmul(codes, weight, x_zero, zero_point) * (x_scale * scale.float())
    if x.requires_grad:
        steps = weight.float() if zero_point is None else weight.float() - zero_point
        y = with_gradient_of(x.float() @ steps * scale, y)
    return y.to(x.dtype)


def dynamic_conv(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Quantise `x` and the bias, and convolve with 8-bit weights."""
    codes, x_scale, x_zero = dynamic_quantize(x.detach())
    sums = integer_conv(codes, weight, x_zero, zero_point, **settings)
    step = x_scale * scale.float()
    if bias is None:
        y = sums * step
    else:
        bias = bias.float().reshape(-1, *[1] * (x.ndim - 2))
        y = with_gradient_of(bias, (sums + (bias / step).floor().int()) * step)
    if x.requires_grad:
        zero = 0 if zero_point is None else spread_over(zero_point, weight, 0, 0)
        smooth = float_conv(x.float(), weight.float() - zero, settings)
        y = with_gradient_of(smooth * scale, y)
    return y.to(x.dtype)
