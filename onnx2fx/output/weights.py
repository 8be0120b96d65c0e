"""Streams tensors into a safetensors file, one at a time."""

import json
import struct
from collections.abc import Mapping
from typing import BinaryIO

import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.reader.stored import Stored

_TYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
}


def write_weights(tensors: Mapping[str, Stored], file: BinaryIO) -> None:
    # Widest first, so that every tensor is aligned when the file is mapped.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header, offset = {}, 0
    for name, stored in ordered:
        if stored.dtype not in _TYPE_CODES:
            raise UnsupportedError(f"safetensors can't hold {name!r}, a {stored.dtype}")
        end = offset + stored.numel * stored.dtype.itemsize
        header[name] = {
            "dtype": _TYPE_CODES[stored.dtype],
            "shape": stored.shape,
            "data_offsets": (offset, end),
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    file.write(struct.pack("<Q", len(text)) + text)
    for _, stored in ordered:
        if stored.numel:
            data = stored.read().contiguous().reshape(-1).view(torch.uint8)
            file.write(data.numpy().data)
