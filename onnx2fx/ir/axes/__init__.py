"""Axis rules: where each axis of a call's operands goes in its result."""

from collections.abc import Callable
from typing import Any

from torch import fx

from onnx2fx.ir.axes.routes import Operand, Outcome
from onnx2fx.ir.axes.table import LAYERS
from onnx2fx.ir.dims import Shape
from onnx2fx.ir.nodes import info, layer
from onnx2fx.ir.ops import op_of

ShapeOf = Callable[[fx.Node], Shape | None]


def _inferred(node: fx.Node) -> Shape | None:
    return info(node).shape


def axes_of(node: fx.Node, shape_of: ShapeOf = _inferred) -> Outcome | None:
    """None if the op has no rule, and so may do anything. Raises `Undecided`."""
    called = layer(node)
    rule = LAYERS.get(called.cls) if called else op_of(node).axes
    if rule is None:
        return None
    args, kwargs = with_operands(node, shape_of)
    return rule(*args, **kwargs, **(called.arguments if called else {}))


def with_operands(node: fx.Node, shape_of: ShapeOf) -> tuple[Any, Any]:
    """The node's arguments, with an `Operand` for each that isn't a Python number."""

    def operand(each: fx.Node) -> Any:
        return each if info(each).host else Operand(each, shape_of(each))

    return fx.map_arg((node.args, node.kwargs), operand)
