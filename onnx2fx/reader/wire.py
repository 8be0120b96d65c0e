"""Parses an ONNX file without loading the weights that are embedded in it.

protobuf would copy every weight into memory. So this walks the wire format and
replaces each large block of tensor data with a reference to its place in the file.
"""

import itertools
import mmap
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto as T

from onnx2fx.reader import limits
from onnx2fx.reader.extent import Extent

_LARGE = 4096  # smaller messages are copied without a look inside
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# The fields through which each message can hold a tensor.
_NESTED = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# Packed floats and doubles have the same bytes as `raw_data`.
_PLAIN_FIELDS: dict[int, int] = {
    **dict.fromkeys((T.FLOAT, T.COMPLEX64), T.FLOAT_DATA_FIELD_NUMBER),
    **dict.fromkeys((T.DOUBLE, T.COMPLEX128), T.DOUBLE_DATA_FIELD_NUMBER),
}
_MAX_TENSOR_FIELDS = 2 * limits.MAX_RANK

# A field's tag, its start, the start of its value, and its end.
_Field = tuple[int, int, int, int]
Block = tuple[int, Extent]  # a tensor's data, and the number of the field for it


def load_without_weights(path: Path) -> tuple[onnx.ModelProto, dict[str, Extent]]:
    """The model, and the extents that its new external-data locations stand for."""
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        stripper = _Stripper(path.absolute(), data)
        stripped = stripper.message("model", 0, len(data), 0)
    return onnx.ModelProto.FromString(stripped), stripper.extents


def with_weights(
    proto: onnx.ModelProto, blocks: Mapping[str, Block], prefix: str
) -> list[bytes | Extent]:
    """The pieces of the file in which each location in `blocks` is data again.

    All those locations start with `prefix`.
    """
    splicer = _Splicer(proto.SerializeToString(), blocks, prefix.encode())
    return splicer.message("model", 0, len(splicer.data))


def length_of(pieces: list[bytes | Extent]) -> int:
    return sum(
        each.length if isinstance(each, Extent) else len(each) for each in pieces
    )


def field_of(extent: Extent) -> int:
    """The number of the field that an embedded tensor's data is in."""
    tag = Extent(extent.path, extent.offset - len(_encode(extent.length)) - 1, 1)
    return int(tag.read()) >> 3


class _Reader:
    data: bytes | mmap.mmap

    def fields(self, position: int, end: int) -> Iterator[_Field]:
        while position < end:
            start = position
            tag, position = self.varint(position)
            body = position
            if tag < 8:
                raise DecodeError("no field has the number 0")
            if tag & 7 == _BYTES:
                length, body = self.varint(position)
                position = body + length
            elif tag & 7 == _VARINT:
                _, position = self.varint(position)
            elif tag & 7 in (_FIXED64, _FIXED32):
                position += 8 if tag & 7 == _FIXED64 else 4
            else:
                raise DecodeError("unknown wire type")
            if position > end:
                raise DecodeError("a field runs past the end of its message")
            yield tag, start, body, position

    def varint(self, position: int) -> tuple[int, int]:
        value = shift = 0
        for byte in self.data[position : position + 10]:
            position += 1
            if byte < 0x80:
                return value | byte << shift, position
            value |= (byte & 0x7F) << shift
            shift += 7
        raise DecodeError("unterminated integer")


class _Splicer(_Reader):
    def __init__(self, data: bytes, blocks: Mapping[str, Block], prefix: bytes) -> None:
        self.data, self.blocks, self.prefix = data, blocks, prefix

    def message(self, kind: str, position: int, end: int) -> list[bytes | Extent]:
        if kind == "tensor":
            return self.tensor(position, end)
        pieces: list[bytes | Extent] = []
        for tag, start, body, stop in self.fields(position, end):
            inner_kind = _NESTED[kind].get(tag >> 3)
            if inner_kind and self.data.find(self.prefix, body, stop) >= 0:
                inner = self.message(inner_kind, body, stop)
                head = _encode(tag) + _encode(length_of(inner))
                pieces += [self.data[position:start], head, *inner]
                position = stop
        return [*pieces, self.data[position:end]]

    def tensor(self, position: int, end: int) -> list[bytes | Extent]:
        [entry] = T.FromString(self.data[position:end]).external_data
        number, extent = self.blocks[entry.value]
        head = _encode(number << 3 | _BYTES) + _encode(extent.length)
        before, after = b"", b""
        for tag, start, _, stop in self.fields(position, end):
            if tag >> 3 < number:
                before += self.data[start:stop]
            elif tag >> 3 != T.EXTERNAL_DATA_FIELD_NUMBER:
                after += self.data[start:stop]
        return [before, head, extent, after]


class _Stripper(_Reader):
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.extents: dict[str, Extent] = {}
        self.prefix = secrets.token_hex(8)  # so that no real location can match
        self.nodes = self.fields_seen = 0

    def message(self, kind: str, position: int, end: int, depth: int) -> bytes:
        if kind == "tensor":
            return self.tensor(position, end)
        if depth > 3 * limits.MAX_SUBGRAPH_DEPTH + 4:
            raise limits.too_deep()
        parts, copied = [], position
        for tag, start, body, stop in self.fields(position, end):
            inner_kind = _NESTED[kind].get(tag >> 3)
            self.count(inner_kind)
            if inner_kind and stop - body >= _LARGE:
                inner = self.message(inner_kind, body, stop, depth + 1)
                parts += [self.data[copied:start], _encode(tag), _encode(len(inner))]
                parts.append(inner)
                copied = stop
        return b"".join([*parts, self.data[copied:end]])

    def count(self, kind: str | None) -> None:
        """Refuse before protobuf turns each two-byte field into a large object."""
        self.nodes += kind == "node"
        self.fields_seen += 1
        if self.nodes > limits.MAX_NODES:
            raise limits.too_many_nodes()
        if self.fields_seen > limits.MAX_FIELDS:
            raise limits.past_limit(
                f"the file has more than {limits.MAX_FIELDS:,} protobuf fields"
            )

    def tensor(self, position: int, end: int) -> bytes:
        fields = list(itertools.islice(self.fields(position, end), _MAX_TENSOR_FIELDS))
        tag, start, body, stop = max(fields, key=lambda field: field[3] - field[2])
        repeated = sum(field[0] >> 3 == tag >> 3 for field in fields) > 1
        if repeated or stop - body < _LARGE or len(fields) == _MAX_TENSOR_FIELDS:
            return self.data[position:end]
        tensor = T.FromString(self.data[position:start] + self.data[stop:end])
        plain = _PLAIN_FIELDS.get(tensor.data_type)
        if tag >> 3 != T.RAW_DATA_FIELD_NUMBER and (
            tag >> 3 != plain or tensor.HasField("raw_data")
        ):
            return self.data[position:end]
        if tensor.data_location != T.EXTERNAL:
            location = f"{self.prefix}:{len(self.extents)}"
            self.extents[location] = Extent(self.path, body, stop - body)
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value=location)
        return tensor.SerializeToString()


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
