"""Streams tensors into a safetensors file, one at a time."""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import torch

from onnx2fx.errors import InternalError, UnsupportedError
from onnx2fx.output import stamp
from onnx2fx.reader.stored import Stored

Progress = Callable[[int, int], None]  # bytes written, and bytes in all

_CHUNK = 2**20  # small enough to stay in the cache from reading to hashing to writing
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
    torch.float8_e8m0fnu: "F8_E8M0",
}


def check_storable(tensors: Mapping[str, Stored]) -> None:
    for name, stored in tensors.items():
        if stored.dtype not in _TYPE_CODES:
            kind = str(stored.dtype).removeprefix("torch.")
            raise UnsupportedError(
                f"safetensors can't hold tensor {stored.name or name!r}, which is "
                f"{kind}; use onnx2fx.load, which writes no file, or a narrower type"
            )


def write_weights(
    tensors: Mapping[str, Stored], file: BinaryIO, progress: Progress | None = None
) -> str:
    """Returns the hash that the file is stamped with."""
    # Widest first, so that every tensor is aligned when the file is mapped.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header = _header(ordered)
    file.write(header)
    digest, done, total = stamp.new_hash(header), 0, sum(map(_size, tensors.values()))
    source = _Bytes()
    for stored in ordered.values():
        for chunk in source.chunks(stored):
            digest.update(chunk)
            file.write(chunk)
            done += len(chunk)
            if progress:
                progress(done, total)
    file.seek(stamp.WEIGHTS_HASH_OFFSET)
    file.write(digest.hexdigest().encode())
    return digest.hexdigest()


def _header(tensors: Mapping[str, Stored]) -> bytes:
    text = stamp.WEIGHTS_PREFIX + stamp.BLANK + b'","format":"pt"}'
    entries, offset = {}, 0
    for name, stored in tensors.items():
        entries[name] = {
            "dtype": _TYPE_CODES[stored.dtype],
            "shape": stored.shape,
            "data_offsets": (offset, offset + _size(stored)),
        }
        offset += _size(stored)
    listing = json.dumps(entries, separators=(",", ":")).encode()
    text += b"," * bool(entries) + listing.removeprefix(b"{")
    text += b" " * (-(len(text) + 8) % 64)
    return struct.pack("<Q", len(text)) + text


def _size(stored: Stored) -> int:
    return stored.numel * stored.dtype.itemsize


class _Bytes:
    """Reuses its buffers, since fresh pages cost more than copying into them."""

    def __init__(self) -> None:
        self.chunk = memoryview(bytearray(_CHUNK))
        self.scratch = torch.empty(0, dtype=torch.uint8, device="cpu")

    def chunks(self, stored: Stored) -> Iterator[memoryview]:
        if stored.extent:
            yield from stored.extent.chunks(self.chunk)
        elif stored.numel:
            data = self.contiguous(stored).numpy().data
            yield from (data[i : i + _CHUNK] for i in range(0, len(data), _CHUNK))

    def contiguous(self, stored: Stored) -> torch.Tensor:
        tensor = stored.read().detach()
        if (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape):
            raise InternalError(
                f"tensor {stored.name!r} came out as {tensor.dtype} "
                f"{list(tensor.shape)}; please report this as a bug"
            )
        if tensor.is_contiguous() and tensor.numel() > 1 and not tensor.is_conj():
            return tensor.reshape(-1).view(torch.uint8)
        if len(self.scratch) < _size(stored):
            self.scratch = self.scratch.new_empty(_size(stored))
        data = self.scratch[: _size(stored)]
        data.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return data
