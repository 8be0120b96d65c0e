"""Conversions between element types."""

import torch
from onnx import TensorProto as T

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.coerce import as_host
from onnx2fx.ir.evaluate import evaluate
from onnx2fx.ir.values import Tensor, Value, call
from onnx2fx.ops import host
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import (
    FLOAT6E2M3,
    FLOAT6E3M2,
    NARROW,
    ONNX_TYPES,
    bit_width,
    torch_dtype,
)
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import casts

# The bits of the exponent and of the mantissa.
_MINIFLOATS: dict[int, tuple[int, int]] = {
    T.FLOAT4E2M1: (2, 1),
    FLOAT6E2M3: (2, 3),
    FLOAT6E3M2: (3, 2),
}


def elem_type(x: Tensor) -> int:
    """The ONNX type of `x`."""
    return x.info.narrow or ONNX_TYPES[x.dtype]


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


@op("Cast")
def cast(
    x: Tensor, *, to: int | str, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    to = T.DataType.Value(to.upper()) if isinstance(to, str) else to
    dtype = torch_dtype(to)
    if x.info.dtype is not None and to == elem_type(x):
        return x
    if to in _MINIFLOATS:
        y = call(casts.to_minifloat, _wide_float(x), *_MINIFLOATS[to])
    elif to in NARROW:
        narrow = (
            casts.truncate_to_bits if x.dtype.is_floating_point else casts.wrap_to_bits
        )
        y = call(narrow, x, bit_width(to), signed=dtype.is_signed)
    elif is_float8(dtype):
        y = _to_float8(_wide_float(x), dtype, bool(saturate), round_mode)
    else:
        # A call even where a widened type already has this dtype: it is a new value.
        return call("to", x, dtype)
    return y.typed(dtype, x.shape, narrow=to if to in NARROW else None)


@op("CastLike")
def cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Value:
    y = cast(x, to=elem_type(like), saturate=saturate, round_mode=round_mode)
    # Only the type of `like` matters, so a number can stay one.
    if x.host and (numbers := host.cast(x.host, to=elem_type(like))):
        return numbers
    if x.stored and as_host(x):
        result = Stored.of(evaluate(y.node, {}))
        result.narrow = y.info.narrow
        return result
    return y


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    source, dtype, bits = elem_type(x), torch_dtype(to), bit_width(to)
    if bit_width(source) != bits:
        raise InvalidModelError(f"can't read {bit_width(source)} bits as {bits} bits")
    if source == to:
        return x
    if to not in NARROW:
        return call(casts.reinterpret, x, dtype).typed(dtype, x.shape)
    y = x
    if source in _MINIFLOATS:
        y = call(casts.minifloat_to_bits, y, *_MINIFLOATS[source])
    if to in _MINIFLOATS:
        y = call(casts.minifloat_from_bits, y, *_MINIFLOATS[to])
    else:
        y = call(casts.wrap_to_bits, y, bits, signed=dtype.is_signed)
    return y.typed(dtype, x.shape, narrow=to)


def _wide_float(x: Tensor) -> Tensor:
    return x if x.info.dtype == torch.float64 else x.to(torch.float32)


def _to_float8(
    x: Tensor, dtype: torch.dtype, saturate: bool, round_mode: str
) -> Tensor:
    if dtype == torch.float8_e8m0fnu:
        if round_mode not in ("up", "down", "nearest"):
            raise InvalidModelError(f"round_mode can't be {round_mode!r}")
        return call(casts.to_power_of_two, x, round_mode, saturate=saturate)
    if saturate:
        largest = torch.finfo(dtype).max
        return x.clamp(-largest, largest).to(dtype)
    if dtype == torch.float8_e4m3fn:
        return call(casts.to_float8_unsaturated, x)
    return x.to(dtype)
