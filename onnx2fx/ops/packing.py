"""Codes that are packed several to a byte."""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from onnx import TensorProto as T

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.coerce import Int
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import gguf, packing


class BlockFormat(NamedTuple):
    items: int
    size: int  # in bytes
    decode: Callable[..., torch.Tensor]
    codebook: str | None = None


FORMATS = {
    "gguf:q1_0": BlockFormat(128, 18, gguf.decode_q1_0),
    "gguf:q2_0": BlockFormat(64, 18, gguf.decode_q2_0),
    "gguf:q4_0": BlockFormat(32, 18, gguf.decode_q4_0),
    "gguf:q4_1": BlockFormat(32, 20, gguf.decode_q4_1),
    "gguf:q5_0": BlockFormat(32, 22, gguf.decode_q5_0),
    "gguf:q5_1": BlockFormat(32, 24, gguf.decode_q5_1),
    "gguf:q8_0": BlockFormat(32, 34, gguf.decode_q8),
    "gguf:q8_1": BlockFormat(32, 36, gguf.decode_q8),
    "gguf:q2_k": BlockFormat(256, 84, gguf.decode_q2_k),
    "gguf:q3_k": BlockFormat(256, 110, gguf.decode_q3_k),
    "gguf:q4_k": BlockFormat(256, 144, gguf.decode_q4_k),
    "gguf:q5_k": BlockFormat(256, 176, gguf.decode_q5_k),
    "gguf:q6_k": BlockFormat(256, 210, gguf.decode_q6_k),
    "gguf:q8_k": BlockFormat(256, 292, gguf.decode_q8_k),
    "gguf:tq1_0": BlockFormat(256, 54, gguf.decode_tq1_0),
    "gguf:tq2_0": BlockFormat(256, 66, gguf.decode_tq2_0),
    "gguf:mxfp4": BlockFormat(32, 17, gguf.decode_mxfp4),
    "gguf:nvfp4": BlockFormat(64, 36, gguf.decode_nvfp4),
    "gguf:iq4_nl": BlockFormat(32, 18, gguf.decode_iq4_nl),
    "gguf:iq4_xs": BlockFormat(256, 136, gguf.decode_iq4_xs),
    "gguf:iq1_s": BlockFormat(256, 50, gguf.decode_iq1_s, "iq1s_grid"),
    "gguf:iq1_m": BlockFormat(256, 56, gguf.decode_iq1_m, "iq1s_grid"),
    "gguf:iq2_xxs": BlockFormat(256, 66, gguf.decode_iq2_xxs, "iq2xxs_grid"),
    "gguf:iq2_xs": BlockFormat(256, 74, gguf.decode_iq2_xs, "iq2xs_grid"),
    "gguf:iq2_s": BlockFormat(256, 82, gguf.decode_iq2_s, "iq2s_grid"),
    "gguf:iq3_xxs": BlockFormat(256, 98, gguf.decode_iq3_xxs, "iq3xxs_grid"),
    "gguf:iq3_s": BlockFormat(256, 110, gguf.decode_iq3_s, "iq3s_grid"),
}


@op("Pack", since=29)
def pack(
    x: Tensor,
    *,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    axis: int = -1,
    output_type: int = T.UINT8,
) -> Tensor:
    radix, group_size = _grouping(bits, radix, group_size)
    dtype, size = torch_dtype(output_type), x.dim_at(axis)
    words = None
    if isinstance(size, int):
        used = -(-size // group_size) * (radix**group_size - 1).bit_length()
        words = -(-used // (8 * dtype.itemsize))
    y = call(packing.pack_codes, x, radix, group_size, axis=axis, dtype=dtype)
    return y.typed(dtype, _resized(x, axis, words))


@op("Unpack", since=29, fold=False)
def unpack(
    x: Tensor,
    count: Int,
    *,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    axis: int = -1,
) -> Tensor:
    grouping = _grouping(bits, radix, group_size)
    y = call(packing.unpack_codes, x, count, *grouping, axis=axis)
    size = count if isinstance(count, int) else None
    return y.typed(torch.uint8, _resized(x, axis, size))


@op("DequantizePacked", since=29, fold=False)
def dequantize_packed(
    x: Tensor, *, format: str, shape: tuple[int, ...], output_dtype: int = T.FLOAT
) -> Tensor:
    layout = block_format(format, shape)
    count = math.prod(shape) // layout.items
    if isinstance(size := x.dim_at(0), int) and size != count * layout.size:
        raise InvalidModelError(f"expected {count * layout.size} bytes, but got {size}")
    tables = [constant(codebook(layout.codebook))] if layout.codebook else []
    y = call(layout.decode, x.reshape(count, layout.size).to(torch.int64), *tables)
    y = y.typed(torch.float32, [count, layout.items]).reshape(*shape)
    return y.to(torch_dtype(output_dtype))


def block_format(name: str, shape: tuple[int, ...]) -> BlockFormat:
    if name not in FORMATS:
        raise UnsupportedError(f"the format {name!r} is not supported")
    if not shape or min(shape) < 0 or shape[-1] % FORMATS[name].items:
        raise InvalidModelError(f"blocks of {name!r} can't fill shape {list(shape)}")
    return FORMATS[name]


@cache
def codebook(name: str) -> Stored:
    """One of the standard's tables of points, which only onnx's own package has."""
    try:
        tables = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS
        width, levels, bits, digits = tables[name]
    except (ImportError, AttributeError, KeyError, ValueError) as error:
        raise UnsupportedError(f"this version of onnx lacks {name!r}") from error
    data = torch.tensor(list(bytes.fromhex(digits)), device="cpu")
    points = torch.tensor(levels, dtype=torch.int8, device="cpu")
    return Stored.of(points[packing.bit_fields(data, bits)].reshape(-1, width), name)


def _grouping(
    bits: int | None, radix: int | None, group_size: int | None
) -> tuple[int, int]:
    if bits in range(1, 9) and radix is None and group_size is None:
        return 1 << (bits or 0), 1
    radix, group_size = radix or 0, group_size or 0
    in_range = 2 <= radix <= 256 and 0 < group_size < 63
    if bits is None and in_range and radix**group_size < 2**63:
        return radix, group_size
    raise InvalidModelError(
        "expected either bits from 1 to 8, or a radix and a group_size that fit int64"
    )


def _resized(x: Tensor, axis: int, size: int | None) -> list[Any] | None:
    if x.shape is None:
        return None
    return [size if a == x.axis(axis) else dim for a, dim in enumerate(x.shape)]
