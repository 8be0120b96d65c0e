"""Reads the attributes that hold plain values, and checks types against the schema."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, cast

import onnx
from onnx import AttributeProto as A

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.reader.dtypes import shortest
from onnx2fx.reader.model import Node

# The oldest files don't state an attribute's type.
_TYPE_OF_FIELD = {
    **{"f": A.FLOAT, "i": A.INT, "s": A.STRING, "t": A.TENSOR, "g": A.GRAPH},
    **{"floats": A.FLOATS, "ints": A.INTS, "strings": A.STRINGS},
}
_WIDENINGS = {(A.INT, A.FLOAT), (A.INTS, A.FLOATS)}


class Floats(tuple[float, ...]):
    """A list of numbers that knows its attribute, since it may be a weight."""

    proto: A


def text(value: str | bytes) -> str:
    """protobuf gives bytes for a name that is not UTF-8, as old exporters wrote."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def type_of(proto: A) -> int:
    if proto.type:
        return proto.type
    present = (_TYPE_OF_FIELD.get(field.name) for field, _ in proto.ListFields())
    return next(filter(None, present), A.INTS)


def plain_value(proto: A, node: Node) -> Any:
    match type_of(proto):
        case A.INT:
            return proto.i
        case A.INTS:
            return tuple(proto.ints)
        case A.FLOAT:
            return shortest(proto.f)
        case A.FLOATS:
            floats = Floats(map(shortest, proto.floats))
            floats.proto = proto
            return floats
        case A.STRING:
            return proto.s.decode(errors="replace")
        case A.STRINGS:
            return tuple(item.decode(errors="replace") for item in proto.strings)
        case A.TYPE_PROTO:
            return proto.tp
    kind = _name(proto.type)
    raise UnsupportedError(
        f"{node}: can't read attribute {proto.name!r} of type {kind}"
    )


def check_types(node: Node) -> None:
    """So that no lowering gets text where it expects a number."""
    expected = _schema_types(node.domain, node.op, node.opset)
    for name, proto in node.attribute_protos.items():
        given = type_of(proto)
        wanted = expected.get(name, given)
        if given != wanted and (given, wanted) not in _WIDENINGS:
            raise InvalidModelError(
                f"{node}: attribute {name!r} must be of type {_name(wanted)}, "
                f"not {_name(given)}; export the model again"
            )


@lru_cache(maxsize=1024)
def _schema_types(domain: str, op: str, opset: int) -> Mapping[str, int]:
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return {}
    # The types are an IntEnum, though onnx's stubs don't say so.
    return {name: cast(int, each.type) for name, each in schema.attributes.items()}


def _name(kind: int) -> str:
    return A.AttributeType.Name(kind).lower()
