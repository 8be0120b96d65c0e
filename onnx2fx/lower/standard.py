"""What the ONNX standard itself knows about a node: its types and its function body."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
import torch
from onnx.defs import OpSchema

from onnx2fx.errors import UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import as_host, fixed
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.types import to_info, to_proto
from onnx2fx.ir.values import Value, info_of
from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.parse import expand

Inputs = Sequence[Value | None]


@cache
def schema(domain: str, op: str, opset: int) -> Any:
    """An `OpSchema` or None. onnx's type stubs leave out its function bodies."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_body(node: Node) -> bool:
    found = schema(node.domain, node.op, node.opset)
    return bool(found and (found.has_function or found.has_context_dependent_function))


def function_body(node: Node, inputs: Inputs) -> Graph:
    """The simpler nodes by which the standard defines this one."""
    found = schema(node.domain, node.op, node.opset)
    if found is None or not has_body(node):
        raise UnsupportedError("this form of the operator is not supported")
    node = _with_defaults(node, found)
    if found.has_function:
        version = _closest(found.function_opset_versions, node.opset)
        data = found.get_function_with_opset_version(version)
    else:
        version = _closest(found.context_dependent_function_opset_versions, node.opset)
        types = [Info() if value is None else info_of(value) for value in inputs]
        data = found.get_context_dependent_function_with_opset_version(
            version,
            node.to_proto().SerializeToString(),
            [to_proto(t, lambda _: "").SerializeToString() for t in types],
        )
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise UnsupportedError("the standard gives no function body for these inputs")
    return expand(node, function)


def output_infos(node: Node, inputs: Inputs) -> list[Info]:
    """The types that onnx infers for one node, or unknown ones where it can't."""
    found = schema(node.domain, node.op, node.opset)
    unknown = [Info()] * len(node.outputs)
    if found is None or node.graphs:
        return unknown
    if node.op == "Squeeze" and inputs[0] is not None:
        # onnx reads an empty list of axes as none of them; onnxruntime and we, as all.
        return [replace(info_of(inputs[0]), shape=None)]
    names: dict[Dim, str] = {}

    def name_of(dim: Sym) -> str:
        return names.setdefault(dim, f"s{len(names)}")

    given = {f"in{i}": value for i, value in enumerate(inputs) if value is not None}
    types = {name: to_proto(info_of(value), name_of) for name, value in given.items()}
    data = {name: proto for name, value in given.items() if (proto := _data(value))}
    opsets = [onnx.helper.make_opsetid(node.domain, node.opset)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            found, node.to_proto(), types, data, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return unknown
    symbols = {name: dim for dim, name in names.items()}
    return [
        to_info(
            inferred.get(f"out{index}", onnx.TypeProto()),
            lambda name: symbols.get(name) or dims.fresh(),
        )
        for index in range(len(node.outputs))
    ]


def _data(value: Value) -> onnx.TensorProto | None:
    """Small fixed integers, which inference reads as axes and sizes."""
    if info_of(value).dtype != torch.int64 or not (host := as_host(value)):
        return None
    items = fixed(tuple(host.items.flat))
    if items is None:
        return None
    return onnx.helper.make_tensor("", onnx.TensorProto.INT64, host.items.shape, items)


def _with_defaults(node: Node, found: OpSchema) -> Node:
    protos, values = dict(node.attribute_protos), dict(node.attributes)
    for name, attribute in found.attributes.items():
        if name not in protos and attribute.default_value.type:
            protos[name] = attribute.default_value
            value = onnx.helper.get_attribute_value(attribute.default_value)
            value = value.decode() if isinstance(value, bytes) else value
            values[name] = tuple(value) if isinstance(value, list) else value
    return replace(node, attribute_protos=protos, attributes=values)


def _closest(versions: Sequence[int], opset: int) -> int:
    return max((v for v in versions if v <= opset), default=min(versions))
