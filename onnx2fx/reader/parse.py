"""Turns protobuf messages into the reader's `Model`, inlining function calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch
from onnx import AttributeProto as A

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.reader import limits, origins, tensors
from onnx2fx.reader.attributes import check_types, plain_value, text, type_of
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.functions import Functions, check_call_depth, domain_name
from onnx2fx.reader.model import FunctionCall, Graph, Model, Node
from onnx2fx.reader.order import sort_nodes
from onnx2fx.reader.ports import read_port
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.stored import Stored
from onnx2fx.reader.suffixes import drop_suffixes

_AGAIN = "download or export the model again"


def parse_model(proto: onnx.ModelProto, files: DataFiles) -> Model:
    if not proto.HasField("graph"):
        raise InvalidModelError(
            f"there is no graph, so this is cut short or not an ONNX model; {_AGAIN}"
        )
    opsets = _opsets(proto.opset_import)
    if not opsets:
        # The list follows the graph in the file, and was added in IR version 3.
        if proto.ir_version not in (1, 2):
            raise InvalidModelError(
                f"the model names no opset, so it may be cut short; {_AGAIN}"
            )
        opsets = {"": 1}
    functions = Functions(proto.functions)
    functions.check_expansion(proto.graph)
    graph = _Parser(files, functions).graph(proto.graph, _Context(opsets))
    if graph.captures:
        raise _undefined(graph, graph.captures[0])
    if not graph.outputs:
        raise InvalidModelError(f"the graph has no outputs; {_AGAIN}")
    drop_suffixes(graph)
    return Model(graph, opsets, proto, tuple(dict.fromkeys(files.used)))


def expand(call: Node, function: onnx.FunctionProto) -> Graph:
    """The body of `function` for one call, in the caller's value names."""
    parser = _Parser(DataFiles(None), Functions([]))
    constants: dict[str, Stored] = {}
    nodes = parser.inline(
        call, function, _Context({call.domain: call.opset}), constants
    )
    return Graph([], [], constants, sort_nodes(nodes), [])


@dataclass(frozen=True)
class _Context:
    """What names and attribute references mean inside one function call."""

    opsets: Mapping[str, int]
    rename: Callable[[str], str] = text
    arguments: Mapping[str, tuple[A, Any]] = field(default_factory=dict)
    calls: tuple[FunctionCall, ...] = ()
    depth: int = 0  # of subgraphs


class _Parser:
    def __init__(self, files: DataFiles, functions: Functions) -> None:
        self.files, self.functions = files, functions
        self.call_numbers = itertools.count()
        self.node_count = self.expanded_count = self.sparse_bytes = 0

    def graph(self, proto: onnx.GraphProto, context: _Context) -> Graph:
        if context.depth > limits.MAX_SUBGRAPH_DEPTH:
            raise limits.too_deep()
        rename = context.rename
        constants, strings = self.initializers(proto, rename)
        inputs = [read_port(rename(value.name), value.type) for value in proto.input]
        if not context.depth:
            inputs = [p for p in inputs if p.name not in constants]
            inputs = [p for p in inputs if p.name not in strings]
        outputs = [read_port(rename(value.name), value.type) for value in proto.output]
        initializers = set(constants)
        nodes = sort_nodes(self.nodes(proto.node, context, constants))
        declared = {rename(v.name): v.type for v in (*proto.value_info, *proto.output)}
        for node in nodes:
            node.declared = declared
        defined = set(constants)
        produced = [name for node in nodes for name in node.outputs if name]
        # In a subgraph, an initializer may be the default of an input.
        given = [port.name for port in inputs if port.name not in initializers]
        for name in given + produced:
            if name and name in defined:
                raise _defined_twice(name)
            defined.add(name)
        reads = [name for node in nodes for name in node.reads]
        reads += [port.name for port in outputs]
        captures = [name for name in dict.fromkeys(reads) if name not in defined]
        if used := strings.intersection(captures):
            raise UnsupportedError(
                f"tensor {min(used)!r}: string tensors have no equal in PyTorch; "
                "if it holds class labels, keep only the scores, with --cut"
            )
        return Graph(inputs, outputs, constants, nodes, captures)

    def initializers(
        self, proto: onnx.GraphProto, rename: Callable[[str], str]
    ) -> tuple[dict[str, Stored], set[str]]:
        """The tensors, and the names of those with text, which do no harm unused."""
        constants, strings = {}, set()
        parameters = origins.parameter_names(proto)
        for dense in proto.initializer:
            name = rename(dense.name)
            if dense.data_type == onnx.TensorProto.STRING:
                strings.add(name)
            else:
                constants[name] = tensors.dense(dense, name, self.files)
                constants[name].name = parameters.get(dense.name, name)
        for sparse in proto.sparse_initializer:
            name = rename(sparse.values.name)
            constants[name] = self.sparse(sparse, name)
        for stored in constants.values():
            stored.initializer = True
        return constants, strings

    def sparse(self, proto: onnx.SparseTensorProto, name: str) -> Stored:
        stored = tensors.sparse(proto, name, self.files)
        self.sparse_bytes += stored.numel * stored.dtype.itemsize
        if self.sparse_bytes > limits.MAX_SPARSE_BYTES:
            raise limits.past_limit(
                f"sparse tensors such as {name!r} would fill more than "
                f"{limits.MAX_SPARSE_BYTES >> 30} GiB"
            )
        return stored

    def nodes(
        self,
        protos: Sequence[onnx.NodeProto],
        context: _Context,
        constants: dict[str, Stored],
    ) -> list[Node]:
        self.count(len(protos), context)
        nodes = []
        for proto in protos:
            node = self.node(proto, context)
            if function := self.functions.called_by(proto):
                nodes += self.inline(node, function, context, constants)
                continue
            check_types(node)
            if (node.domain, node.op) == ("", "Constant"):
                stored = _constant(node)
                if stored.name and stored.name in constants:
                    raise _defined_twice(stored.name)
                constants[stored.name] = stored
            else:
                nodes.append(node)
        return nodes

    def count(self, nodes: int, context: _Context) -> None:
        self.node_count += nodes
        self.expanded_count += nodes if context.calls else 0
        if self.expanded_count > limits.MAX_EXPANDED_NODES:
            raise limits.too_much_expansion()
        if self.node_count > limits.MAX_NODES:
            raise limits.too_many_nodes()

    def node(self, proto: onnx.NodeProto, context: _Context) -> Node:
        domain = domain_name(proto.domain)
        node = Node(
            text(proto.name),
            domain,
            text(proto.op_type),
            context.opsets.get(domain, 1),
            [name and context.rename(name) for name in proto.input],
            [name and context.rename(name) for name in proto.output],
            metadata={text(e.key): text(e.value) for e in proto.metadata_props},
            calls=context.calls,
            proto=proto,
        )
        if not domain and domain not in context.opsets:
            raise InvalidModelError(
                f"the model doesn't say which ONNX opset it uses; {_AGAIN}"
            )
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                source, value = attribute, self.attribute(attribute, node, context)
            elif text(attribute.ref_attr_name) in context.arguments:
                source, value = context.arguments[text(attribute.ref_attr_name)]
                if isinstance(value, Graph):
                    self.count_shared(value, context, context.depth + 1)
            else:
                continue
            name = text(attribute.name)
            node.attribute_protos[name], node.attributes[name] = source, value
        return node

    def count_shared(self, graph: Graph, context: _Context, depth: int) -> None:
        """A graph passed to a function is parsed once, but lowered at each use."""
        if depth > limits.MAX_SUBGRAPH_DEPTH:
            raise limits.too_deep()
        self.count(len(graph.nodes), context)
        for node in graph.nodes:
            for inner in node.graphs:
                self.count_shared(inner, context, depth + 1)

    def attribute(self, proto: A, node: Node, context: _Context) -> Any:
        match type_of(proto):
            case A.TENSOR if proto.t.data_type == onnx.TensorProto.STRING:
                # The operator is then refused by name, which says more.
                return tuple(map(text, proto.t.string_data))
            case A.TENSOR:
                return tensors.dense(proto.t, node.label, self.files)
            case A.TENSORS:
                return tuple(
                    tensors.dense(each, node.label, self.files)
                    for each in proto.tensors
                )
            case A.SPARSE_TENSOR:
                return self.sparse(proto.sparse_tensor, node.label)
            case A.GRAPH:
                return self.graph(proto.g, replace(context, depth=context.depth + 1))
        return plain_value(proto, node)

    def inline(
        self,
        call: Node,
        function: onnx.FunctionProto,
        outer_context: _Context,
        constants: dict[str, Stored],
    ) -> list[Node]:
        check_call_depth(len(call.calls))
        record = FunctionCall(text(function.name), call.name, next(self.call_numbers))
        if any(call.inputs[len(function.input) :]):
            raise InvalidModelError(
                f"{call} has more inputs than its function; {_AGAIN}"
            )
        inputs = itertools.chain(call.inputs, itertools.repeat(""))
        names = dict(zip(map(text, function.input), inputs, strict=False))
        copies = []
        for inner, outer in zip(map(text, function.output), call.outputs, strict=False):
            if outer and names.setdefault(inner, outer) != outer:
                copies.append(Node("", "", "Identity", 1, [names[inner]], [outer]))
        # The depth keeps the names apart when one expansion leads to another.
        prefix = f"{len(call.calls)}:{record.number}:"
        context = _Context(
            {**outer_context.opsets, **_opsets(function.opset_import)},
            lambda name: names.get(text(name), prefix + text(name)),
            calls=(*call.calls, record),
            depth=outer_context.depth,
        )
        arguments = {
            text(default.name): (default, self.attribute(default, call, context))
            for default in function.attribute_proto
        }
        for name, proto in call.attribute_protos.items():
            arguments[name] = proto, call.attributes[name]
        context = replace(context, arguments=arguments)
        return self.nodes(function.node, context, constants) + copies


def _constant(node: Node) -> Stored:
    if len(node.attributes) != 1 or len(node.outputs) != 1:
        raise InvalidModelError(f"{node} must have one value and one output; {_AGAIN}")
    [(kind, value)] = node.attributes.items()
    name = node.outputs[0]
    if isinstance(value, Stored):
        assert isinstance(value.recipe, Source)
        return replace(value, name=name, recipe=replace(value.recipe, name=name))
    if kind in ("value", "value_string", "value_strings"):
        raise UnsupportedError(f"{node}: string tensors have no equal in PyTorch")
    numeric = type_of(node.attribute_protos[kind]) in (A.INT, A.INTS, A.FLOAT, A.FLOATS)
    if not numeric or kind.removesuffix("s") not in ("value_int", "value_float"):
        raise InvalidModelError(f"{node} has the invalid attribute {kind!r}; {_AGAIN}")
    dtype = torch.int64 if "int" in kind else torch.float32
    tensor = torch.tensor(value, dtype=dtype, device="cpu")
    shape, home = tuple(tensor.shape), node.attribute_protos[kind]
    return Stored(name, Source(dtype, shape, name, lambda: tensor, home=home))


def _undefined(graph: Graph, name: str) -> InvalidModelError:
    user = next((node for node in graph.all_nodes() if name in node.inputs), None)
    use = f"{user} reads it" if user else "it is an output"
    return InvalidModelError(f"value {name!r} is never defined, but {use}; {_AGAIN}")


def _defined_twice(name: str) -> InvalidModelError:
    return InvalidModelError(f"value {name!r} is defined twice; {_AGAIN}")


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_name(entry.domain): entry.version for entry in imports}
    if not 1 <= opsets.get("", 1) < 2**31:
        raise InvalidModelError(f"there is no ONNX opset {opsets['']}; {_AGAIN}")
    return opsets
