"""Recognises a mean, a variance or a product, however an exporter spells it."""

from typing import Any, NamedTuple

import torch

from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import inputs_of, used_once, wrap
from onnx2fx.passes.predicates import is_float
from onnx2fx.passes.simplify.reductions import reduced_axes
from onnx2fx.passes.simplify.views import is_reshape

_GLOBAL_POOLS = {f"adaptive_avg_pool{count}d": count for count in (1, 2, 3)}
_MAX_DEPTH = 4


class Statistic(NamedTuple):
    """A number for each slice of `x` along `axes`, in a tensor of any shape."""

    x: Tensor
    axes: tuple[int, ...]

    def is_same(self, other: "Statistic | None") -> bool:
        return bool(other and other.x.node is self.x.node and other.axes == self.axes)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape in which it lines up with `x`."""
        sizes = enumerate(self.x.shape or ())
        return tuple(1 if axis in self.axes else size for axis, size in sizes)

    def lines_up(self, value: Tensor) -> bool:
        if value.shape is None:
            return False
        return (1,) * (len(self.shape) - len(value.shape)) + value.shape == self.shape


def unshaped(value: Any) -> Any:
    """`value` before any reshapes."""
    while isinstance(value, Tensor) and is_reshape(value.node):
        value = wrap(value.node.args[0])
    return value


def mean_of(value: Any) -> Statistic | None:
    value = unshaped(value)
    if not isinstance(value, Tensor) or not is_float(value):
        return None
    if cast := inputs_of(value, "to"):  # of a mean that was taken in a wider type
        wide = inputs_of(cast[0], "mean")
        [x, *_] = (wide and inputs_of(wide[0], "to")) or [None]
        if not wide or x is None or x.info.dtype != value.dtype:
            return None
        found = reduced_axes(x, wide[1]) if wide[0].dtype == torch.float64 else None
    elif count := _GLOBAL_POOLS.get(op_name(value.node)):
        x, size = wrap(value.node.args)
        axes = range(-count, 0) if size == 1 else ()
        found = reduced_axes(x, tuple(axes))
    elif args := inputs_of(value, "mean"):
        x, found = args[0], reduced_axes(*args[:2])
    else:
        return None
    return Statistic(x, found) if found else None


def mean_square_of(value: Any) -> Statistic | None:
    mean = mean_of(value)
    x = mean and _base_of_square(mean.x)
    return None if mean is None or x is None else Statistic(x, mean.axes)


def deviation_of(value: Any) -> Statistic | None:
    """The mean, if `value` is a tensor less its own mean."""
    args = inputs_of(value, "sub")
    if not args or not isinstance(args[0], Tensor) or not (mean := mean_of(args[1])):
        return None
    return mean if mean.x.node is args[0].node and mean.lines_up(args[1]) else None


def variance_of(value: Any) -> Statistic | None:
    value = unshaped(value)
    # Only rounding could make it negative.
    if (args := inputs_of(value, "relu", "clamp")) and args[1:] in ((), (0, None)):
        value = unshaped(args[0])
    if not (args := inputs_of(value, "sub")):
        power = mean_square_of(value)
        return power and _uncentred(power)
    power, mean = mean_square_of(args[0]), mean_of(_base_of_square(unshaped(args[1])))
    if not power or not power.is_same(mean):
        return None
    if args[0].shape is None or args[0].shape != args[1].shape:
        return None
    return _uncentred(power) or power  # a shift changes no variance


def _uncentred(statistic: Statistic) -> Statistic | None:
    mean = deviation_of(statistic.x)
    return mean if mean and mean.axes == statistic.axes else None


def _base_of_square(value: Any) -> Tensor | None:
    match inputs_of(value, "square"), inputs_of(value, "pow"), inputs_of(value, "mul"):
        case ([Tensor() as x], _, _) | (_, [Tensor() as x, 2], _):
            return x
        case _, _, [Tensor() as x, Tensor() as y] if x.node is y.node:
            return x
    return None


class Factor(NamedTuple):
    value: Any
    power: float = 1


def factors(value: Any, power: float = 1, depth: int = 0) -> list[Factor]:
    """What `value` is a product of, as far as nothing else uses the partial results."""
    whole = [Factor(value, power)]
    if not isinstance(value, Tensor) or not is_float(value) or depth > _MAX_DEPTH:
        return whole
    if depth and not used_once(value):
        return whole
    parts: list[tuple[Any, float]]
    match op_name(value.node), wrap(value.node.args):
        case "mul", [a, b]:
            parts = [(a, 1), (b, 1)]
        case "truediv", [a, b]:
            parts = [(a, 1), (b, -1)]
        case "reciprocal", [a]:
            parts = [(a, -1)]
        case "neg", [a]:
            parts = [(-1, 1), (a, 1)]
        case _:
            return whole
    return [
        factor
        for part, exponent in parts
        if isinstance(part, Tensor) or part != 1
        for factor in factors(part, power * exponent, depth + 1)
    ]


def under_inverse_root(factor: Factor) -> tuple[Tensor, float] | None:
    """`value` and `eps`, if the factor is `(value + eps) ** -0.5`."""
    root = unshaped(factor.value)
    if not (args := inputs_of(root, "sqrt", "rsqrt", "pow")):
        return None
    exponent = {"sqrt": 0.5, "rsqrt": -0.5}.get(op_name(root.node), args[-1])
    if not isinstance(exponent, float) or exponent * factor.power != -0.5:
        return None
    match inputs_of(unshaped(args[0]), "add"):
        case [Tensor() as x, float(eps)] | [float(eps), Tensor() as x]:
            return x, eps
    return None
