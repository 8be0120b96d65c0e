"""The ONNX model in memory: sorted, with functions inlined and Constants lifted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx

from onnx2fx.options import Options
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.stored import Stored


@dataclass(frozen=True)
class FunctionCall:
    """The call of a local function that a node was inlined from."""

    function: str
    node_name: str
    number: int  # unique in the model


@dataclass(eq=False)
class Node:
    name: str
    domain: str
    op: str
    opset: int
    inputs: list[str]  # "" is an omitted optional value
    outputs: list[str]
    # Numbers, strings, `Stored`, `Graph` and TypeProto, or tuples of them.
    attributes: dict[str, Any] = field(default_factory=dict)
    attribute_protos: dict[str, onnx.AttributeProto] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    calls: tuple[FunctionCall, ...] = ()
    # The types that the node's graph declares for its values. They can be stale.
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict, repr=False)
    proto: onnx.NodeProto | None = field(default=None, repr=False)  # as in the file

    @property
    def graphs(self) -> list[Graph]:
        return [a for a in self.attributes.values() if isinstance(a, Graph)]

    @property
    def reads(self) -> list[str]:
        """The inputs, and the outer values that subgraphs capture."""
        captured = [name for graph in self.graphs for name in graph.captures]
        return [name for name in self.inputs if name] + captured

    @property
    def label(self) -> str:
        """What to call the node: many have no name, but all have an output."""
        return self.name or next(filter(None, self.outputs), "")

    @cached_property
    def indices(self) -> tuple[str, ...]:
        """Which repeat of a block the node is in, such as the 3 of `layer.3`."""
        scopes = self.metadata.get("pkg.torch.onnx.name_scopes", "").rpartition(",")[0]
        return tuple(re.findall(r"\.(\d+)", scopes or self.name.rpartition("/")[0]))

    @cached_property
    def module(self) -> str:
        """Equal for the nodes of one PyTorch module; empty if the file names none."""
        scopes = self.metadata.get("pkg.torch.onnx.name_scopes", "").rpartition(",")[0]
        return scopes or self.name.rpartition("/")[0] * self.name.startswith("/")

    def __str__(self) -> str:
        return f"node {self.label!r} ({repr(self.op)[1:-1]}, opset {self.opset})"

    def to_proto(self) -> onnx.NodeProto:
        """The node alone, with its values named `in0`, `in1`, ..., `out0`, ..."""
        proto = onnx.NodeProto(op_type=self.op, domain=self.domain)
        proto.input.extend(n and f"in{i}" for i, n in enumerate(self.inputs))
        proto.output.extend(n and f"out{i}" for i, n in enumerate(self.outputs))
        for name, attribute in self.attribute_protos.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        return proto


@dataclass(frozen=True)
class Port:
    """An input or output of a graph, with its declared type."""

    name: str
    type: onnx.TypeProto


@dataclass(eq=False)
class Graph:
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[str, Stored]
    nodes: list[Node]
    captures: list[str]  # the values read from enclosing graphs
    dropped: frozenset[str] = frozenset()  # the inputs that --fix or --cut took away

    def walk(self) -> Iterator[Graph]:
        """This graph and all that are nested in it."""
        yield self
        for node in self.nodes:
            for graph in node.graphs:
                yield from graph.walk()

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.walk() for node in graph.nodes)


@dataclass(eq=False)
class Model:
    graph: Graph
    opsets: Mapping[str, int]
    proto: onnx.ModelProto  # without its large weights, if it was read from a file
    external: tuple[Extent, ...] = ()  # the tensor data that is in other files
    options: Options = field(default_factory=Options)  # that it was read with
    fixed: frozenset[str] = frozenset()  # the constants that --fix made
