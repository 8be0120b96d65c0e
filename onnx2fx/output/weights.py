"""Streams tensors into a safetensors file, one at a time."""

import json
import math
import struct
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open

from onnx2fx.errors import UnsupportedError
from onnx2fx.output import stamp
from onnx2fx.output.chunks import LIFETIME, Chunker, as_bytes
from onnx2fx.reader.stored import Stored

Progress = Callable[[int, int], None]  # bytes written, and bytes in all

_LINE = 64  # bytes
TYPE_CODES = {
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
        if stored.dtype not in TYPE_CODES:
            kind = str(stored.dtype).removeprefix("torch.")
            raise UnsupportedError(
                f"safetensors can't hold tensor {stored.name or name!r}, which is "
                f"{kind}; use onnx2fx.load, which writes no file, or a narrower type"
            )


def write_weights(
    tensors: Mapping[str, Stored], file: BinaryIO, progress: Progress | None = None
) -> str:
    """Returns the hash that the file is stamped with."""
    # The format allows no gaps. With the roundest sizes first, a mapped tensor is still
    # aligned, and a large one starts a cache line, which speeds up small products.
    names = sorted(tensors, key=lambda name: -math.gcd(_size(tensors[name]), _LINE))
    ordered = {name: tensors[name] for name in names}
    header = _header(ordered)
    file.write(header)
    digest, done, total = stamp.new_hash(header), 0, sum(map(_size, tensors.values()))
    source, writes = Chunker(), deque[Future[int]]()

    def write(chunk: memoryview) -> int:
        digest.update(chunk)
        return file.write(chunk)

    def catch_up(allowed: int) -> None:
        nonlocal done
        while len(writes) > allowed:
            done += writes.popleft().result()
            if progress:
                progress(done, total)

    # One thread hashes and writes, while this one reads and transposes.
    with ThreadPoolExecutor(1) as writer:
        for stored in ordered.values():
            for chunk in source.chunks(stored):
                writes.append(writer.submit(write, chunk))
                catch_up(LIFETIME - 1)
        catch_up(0)
    file.seek(stamp.WEIGHTS_HASH_OFFSET)
    file.write(digest.hexdigest().encode())
    return digest.hexdigest()


def holds_tensors(path: Path, tensors: Mapping[str, Stored]) -> bool:
    """Whether a weights file has just these keys, each with this tensor.

    Shapes alone wouldn't show that two layers of one size have swapped their names.
    """
    with safe_open(path, "pt") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
        return shapes == {name: each.shape for name, each in tensors.items()} and all(
            torch.equal(as_bytes(file.get_tensor(name)), as_bytes(stored.read()))
            for name, stored in tensors.items()
            if stored.numel
        )


def _header(tensors: Mapping[str, Stored]) -> bytes:
    text = stamp.WEIGHTS_PREFIX + stamp.BLANK + b'","format":"pt"}'
    entries, offset = {}, 0
    for name, stored in tensors.items():
        entries[name] = {
            "dtype": TYPE_CODES[stored.dtype],
            "shape": stored.shape,
            "data_offsets": (offset, offset + _size(stored)),
        }
        offset += _size(stored)
    listing = json.dumps(entries, separators=(",", ":")).encode()
    text += b"," * bool(entries) + listing.removeprefix(b"{")
    text += b" " * (-(len(text) + 8) % _LINE)
    return struct.pack("<Q", len(text)) + text


def _size(stored: Stored) -> int:
    return stored.numel * stored.dtype.itemsize
