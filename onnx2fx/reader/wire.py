"""Parses an ONNX file without loading the weights that are embedded in it.

protobuf would copy every weight into memory. So this walks the wire format and
replaces each large `raw_data` field with a reference to its place in the file.
"""

import mmap
import secrets
from pathlib import Path

import onnx

from onnx2fx.reader.stored import Extent

_LARGE = 4096  # smaller messages are copied without a look inside
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

# The fields through which each message can hold a tensor.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}


def load_without_weights(path: Path) -> tuple[onnx.ModelProto, dict[str, Extent]]:
    """The model, and the extents that its new external-data locations stand for."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        stripper = _Stripper(path.absolute(), data)
        stripped = stripper.message("model", 0, len(data))
    return onnx.ModelProto.FromString(stripped), stripper.extents


class _Stripper:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.extents: dict[str, Extent] = {}
        self.prefix = secrets.token_hex(8)  # so that no real location can match

    def message(self, kind: str, position: int, end: int) -> bytes:
        parts = []
        while position < end:
            start = position
            tag, position = self.varint(position)
            body = position
            if tag & 7 == _BYTES:
                length, body = self.varint(position)
                position = body + length
            elif tag & 7 == _VARINT:
                _, position = self.varint(position)
            elif tag & 7 in (_FIXED64, _FIXED32):
                position += 8 if tag & 7 == _FIXED64 else 4
            else:
                raise ValueError("unknown wire type")
            if position > end:
                raise ValueError("a field runs past the end of its message")
            large = position - body >= _LARGE
            if large and kind == "tensor" and tag >> 3 == _RAW_DATA:
                parts.append(self.reference(body, position - body))
            elif large and tag >> 3 in _NESTED[kind]:
                inner = self.message(_NESTED[kind][tag >> 3], body, position)
                parts += [_encode(tag), _encode(len(inner)), inner]
            else:
                parts.append(self.data[start:position])
        return b"".join(parts)

    def reference(self, offset: int, length: int) -> bytes:
        location = f"{self.prefix}:{len(self.extents)}"
        self.extents[location] = Extent(self.path, offset, length)
        tensor = onnx.TensorProto()
        tensor.external_data.add(key="location", value=location)
        return tensor.SerializeToString()

    def varint(self, position: int) -> tuple[int, int]:
        value = 0
        for index, byte in enumerate(self.data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, position + index + 1
        raise ValueError("unterminated integer")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
