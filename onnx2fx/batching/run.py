"""Runs a lowered program node by node. Unlike `runnable`, it keeps no weight."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.evaluate import evaluate
from onnx2fx.ir.nodes import bodies, layer, placeholders, results
from onnx2fx.ir.program import Program
from onnx2fx.ir.run import build_layer

Watch = Callable[[fx.Node, Any], None]


class RunError(Exception):
    def __init__(self, node: fx.Node, error: Exception) -> None:
        super().__init__(str(error).partition("\n")[0])
        self.node = node


def run(
    program: Program, inputs: Sequence[Any], watch: Watch | None = None
) -> tuple[Any, ...]:
    """The outputs, on the CPU. `watch` is shown each node's value."""
    defaults = [None] * (len(placeholders(program.graph)) - len(inputs))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return _run_graph(program.graph, watch, *inputs, *defaults)


def _run_graph(graph: fx.Graph, watch: Watch | None, *inputs: Any) -> tuple[Any, ...]:
    values = dict(zip(placeholders(graph), inputs, strict=True))
    last_user = {used: node for node in graph.nodes for used in node.all_input_nodes}
    for node in list(graph.nodes)[:-1]:
        try:
            values[node] = _run_node(node, values, watch)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            raise RunError(node, error) from error
        if watch:
            watch(node, values[node])
        for used in node.all_input_nodes:
            if last_user[used] is node:
                del values[used]
    return tuple(fx.map_arg(results(graph), values.__getitem__))


def _run_node(node: fx.Node, values: dict[fx.Node, Any], watch: Watch | None) -> Any:
    called = layer(node)
    if not called and not bodies(node):
        return evaluate(node, values)
    args = fx.map_arg(node.args, values.__getitem__)
    if called:
        return build_layer(called).eval()(*args)
    assert callable(node.target)
    nested = [partial(_run_graph, body, watch) for body in bodies(node)]
    return node.target(*args, bodies=nested)
