"""Gives each call of a local function a copy of it, so that calls can train apart."""

import copy
from collections.abc import Iterable, Iterator

import onnx

from onnx2fx.reader.functions import Functions
from onnx2fx.reader.trim import names


class PrivateFunctions:
    """The copies differ only in their overload, which no generated name depends on."""

    def __init__(self, proto: onnx.ModelProto, prefix: str) -> None:
        self.proto, self.count = proto, len(proto.functions)
        # Each call, its function's index and its copy; callees before their callers.
        self.calls: list[tuple[onnx.NodeProto, int, onnx.FunctionProto]] = []
        self._originals = list(proto.functions)
        self._known, self._prefix = Functions(self._originals), prefix
        self._known.check_expansion(proto.graph)
        self._holders: dict[int, tuple[onnx.NodeProto, onnx.FunctionProto]] = {}
        if self.count:
            self._separate(proto.graph.node)

    def _separate(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for node in _nested(nodes):
            if function := self._known.called_by(node):
                index = next(i for i, f in enumerate(self._originals) if f is function)
                own = self.proto.functions.add()
                own.CopyFrom(function)
                own.overload = f"{self._prefix}{len(self.proto.functions)}"
                self._holders.update({id(n): (n, own) for n in _nested(own.node)})
                self._separate(own.node)
                self.calls.append((node, index, own))
                node.overload = own.overload

    def around(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._holders[id(node)][1] if id(node) in self._holders else None

    def join(self) -> None:
        """Equal copies become one function again. The first kind keeps the name."""
        taken = {function.name for function in self._originals}
        kinds: dict[int, dict[bytes, onnx.FunctionProto]] = {}
        for node, index, own in self.calls:
            original, found = self._originals[index], kinds.setdefault(index, {})
            for message in (node, own):
                message.ClearField("overload")
                if original.HasField("overload"):
                    message.overload = original.overload
            if (text := own.SerializeToString()) not in found:
                own.name = names.fresh(own.name, taken) if found else own.name
                found[text] = copy.deepcopy(own)
            node.op_type = found[text].name
        del self.proto.functions[self.count :]
        for index, found in kinds.items():
            first, *others = found.values()
            self.proto.functions[index].CopyFrom(first)
            self.proto.functions.extend(others)


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in names.subgraphs(node):
            yield from _nested(graph.node)
