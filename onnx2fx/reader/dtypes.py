"""ONNX element types and the torch dtypes that carry them."""

import numpy as np
import torch
from onnx import TensorProto as T

from onnx2fx.errors import UnsupportedError

# The standard's numbers, for types that older releases of onnx have no name for.
FLOAT8E8M0, UINT2, INT2, FLOAT6E2M3, FLOAT6E3M2 = range(24, 29)

NATIVE: dict[int, torch.dtype] = {
    T.FLOAT: torch.float32,
    T.DOUBLE: torch.float64,
    T.FLOAT16: torch.float16,
    T.BFLOAT16: torch.bfloat16,
    T.BOOL: torch.bool,
    T.INT8: torch.int8,
    T.INT16: torch.int16,
    T.INT32: torch.int32,
    T.INT64: torch.int64,
    T.UINT8: torch.uint8,
    T.UINT16: torch.uint16,
    T.UINT32: torch.uint32,
    T.UINT64: torch.uint64,
    T.COMPLEX64: torch.complex64,
    T.COMPLEX128: torch.complex128,
    T.FLOAT8E4M3FN: torch.float8_e4m3fn,
    T.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    T.FLOAT8E5M2: torch.float8_e5m2,
    T.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    FLOAT8E8M0: torch.float8_e8m0fnu,
}

# Types that torch can't compute with: their width in bits, and what holds them.
NARROW: dict[int, tuple[int, torch.dtype]] = {
    T.INT4: (4, torch.int8),
    INT2: (2, torch.int8),
    T.UINT4: (4, torch.uint8),
    UINT2: (2, torch.uint8),
    T.FLOAT4E2M1: (4, torch.float32),
    FLOAT6E2M3: (6, torch.float32),
    FLOAT6E3M2: (6, torch.float32),
}

ONNX_TYPES = {dtype: elem_type for elem_type, dtype in NATIVE.items()}


def torch_dtype(elem_type: int) -> torch.dtype:
    if elem_type in NATIVE:
        return NATIVE[elem_type]
    if elem_type in NARROW:
        return NARROW[elem_type][1]
    known = elem_type in T.DataType.values()
    name = T.DataType.Name(elem_type).lower() if known else f"type {elem_type}"
    raise UnsupportedError(f"{name} tensors have no equal in PyTorch")


def narrow_type(elem_type: int) -> int | None:
    """`elem_type` if it is one that gets widened, so that its range isn't lost."""
    return elem_type if elem_type in NARROW else None


def bit_width(elem_type: int) -> int:
    if elem_type in NARROW:
        return NARROW[elem_type][0]
    return 8 * torch_dtype(elem_type).itemsize


def shortest(value: float) -> float:
    """The shortest decimal that is the same float32: 0.1, not 0.10000000149."""
    with np.errstate(over="ignore"):
        short = float(str(np.float32(value)))
    # The largest float32 rounds up, to a number that torch refuses as an overflow.
    return value if abs(short) > float(np.finfo(np.float32).max) else short
