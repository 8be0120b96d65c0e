"""Builds the nested graphs of control flow nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.coerce import as_host, as_tensor, literal
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import Scalar, unwrap
from onnx2fx.ir.values import Host, Tensor, Value, info_of

_HOST_TYPES = (torch.int64, torch.bool)


@dataclass
class Body:
    """A nested graph whose results are not settled yet."""

    builder: Builder

    @classmethod
    def new(cls) -> "Body":
        builder = Builder(fx.Graph(), parent=active())
        builder.notes = active().notes
        return cls(builder)

    def tensor(self, value: Value) -> Tensor:
        with self.builder.activate():
            return as_tensor(value)

    def finish(self, results: Sequence[Any]) -> list[fx.Node]:
        """Return `results` from the graph, and give the outer values that it reads."""
        self.builder.graph.output(
            fx.map_arg(unwrap(tuple(results)), self.builder.local)
        )
        return list(self.builder.captures)


def add_control_node(
    target: Callable[..., Any],
    args: tuple[Any, ...],
    bodies: Sequence[Body],
    parts: Sequence[Info],
) -> list[Tensor]:
    known = Info(parts=tuple(parts))
    node = active().add("call_function", target, unwrap(args), known=known)
    graphs = notes(node).bodies = tuple(body.builder.graph for body in bodies)
    if any(notes(inner).random for graph in graphs for inner in all_nodes(graph)):
        notes(node).random = True
    return Tensor(node).unpack(len(parts))


def condition(value: Value) -> bool | Scalar | Tensor:
    """Something that Python's `if` can test."""
    number = literal(value)
    if number is None:
        return as_tensor(value)
    return number if isinstance(number, Scalar) else bool(number)


def host_numbers(value: Value) -> Host | None:
    """Integers and bools that can pass through control flow as Python numbers."""
    return as_host(value) if info_of(value).dtype in _HOST_TYPES else None
