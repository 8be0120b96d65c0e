"""The new version of one graph while it is built. The old one stays as it is."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import onnx

from onnx2fx.lower.integer_products import Definitions
from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.stored import Stored

_OPSET = 23  # of the nodes that are added
_SUFFIX = re.compile(r"_(quant(ized)?|Bnb4|[Qq][248](G\d+)?)$")


def plain_name(name: str) -> str:
    """The name from before a quantiser marked it."""
    return _SUFFIX.sub("", name).replace(".qweight", ".weight") or name


class Draft(Definitions):
    def __init__(self, graph: Graph, parent: Draft | None = None) -> None:
        super().__init__(graph)
        self.graph, self.parent = graph, parent
        self.nodes: list[Node] = []
        self.aliases: dict[str, str] = {}
        self.floats: dict[Hashable, str] = {}  # what has been dequantised already
        self.local = _defined_in(graph)
        self.taken: set[str] = (
            parent.taken if parent else set().union(*map(_defined_in, graph.walk()))
        )

    def owner(self, name: str) -> Draft:
        """The draft of the graph that defines `name`."""
        return (
            self.parent.owner(name) if self.parent and name not in self.local else self
        )

    def resolve(self, name: str) -> str:
        return self.owner(name).aliases.get(name, name)

    def is_new(self, name: str) -> bool:
        """Whether this is a weight that has been dequantised."""
        return name in self.owner(name).floats.values()

    def fresh(self, hint: str) -> str:
        candidates = (f"{hint}_{n}" if n else hint for n in itertools.count())
        name = next(name for name in candidates if name and name not in self.taken)
        self.taken.add(name)
        self.local.add(name)
        return name

    def store(self, data: Stored) -> str:
        name = self.fresh(data.name)
        self.constants[name] = data
        return name

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        super().keep(node)

    def add(
        self,
        beside: Node,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[str] = (),
        **attributes: Any,
    ) -> str:
        """Add a standard node in the scope of `beside`; return its first output."""
        outputs = outputs or [self.fresh(f"{plain_name(beside.label)}_{op}")]
        attributes = {k: v for k, v in attributes.items() if v != ()}
        protos = {k: onnx.helper.make_attribute(k, v) for k, v in attributes.items()}
        node = Node(
            plain_name(beside.name), "", op, _OPSET, list(inputs), list(outputs)
        )
        node.attributes, node.attribute_protos = attributes, protos
        node.metadata, node.calls = beside.metadata, beside.calls
        self.keep(node)
        return outputs[0]

    def finish(self) -> Graph:
        """The new graph, without what none of its outputs needs."""
        ports = [replace(p, name=self.resolve(p.name)) for p in self.graph.outputs]
        if self.parent is None:  # the model's outputs keep their names
            ports = self.graph.outputs
            for name in dict.fromkeys(p.name for p in ports if p.name in self.aliases):
                self.keep(
                    Node("", "", "Identity", _OPSET, [self.aliases[name]], [name])
                )
        needed, nodes = dict.fromkeys(port.name for port in ports), []
        for node in reversed(self.nodes):
            if any(name in needed for name in node.outputs):
                nodes.append(node)
                needed.update(dict.fromkeys(node.reads))
        constants = {n: data for n, data in self.constants.items() if n in needed}
        captures = [name for name in needed if name not in self.local]
        return Graph(self.graph.inputs, ports, constants, nodes[::-1], captures)


def _defined_in(graph: Graph) -> set[str]:
    outputs = (name for node in graph.nodes for name in node.outputs)
    return {*graph.constants, *(port.name for port in graph.inputs), *outputs}
