"""The type of each value in a graph, as far as lowering gets."""

from contextlib import suppress
from dataclasses import replace

import onnx
from torch import fx

from onnx2fx.errors import Error
from onnx2fx.ir.builder import Builder
from onnx2fx.ir.info import Info
from onnx2fx.ir.types import declared_info
from onnx2fx.ir.values import Tensor, Value, info_of
from onnx2fx.lower.walk import lower_graph
from onnx2fx.reader.model import Graph, Port


def value_types(graph: Graph) -> dict[str, Info]:
    """Leaves out those that depend on a node which can't be converted."""
    values: dict[str, Value] = dict(graph.constants)
    builder = Builder(fx.Graph())
    with builder.activate():
        for port in graph.inputs:
            with suppress(Error):
                values[port.name] = Tensor(builder.placeholder(declared_info(port)))
        for node in graph.nodes:
            names = list(filter(None, node.outputs))
            ports = [Port(name, onnx.TypeProto()) for name in names]
            alone = replace(graph, inputs=[], outputs=ports, constants={}, nodes=[node])
            if all(name in values for name in node.reads):
                with suppress(Error):
                    results = lower_graph(alone, values, [])
                    values.update(zip(names, results, strict=True))
    return {name: info_of(value) for name, value in values.items()}
