"""Has a `forward` work out its named sizes from attributes of its module."""

import operator
from dataclasses import dataclass
from typing import Any

from torch import fx

from onnx2fx.ir.formulas import Named, keywords_in
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.recover.loop_nodes import counter


def named_sizes(graph: fx.Graph) -> list[Named]:
    return [size for node in all_nodes(graph) for size in _named_in(node)]


def _named_in(node: fx.Node) -> list[Named]:
    found: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), found.append)
    return [value for value in found if isinstance(value, Named)]


def read_keywords(graph: fx.Graph, taken: set[str]) -> dict[str, str]:
    """Returns the attribute that must hold each keyword."""
    kept = {name: unique(name, taken) for name in keywords_in(named_sizes(graph))}

    def computed(value: Any, user: fx.Node) -> Any:
        if not isinstance(value, Named):
            return value
        sizes = {n: _Number.read(user, kept[n]) for n in value.formula.names}
        return value.formula(sizes).node

    for node in [node for node in all_nodes(graph) if kept and _named_in(node)]:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs),
            lambda value, n=node: computed(value, n),  # type: ignore[misc]
        )
    return kept


@dataclass
class _Number:
    """A Python integer that is computed just before its `user`."""

    node: fx.Node
    user: fx.Node

    @classmethod
    def read(cls, user: fx.Node, attribute: str) -> "_Number":
        node = _before(user, "get_attr", "size")
        notes(node).path = (attribute,)
        return cls(node, user)

    def _apply(self, function: Any, *operands: Any) -> "_Number":
        args = (each.node if isinstance(each, _Number) else each for each in operands)
        return _Number(_before(self.user, "call_function", function, *args), self.user)

    def __add__(self, other: Any) -> "_Number":
        return self._apply(operator.add, self, other)

    def __rmul__(self, other: int) -> "_Number":
        return self._apply(operator.mul, other, self)

    def __floordiv__(self, other: int) -> "_Number":
        return self._apply(operator.floordiv, self, other)


def _before(user: fx.Node, op: str, target: Any, *args: Any) -> fx.Node:
    with user.graph.inserting_before(user):
        return create(user.graph, op, target, args, noted=Notes(counter()))
