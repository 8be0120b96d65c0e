"""A model's local functions, and how far their calls would expand."""

from collections.abc import Iterable

import onnx

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader import limits
from onnx2fx.reader.attributes import text

_Key = tuple[str, str, str]


def domain_name(name: str) -> str:
    return "" if name == "ai.onnx" else text(name)


class Functions:
    def __init__(self, protos: Iterable[onnx.FunctionProto]) -> None:
        self._protos = {(domain_name(f.domain), f.name, f.overload): f for f in protos}
        self._sizes: dict[_Key, int] = {}

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._protos.get(_key(node)) if self._protos else None

    def check_expansion(self, graph: onnx.GraphProto) -> None:
        """Counts without expanding, since a few functions can stand for billions."""
        if self._protos and self._size(graph.node, (), 0) > limits.MAX_EXPANDED_NODES:
            raise limits.too_much_expansion()

    def _size(
        self, nodes: Iterable[onnx.NodeProto], callers: tuple[_Key, ...], depth: int
    ) -> int:
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            raise limits.too_deep()
        size = 0
        for node in nodes:
            items = len(node.input) + len(node.output) + len(node.metadata_props)
            for attribute in node.attribute:
                items += 1 + len(attribute.ints) + len(attribute.floats)
                items += len(attribute.strings) + len(attribute.s) // 8
                if attribute.HasField("g"):
                    size += self._size(attribute.g.node, callers, depth + 1)
            # A long list costs as much to repeat as many nodes do.
            size += 1 + items // 64 if callers else 0
            if _key(node) in self._protos:
                size += self._call_size(_key(node), callers, depth)
        return size

    def _call_size(self, key: _Key, callers: tuple[_Key, ...], depth: int) -> int:
        if key in callers:
            raise InvalidModelError(
                f"function {key[1]!r} calls itself, which ONNX forbids; "
                "export the model again"
            )
        check_call_depth(len(callers))
        if key not in self._sizes:
            nodes = self._protos[key].node
            self._sizes[key] = self._size(nodes, (*callers, key), depth)
        return self._sizes[key]


def check_call_depth(callers: int) -> None:
    if callers >= limits.MAX_CALL_DEPTH:
        raise limits.past_limit(
            f"function calls are nested more than {limits.MAX_CALL_DEPTH} deep"
        )


def _key(node: onnx.NodeProto) -> _Key:
    return domain_name(node.domain), node.op_type, node.overload
