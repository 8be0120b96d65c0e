"""Visits the nodes of a graph in order, and lowers each."""

from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from onnx2fx.errors import Error, InvalidModelError, UnsupportedError
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import as_host, fixed
from onnx2fx.ir.info import Info
from onnx2fx.ir.notes import Notes, notes
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Host, Tensor, Value, info_of
from onnx2fx.lower import standard
from onnx2fx.lower.dynamic_layers import dynamic_layer
from onnx2fx.lower.folding import fold
from onnx2fx.lower.integer_products import Definitions, scaled_product
from onnx2fx.lower.operand_shapes import check_calls
from onnx2fx.lower.operand_types import with_agreeing_dtypes
from onnx2fx.lower.signatures import check_signature
from onnx2fx.lower.standard import Inputs
from onnx2fx.lower.widening import lower_widened
from onnx2fx.ops import registry
from onnx2fx.ops.registry import Subgraph
from onnx2fx.reader.model import Graph, Node

Values = MutableMapping[str, Value]


def lower_graph(
    graph: Graph,
    outer: Values,
    inputs: Sequence[Value],
    seen: Definitions | None = None,
) -> list[Value]:
    if len(inputs) != len(graph.inputs):
        raise InvalidModelError(
            f"a subgraph takes {len(graph.inputs)} inputs, but gets {len(inputs)}"
        )
    local: dict[str, Value] = dict(graph.constants)
    local.update(zip((port.name for port in graph.inputs), inputs, strict=True))
    values = ChainMap(local, outer)
    builder = active()
    enclosing = builder.notes
    definitions = Definitions(graph, seen)
    for node in graph.nodes:
        builder.notes = Notes(origin=node)
        _lower_named(node, values, definitions)
        definitions.keep(node)
        if found := scaled_product(definitions, node):
            name = node.outputs[0]
            values[name] = dynamic_layer(found, values, values[name])
        for name in node.outputs:
            if isinstance(value := local.get(name), Tensor):
                notes(value.node).values += (name,)
    builder.notes = enclosing
    return [values[port.name] for port in graph.outputs]


def _lower_named(node: Node, values: Values, seen: Definitions | None = None) -> None:
    """Lower `node`, and make any failure say which node it was."""
    try:
        inputs = [values[name] if name else None for name in node.inputs]
        if adapt := active().adapt:
            inputs = adapt(node, inputs)
        outputs = _lower(node, inputs, values, seen)
        active().steps.append(Step(node, inputs, outputs))
        for index, name in enumerate(node.outputs):
            output = outputs[index] if index < len(outputs) else None
            if name and output is None:
                raise UnsupportedError(f"output {index} is not supported")
            if name and output is not None:
                values[name] = output
                if isinstance(output, Tensor) and output.node.graph is active().graph:
                    active().note_sizes(output.node)
    except Error as error:
        raise type(error)(f"{node}: {error}") from error
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        raise UnsupportedError(f"{node}: can't be converted ({reason})") from error


def _lower(
    node: Node, inputs: Inputs, values: Values, seen: Definitions | None
) -> Inputs:
    lowering, result = registry.find(node), NotImplemented
    if lowering and lowering.custom:
        return list(lowering.function(node, inputs))
    inputs = inputs if node.graphs else with_agreeing_dtypes(node, inputs)
    if (host := _lower_on_host(node, inputs)) is not None:
        return [host]
    if lowering:
        check_signature(node, inputs)
        attributes = {
            name: Subgraph(value, partial(lower_graph, value, values, seen=seen))
            if isinstance(value, Graph)
            else value
            for name, value in node.attributes.items()
        }
        builder = active()
        enclosing = builder.notes
        builder.notes = enclosing.copy(random=True) if lowering.random else enclosing
        before = len(builder.graph.nodes)
        result = lower_widened(lowering, node, inputs, attributes)
        if not node.graphs:  # a body's calls were checked as it was lowered
            count = len(builder.graph.nodes) - before
            added = list(islice(reversed(builder.graph.nodes), count))[::-1]
            given = result if isinstance(result, tuple | list) else [result]
            check_calls(added, [v.node for v in given if isinstance(v, Tensor)])
        builder.notes = enclosing
    if lowering is None or result is NotImplemented:
        return _lower_body(node, inputs, values)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    _complete_types(node, inputs, outputs)
    return fold(inputs, outputs) if lowering.fold and not node.graphs else outputs


def _lower_on_host(node: Node, inputs: Inputs) -> Host | None:
    lowering = None if node.domain else registry.HOST_LOWERINGS.get(node.op)
    if lowering is None or not node.attributes.keys() <= lowering.parameters.keys():
        return None
    if any(isinstance(value, Tensor) for value in inputs):
        return None
    # Other constants are folded by torch, which has their rounding and overflow.
    exact = all(v is None or info_of(v).dtype == torch.int64 for v in inputs)
    if not exact and not any(map(_is_symbolic, inputs)):
        return None
    hosts = [None if value is None else as_host(value) for value in inputs]
    if hosts.count(None) != list(inputs).count(None):
        return None
    result = lowering(node, hosts, node.attributes)
    return result if isinstance(result, Host) else None


def _is_symbolic(value: Value | None) -> bool:
    return isinstance(value, Host) and fixed(tuple(value.items.flat)) is None


def _lower_body(node: Node, inputs: Inputs, outer: Values) -> Inputs:
    body = standard.function_body(node, inputs)
    values = ChainMap(dict[str, Value](body.constants), outer)
    for inner in body.nodes:
        _lower_named(inner, values)
    return [values.get(name) for name in node.outputs]


def _complete_types(node: Node, inputs: Inputs, outputs: Sequence[Any]) -> None:
    """Fill in what the torch calls left unknown from onnx's own inference."""
    narrow = any(value is not None and info_of(value).narrow for value in inputs)
    given = {value.node for value in inputs if isinstance(value, Tensor)}
    lacking = [
        (index, output)
        for index, output in enumerate(outputs[: len(node.outputs)])
        if isinstance(output, Tensor)
        and output.node not in given
        and (narrow or output.info.dtype is None or output.info.shape is None)
    ]
    inferred = standard.output_infos(node, inputs) if lacking else []
    for index, output in lacking:
        notes(output.node).type = _merge(output.info, inferred[index])


def _merge(known: Info, inferred: Info) -> Info:
    return replace(
        known,
        dtype=known.dtype or inferred.dtype,
        shape=inferred.shape if known.shape is None else known.shape,
        narrow=known.narrow or inferred.narrow,
        containers=known.containers or inferred.containers,
    )
