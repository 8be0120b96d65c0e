"""Stage 2: each ONNX node becomes `torch.fx` nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.errors import Error
from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.coerce import as_tensor
from onnx2fx.ir.containers import or_default
from onnx2fx.ir.dims import Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.ir.pruning import prune
from onnx2fx.ir.types import declared_info
from onnx2fx.ir.values import Tensor, Value, call, constant
from onnx2fx.lower.roles import mark_learned
from onnx2fx.lower.support import check_support
from onnx2fx.lower.walk import lower_graph
from onnx2fx.ops.activations import BARE_SLOPES, BareSlopesError
from onnx2fx.reader.defaults import optional_inputs
from onnx2fx.reader.model import Graph, Model, Port


def lower(
    model: Model,
    types: Sequence[Info] | None = None,
    adapt: Callable[..., Any] | None = None,
) -> Program:
    """`types` replace the inputs' declared ones. For `adapt`, see `Builder`."""
    optional = optional_inputs(model)
    try:
        return _lower(model, optional, types, adapt)
    except Error as error:
        if not optional:
            raise
        # Some operators convert only if an operand is a constant.
        program = _lower(model, [], types, adapt)
        names = ", ".join(repr(port.name) for port in optional)
        program.warnings.append(f"the default of {names} can't be overridden: {error}")
        return program


def _lower(
    model: Model,
    optional: list[Port],
    types: Sequence[Info] | None,
    adapt: Callable[..., Any] | None,
    given_warnings: Sequence[str] = (),
) -> Program:
    builder = Builder(fx.Graph())
    builder.adapt = adapt
    builder.warnings += [*check_support(model), *given_warnings]
    builder.unread = _unread(model.graph)
    mark_learned(model)
    with builder.activate():
        inputs: list[Value] = []
        for index, port in enumerate(model.graph.inputs):
            known = types[index] if types else declared_info(port)
            inputs.append(Tensor(builder.placeholder(known)).named(port.name))
        keywords = list(map(_keyword, optional))
        for port, given in zip(optional, keywords, strict=True):
            inputs.append(_or_default(given, port.name, model.graph))
        graph = replace(model.graph, inputs=[*model.graph.inputs, *optional])
        try:
            outputs = lower_graph(graph, {}, inputs)
        except BareSlopesError:
            return _lower(model, optional, types, adapt, [BARE_SLOPES])
        builder.graph.output(tuple(as_tensor(value).node for value in outputs))
    prune(builder.graph)
    warnings = list(dict.fromkeys(builder.warnings))
    return Program(
        model, Module(forward=builder.graph), warnings, optional, builder.steps
    )


def _keyword(port: Port) -> Tensor:
    known = declared_info(port)
    for dim in known.shape or ():
        # A default has one size, whatever the other inputs of that name have.
        if isinstance(dim, Sym) and dim.atom:
            dim.atom.name = None
    node = active().placeholder(replace(known, containers=("optional",)))
    notes(node).keyword = True
    return Tensor(node).named(port.name)


def _or_default(given: Tensor, name: str, graph: Graph) -> Tensor:
    default = graph.constants[name]
    default.learned &= default.numel > 1  # a lone number is a setting
    users = {node.op for node in graph.all_nodes() if name in node.inputs}
    # torch.compile can follow a branch on a Python bool, but not one on a tensor.
    is_flag = users == {"If"} and default.numel == 1
    value = call(
        or_default,
        given,
        bool(default.read()) if is_flag else constant(default),
    )
    known = Info(default.dtype, (), host=True) if is_flag else given.info
    notes(value.named(name).node).type = replace(known, containers=())
    active().note_sizes(value.node)
    return value


def _unread(graph: Graph) -> set[str]:
    nodes = list(graph.all_nodes())
    made = {name for node in nodes for name in node.outputs}
    read = {name for node in nodes for name in node.inputs}
    return made - read - {port.name for each in graph.walk() for port in each.outputs}
