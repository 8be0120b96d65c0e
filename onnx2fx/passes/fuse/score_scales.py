"""The constant factors of attention scores, wherever the exporter applies them."""

from dataclasses import dataclass
from typing import Any

import torch

from onnx2fx.ir.dims import Dim
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.pattern import close
from onnx2fx.passes.predicates import fill_of, is_float
from onnx2fx.passes.simplify.views import axis_order, is_reshape

_MAX_VIEWS = 8


@dataclass(frozen=True)
class Scale:
    """`factor * head_size ** power`"""

    factor: float = 1.0
    power: float = 0.0

    def __mul__(self, other: "Scale") -> "Scale":
        return Scale(self.factor * other.factor, self.power + other.power)

    def __pow__(self, exponent: float) -> "Scale":
        return Scale(self.factor**exponent, self.power * exponent)


def unscaled(x: Tensor, head: Dim) -> tuple[Tensor, Scale]:
    """`x` without its constant factors, and their product."""
    total = Scale()
    while used_once(x) and (args := inputs_of(x, "mul", "truediv")):
        exponent = 1 if op_name(x.node) == "mul" else -1
        for inner, other in (args, args[::-1]) if exponent == 1 else (args,):
            alike = isinstance(inner, Tensor) and inner.info == x.info
            if alike and (scale := _as_scale(other, head)):
                x, total = inner, total * scale**exponent
                break
        else:
            break
    return x, total


def unscaled_views(x: Tensor, head: Dim, depth: int = 0) -> tuple[Tensor, Scale]:
    """The same, with the factors that came before any views."""
    x, total = unscaled(x, head)
    is_view = is_reshape(x.node) or axis_order(x.node)
    if not is_view or not used_once(x) or depth > _MAX_VIEWS:
        return x, total
    source, *rest = wrap(x.node.args)
    bare, scale = unscaled_views(source, head, depth + 1)
    if bare.node is source.node:
        return x, total
    with before(x.node):
        view = call(x.node.target, bare, *rest, **wrap(dict(x.node.kwargs)))
    return view.like(x), total * scale


def _as_scale(x: Any, head: Dim, depth: int = 8) -> Scale | None:
    """A positive number, which may be computed from the size of a head."""
    if isinstance(x, Scalar) and x.info.value is not None:
        return Scale(power=1) if x.info.value == head else None
    if isinstance(x, list | tuple):
        return _as_scale(x[0], head, depth) if len(x) == 1 else None
    if isinstance(x, Tensor) and not is_float(x) and op_name(x.node) != "tensor":
        return None
    if (number := fill_of(x)) is not None:
        return Scale(number) if 1e-20 < number < 1e20 else None
    if not isinstance(x, Tensor | Scalar) or not depth or not op_name(x.node):
        return None
    scales = [_as_scale(arg, head, depth - 1) for arg in wrap(x.node.args)]
    match op_name(x.node), scales:
        case "tensor" | "to", [Scale() as a, *_]:
            return a
        case "sqrt" | "rsqrt" | "reciprocal" as name, [Scale() as a]:
            return a ** {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}[name]
        case "pow", [Scale() as a, _] if x.node.args[1] in (0.5, -0.5):
            return a ** float(wrap(x.node.args[1]))
        case "mul" | "truediv" as name, [Scale() as a, Scale() as b]:
            return a * (b if name == "mul" else b**-1)
    return None


def is_default(scale: Scale, head: Dim, dtype: torch.dtype) -> bool:
    if isinstance(head, int):
        return close(scale.factor * head ** (scale.power + 0.5), 1, dtype)
    return scale.power == -0.5 and close(scale.factor, 1, dtype)
