"""Conversions between floats and quantised values."""

from typing import Any

import torch
from onnx import TensorProto as T

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.casts import cast, elem_type, is_float8
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import settings
from onnx2fx.reader.dtypes import bit_width, narrow_type, torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.runtime import quantization as runtime


@op("QuantizeLinear", since=10, fold=False)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: Node,
) -> Tensor:
    to = output_dtype or T.UINT8 if zero_point is None else elem_type(zero_point)
    if output_dtype not in (0, to):
        raise InvalidModelError("output_dtype differs from the zero point's type")
    # Before opset 23 the precision is left open, and onnxruntime takes float32.
    if not precision and node.opset >= 23 and scale.dtype.itemsize == 2:
        precision = elem_type(scale)
    wide = torch_dtype(precision or T.FLOAT)
    layout = _layout(x, scale, axis, block_size)
    return quantize(x, scale, zero_point, to, wide, saturate, **layout)


def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    to: int,
    precision: torch.dtype = torch.float32,
    saturate: int = 1,
    **layout: int,
) -> Tensor:
    """`x` in the ONNX type `to`."""
    dtype, narrow = torch_dtype(to), narrow_type(to)
    options = settings(precision=(precision, torch.float32))
    operands = given(x, scale, zero_point)
    if dtype.is_floating_point:
        steps = call(runtime.in_steps, *operands, **layout, **options)
        return cast(steps.typed(torch.float32, x.shape), to=to, saturate=saturate)
    options |= settings(
        dtype=(dtype if zero_point is None else torch.uint8, torch.uint8),
        bits=(narrow and bit_width(narrow), None),
    )
    y = call(runtime.quantize, *operands, **layout, **options)
    return y.typed(dtype, x.shape, narrow=narrow)


@op("DequantizeLinear", since=10, fold=False)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    layout = _layout(x, scale, axis, block_size)
    dtype = torch_dtype(output_dtype) if output_dtype else scale.dtype
    if is_float8(dtype):
        raise InvalidModelError("a float8 scale needs an output_dtype")
    scale = scale if scale.dtype == dtype else scale.to(torch.float32)
    y = call(runtime.dequantize, *given(x, scale, zero_point), **layout)
    return y.typed(scale.dtype, x.shape).to(dtype)


@op("DynamicQuantizeLinear", since=11, fold=False)
def dynamic_quantize(x: Tensor) -> list[Tensor]:
    parts = Info(torch.uint8, x.shape), Info(torch.float32, ()), Info(torch.uint8, ())
    return call(runtime.dynamic_quantize, x).typed(parts=parts).unpack(3)


def given(*operands: Any) -> tuple[Any, ...]:
    """Positional arguments, less the absent ones at the end."""
    while operands and operands[-1] is None:
        operands = operands[:-1]
    return operands


def _layout(x: Tensor, scale: Tensor, axis: int, block_size: int) -> dict[str, Any]:
    """The keywords that line `scale` up with `x`, once it is seen to fit."""
    if block_size < 0:
        raise InvalidModelError("block_size can't be negative")
    if scale.shape is not None and dims.product(scale.shape) == 1:
        return {}
    if not block_size and (scale.rank or 0) > 1:
        raise InvalidModelError(f"a scale of rank {scale.rank} needs a block_size")
    if dims.static(scale.shape):
        size, count = x.dim_at(axis), scale.dim_at(axis if block_size else 0)
        if isinstance(size, int) and count != -(-size // (block_size or 1)):
            raise InvalidModelError(f"{count} scales don't fit an axis of size {size}")
    return settings(axis=(axis, 1), block_size=(block_size, 0))
