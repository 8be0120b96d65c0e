"""The sizes that pass through a branch or an optional value."""

from typing import Any

from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.axes.routes import Undecided
from onnx2fx.ir.nodes import bodies, results
from onnx2fx.recover.sizing.flow import Flow, rule, same


@rule("control.branch")
def _branch(flow: Flow, node: fx.Node, condition: Any, *_: Any) -> None:
    flow.fix(*node.all_input_nodes[: isinstance(condition, fx.Node)])
    for body in bodies(node):
        flow.visit(body)
        for inner, outer in control.captures(node, body).items():
            _link(flow, inner, 0, outer)
        for index, value in enumerate(results(body)):
            _link(flow, node, index, value)


def _link(flow: Flow, node: fx.Node, index: int, value: Any) -> None:
    try:
        same(flow.part(node, index), flow[value])
    except Undecided:
        flow.fix(node, part=index)
        flow.fix(*[value] * isinstance(value, fx.Node))


@rule("containers.present containers.or_default")
def _passed_on(flow: Flow, node: fx.Node, *values: Any) -> None:
    for value in values:
        same(flow[node], flow[value])


@rule("is_ is_not containers.absent")
def _no_sizes(flow: Flow, node: fx.Node, *_: Any) -> None:
    flow.fix(node)
