"""Matrix products and convolutions of quantised values."""

from collections.abc import Sequence
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.casts import elem_type
from onnx2fx.ops.quantization import given, quantize
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import Window, settings
from onnx2fx.runtime import quantization as runtime


@op("MatMulInteger", since=10, fold=False)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    shape = (a @ b).shape
    y = call(runtime.integer_matmul, *given(a, b, a_zero, b_zero))
    return y.typed(torch.int32, shape)


@op("QLinearMatMul", since=10, fold=False)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    a_scale, y_scale = per_row(a_scale), per_row(y_scale)
    b_scale = per_row(b_scale) if b.rank == 1 else b_scale
    if any(each.dtype.is_floating_point for each in (a, b, y_zero)):
        left, right = _real(a, a_scale, per_row(a_zero)), _real(b, b_scale, b_zero)
        return quantize(left @ right, y_scale, y_zero, elem_type(y_zero))
    sums = matmul_integer(a, b, a_zero, b_zero)
    return requantize(sums, a_scale * b_scale / y_scale, y_zero)


@op("ConvInteger", since=10, fold=False)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    rank = w.rank or x.rank
    if not kernel_shape and rank is None:
        raise UnsupportedError("this needs a known rank or a kernel_shape")
    actual = dims.static(w.shape and w.shape[2:])
    if kernel_shape and actual not in (None, tuple(kernel_shape)):
        raise InvalidModelError("kernel_shape differs from the weight's shape")
    kernel = kernel_shape or [w.size(axis) for axis in range(2, rank or 0)]
    window = Window.over(x, kernel, strides, dilations, pads, auto_pad)
    shape = (x.dim_at(0), w.dim_at(0), *window.positions)
    padding, *uneven = {*window.begins, *window.ends}
    if uneven or window.same:
        if x_zero is not None:
            x = (x.to(torch.int16) - x_zero).typed(torch.int16, x.shape)
        x, x_zero, padding = window.pad(x), None, 0
    ones = (1,) * window.count
    options = settings(
        stride=(window.strides, ones),
        padding=(padding, 0),
        dilation=(window.dilations, ones),
        groups=(group, 1),
    )
    y = call(runtime.integer_conv, *given(x, w, x_zero, w_zero), **options)
    return y.typed(torch.int32, shape)


@op("QLinearConv", since=10, fold=False)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "kernel_shape": kernel_shape}
    geometry |= {"dilations": dilations, "pads": pads, "strides": strides}
    sums = conv_integer(x, w, x_zero, w_zero, group=group, **geometry)
    per_channel = (-1, *[1] * ((sums.rank or 0) - 2))
    if bias is not None:
        sums = (sums + bias.reshape(*per_channel)).like(sums)
    factor = x_scale * w_scale / y_scale
    return requantize(sums, factor.reshape(*per_channel), y_zero)


def requantize(sums: Tensor, factor: Tensor, zero_point: Tensor) -> Tensor:
    y = call(runtime.requantize, sums, factor, zero_point)
    return y.typed(zero_point.dtype, sums.shape)


def per_row(values: Tensor) -> Tensor:
    """A left operand's scales or zero points, in a shape that broadcasts over it."""
    if values.rank not in (None, 1):
        return values
    return call(runtime.per_row, values).typed(values.dtype)


def _real(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    steps = x.to(torch.float32) - zero_point.to(torch.float32)
    return (steps * scale.to(torch.float32)).typed(torch.float32, x.shape)
