"""Walks a model as its file has it: through subgraphs and local functions."""

from collections.abc import Iterator

import onnx


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    pending = [proto.graph.node, *(function.node for function in proto.functions)]
    while pending:
        for node in pending.pop():
            yield node
            pending += [a.g.node for a in node.attribute if a.HasField("g")]


def all_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """The dense initializers and tensor attributes."""
    yield from proto.graph.initializer
    for node in all_nodes(proto):
        for attribute in node.attribute:
            yield from [attribute.t] * attribute.HasField("t")
            yield from (*attribute.tensors, *attribute.g.initializer)
