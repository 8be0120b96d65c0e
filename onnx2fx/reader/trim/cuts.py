"""Gives a graph other outputs, and drops what its outputs don't need."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from onnx2fx.errors import UsageError
from onnx2fx.reader.attributes import text
from onnx2fx.reader.trim import names


def set_outputs(graph: onnx.GraphProto, cut: Sequence[str]) -> None:
    known = set(map(text, names.defined(graph)))
    for name in cut:
        if name not in known:
            raise UsageError(_why_not(graph, name))
    # Other declared types are often stale, and onnxruntime would hold a value to them.
    declared = {value.name: value for value in (*graph.input, *graph.output)}
    outputs = [declared.get(name) or onnx.ValueInfoProto(name=name) for name in cut]
    chosen = onnx.GraphProto(output=outputs)
    graph.ClearField("output")
    graph.MergeFrom(chosen)


def _why_not(graph: onnx.GraphProto, name: str) -> str:
    for node in graph.node:
        bodies = (g for each in names.subgraphs(node) for g in names.nested(each))
        if any(name in names.defined(body) for body in bodies):
            owner = f"{node.op_type} {text(node.name or node.output[0])!r}"
            advice = "; --fix the input that decides it" * (node.op_type == "If")
            return f"can't cut at {name!r}, which exists only inside {owner}{advice}"
    return (
        f"the model has no value {name!r} to cut at"
        f"{names.nearest(name, names.defined(graph))}\n"
        "`onnx2fx inspect --values` lists them all"
    )


def drop_unneeded(graph: onnx.GraphProto, inputs: bool) -> None:
    """Nodes and stored tensors; and with `inputs`, those too."""
    needed = names.needed_for(graph, (value.name for value in graph.output))
    stored = set(names.stored(graph))
    keep(graph.input, lambda v: v.name in needed or not (inputs or v.name in stored))
    keep(graph.node, lambda node: not needed.isdisjoint(node.output))
    keep(graph.initializer, lambda tensor: tensor.name in needed)
    keep(graph.sparse_initializer, lambda tensor: tensor.values.name in needed)
    keep(graph.value_info, lambda value: value.name in needed)


def keep(items: Any, wanted: Callable[[Any], bool]) -> None:
    """Filters a repeated field in place, since assigning it would copy its tensors."""
    for index in reversed(range(len(items))):
        if not wanted(items[index]):
            del items[index]
