"""Turns protobuf messages into the reader's `Model`, inlining function calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch
from onnx import AttributeProto as A

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.reader import tensors
from onnx2fx.reader.dtypes import shortest
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.model import FunctionCall, Graph, Model, Node, Port
from onnx2fx.reader.order import sort_nodes
from onnx2fx.reader.stored import Stored


def parse_model(proto: onnx.ModelProto, files: DataFiles) -> Model:
    if not proto.HasField("graph"):
        raise InvalidModelError("not an ONNX model: it has no graph")
    # Files from before IR version 3 have no opset list.
    opsets = _opsets(proto.opset_import) or {"": 1}
    graph = _Parser(files, proto.functions).graph(proto.graph, _Context(opsets))
    if graph.captures:
        raise InvalidModelError(f"value {graph.captures[0]!r} is never defined")
    graph.inputs = [port for port in graph.inputs if port.name not in graph.constants]
    return Model(graph, opsets, proto)


def expand(call: Node, function: onnx.FunctionProto) -> Graph:
    """The body of `function` for one call, in the caller's value names."""
    parser = _Parser(DataFiles(None), [])
    constants: dict[str, Stored] = {}
    nodes = parser.inline(call, function, {call.domain: call.opset}, constants)
    return Graph([], [], constants, sort_nodes(nodes), [])


@dataclass(frozen=True)
class _Context:
    """What names and attribute references mean inside one function call."""

    opsets: Mapping[str, int]
    rename: Callable[[str], str] = str
    arguments: Mapping[str, tuple[A, Any]] = field(default_factory=dict)
    calls: tuple[FunctionCall, ...] = ()


class _Parser:
    def __init__(
        self, files: DataFiles, functions: Iterable[onnx.FunctionProto]
    ) -> None:
        self.files = files
        self.functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self.call_numbers = itertools.count()

    def graph(self, proto: onnx.GraphProto, context: _Context) -> Graph:
        rename = context.rename
        initializers = [
            *(tensors.dense(t, rename(t.name), self.files) for t in proto.initializer),
            *(
                tensors.sparse(t, rename(t.values.name), self.files)
                for t in proto.sparse_initializer
            ),
        ]
        constants = {s.name: replace(s, initializer=True) for s in initializers}
        nodes = sort_nodes(self.nodes(proto.node, context, constants))
        inputs = [Port(rename(value.name), value.type) for value in proto.input]
        outputs = [Port(rename(value.name), value.type) for value in proto.output]
        defined = {*constants, *(port.name for port in inputs)}
        defined.update(name for node in nodes for name in node.outputs)
        reads = [name for node in nodes for name in node.reads]
        reads += [port.name for port in outputs]
        captures = [name for name in dict.fromkeys(reads) if name not in defined]
        return Graph(inputs, outputs, constants, nodes, captures)

    def nodes(
        self,
        protos: Iterable[onnx.NodeProto],
        context: _Context,
        constants: dict[str, Stored],
    ) -> list[Node]:
        nodes = []
        for proto in protos:
            node = self.node(proto, context)
            if function := self.functions.get((node.domain, node.op, proto.overload)):
                nodes += self.inline(node, function, context.opsets, constants)
            elif (node.domain, node.op) == ("", "Constant"):
                stored = _constant(node)
                constants[stored.name] = stored
            else:
                nodes.append(node)
        return nodes

    def node(self, proto: onnx.NodeProto, context: _Context) -> Node:
        domain = _domain(proto.domain)
        node = Node(
            proto.name,
            domain,
            proto.op_type,
            context.opsets.get(domain, 1),
            [name and context.rename(name) for name in proto.input],
            [name and context.rename(name) for name in proto.output],
            metadata={entry.key: entry.value for entry in proto.metadata_props},
            calls=context.calls,
        )
        if not domain and domain not in context.opsets:
            raise InvalidModelError("the model doesn't say which ONNX opset it uses")
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                bound = attribute, self.attribute(attribute, node, context)
            elif attribute.ref_attr_name in context.arguments:
                bound = context.arguments[attribute.ref_attr_name]
            else:
                continue
            node.attribute_protos[attribute.name], node.attributes[attribute.name] = (
                bound
            )
        return node

    def attribute(self, proto: A, node: Node, context: _Context) -> Any:
        match proto.type:
            case A.INT:
                return proto.i
            case A.INTS:
                return tuple(proto.ints)
            case A.FLOAT:
                return shortest(proto.f)
            case A.FLOATS:
                return tuple(map(shortest, proto.floats))
            case A.STRING:
                return proto.s.decode(errors="replace")
            case A.STRINGS:
                return tuple(text.decode(errors="replace") for text in proto.strings)
            case A.TENSOR:
                return tensors.dense(proto.t, node.label, self.files)
            case A.SPARSE_TENSOR:
                return tensors.sparse(proto.sparse_tensor, node.label, self.files)
            case A.GRAPH:
                return self.graph(proto.g, context)
            case A.TYPE_PROTO:
                return proto.tp
        raise UnsupportedError(f"{node}: can't read attribute {proto.name!r}")

    def inline(
        self,
        call: Node,
        function: onnx.FunctionProto,
        opsets: Mapping[str, int],
        constants: dict[str, Stored],
    ) -> list[Node]:
        record = FunctionCall(function.name, call.name, next(self.call_numbers))
        if len(call.calls) > 64:
            raise InvalidModelError(f"function {function.name!r} calls itself")
        inputs = itertools.chain(call.inputs, itertools.repeat(""))
        names = dict(zip(function.input, inputs, strict=False))
        copies = []
        for inner, outer in zip(function.output, call.outputs, strict=False):
            if outer and names.setdefault(inner, outer) != outer:
                copies.append(Node("", "", "Identity", 1, [names[inner]], [outer]))
        # The depth keeps the names apart when one expansion leads to another.
        prefix = f"{len(call.calls)}:{record.number}:"
        context = _Context(
            {**opsets, **_opsets(function.opset_import)},
            lambda name: names.get(name, prefix + name),
            calls=(*call.calls, record),
        )
        arguments = {
            default.name: (default, self.attribute(default, call, context))
            for default in function.attribute_proto
        }
        for name, proto in call.attribute_protos.items():
            arguments[name] = proto, call.attributes[name]
        context = replace(context, arguments=arguments)
        return self.nodes(function.node, context, constants) + copies


def _constant(node: Node) -> Stored:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidModelError(f"{node} must have one value and one output")
    [(kind, value)] = node.attributes.items()
    if isinstance(value, Stored):
        return replace(value, name=node.outputs[0])
    if kind not in ("value_int", "value_ints", "value_float", "value_floats"):
        raise UnsupportedError(f"{node}: {kind!r} has no equal in PyTorch")
    dtype = torch.int64 if "int" in kind else torch.float32
    return Stored.of(torch.tensor(value, dtype=dtype, device="cpu"), node.outputs[0])


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}
