"""Stage 2: each ONNX node becomes `torch.fx` nodes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from onnx2fx.graph.builder import Builder
from onnx2fx.graph.coerce import as_tensor
from onnx2fx.graph.info import Info
from onnx2fx.graph.program import Program
from onnx2fx.graph.pruning import prune
from onnx2fx.graph.types import declared_info
from onnx2fx.graph.values import Tensor, Value
from onnx2fx.lower.roles import mark_learned
from onnx2fx.lower.support import check_support
from onnx2fx.lower.walk import lower_graph
from onnx2fx.reader.model import Model


def lower(
    model: Model,
    types: Sequence[Info] | None = None,
    adapt: Callable[..., Any] | None = None,
) -> Program:
    """`types` replace the inputs' declared ones. For `adapt`, see `Builder`."""
    builder = Builder(fx.Graph())
    builder.adapt = adapt
    builder.warnings += check_support(model)
    mark_learned(model.graph)
    with builder.activate():
        inputs: list[Value] = []
        for index, port in enumerate(model.graph.inputs):
            known = types[index] if types else declared_info(port)
            inputs.append(Tensor(builder.placeholder(known)).named(port.name))
        outputs = lower_graph(model.graph, {}, inputs)
        builder.graph.output(tuple(as_tensor(value).node for value in outputs))
    prune(builder.graph)
    return Program(model, builder.graph, list(dict.fromkeys(builder.warnings)))
