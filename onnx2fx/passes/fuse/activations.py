"""Activation functions that exporters spell out."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.activations import log_probabilities
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, Pattern, either, over, product
from onnx2fx.passes.predicates import broadcasts_into, is_float

RULES = Rules()


def _gated(x: Pattern, odd: Pattern) -> Pattern:
    """`x * (1 + odd) / 2`"""
    gate = 1 + odd
    halved = either(x / 2 * gate, x * (gate / 2), x * gate / 2, x * (0.5 + 0.5 * odd))
    return either(product(x, gate, 0.5), halved)


def _cubic(x: Pattern) -> Pattern:
    scale, weight = math.sqrt(2 / math.pi), 0.044715
    square = either(x**2, x * x)
    cube = either(weight * either(x**3, square * x), weight * x * x * x)
    factor = 1 + either(weight * square, weight * x * x)
    return either(scale * (x + cube), product(scale, x, factor))


def _floating(function: Any, x: Tensor, **settings: Any) -> Tensor | None:
    return call(function, x, **settings) if is_float(x) else None


@RULES.add(lambda x: _gated(x, over(x, math.sqrt(2)).erf()), anchor="erf")
def gelu(x: Tensor) -> Tensor | None:
    return _floating(F.gelu, x)


def _erfc_gate(x: Pattern) -> Pattern:
    root = math.sqrt(2)
    scaled = either(over(-x, root), over(x, -root), -over(x, root))
    return either(scaled.erfc(), 1 - scaled.erf())


@RULES.add(lambda x: product(x, _erfc_gate(x), 0.5), anchor="erfc")
def gelu_by_erfc(x: Tensor) -> Tensor | None:
    return _floating(F.gelu, x)


@RULES.add(lambda x: _gated(x, _cubic(x).tanh()), anchor="tanh")
def gelu_tanh(x: Tensor) -> Tensor | None:
    return _floating(F.gelu, x, approximate="tanh")


@RULES.add(lambda x: x * x.sigmoid(), anchor="sigmoid")
def silu(x: Tensor) -> Tensor | None:
    return _floating(F.silu, x)


@RULES.add(lambda x: x * x.softplus().tanh(), anchor="tanh")
def mish(x: Tensor) -> Tensor | None:
    return _floating(F.mish, x)


@RULES.add(lambda x: either(x.clamp(0, 6), x.relu().clamp(None, 6)))
def relu6(x: Tensor) -> Tensor | None:
    return _floating(F.relu6, x)


@RULES.add(lambda x: x.clamp(0, None))
def relu(x: Tensor) -> Tensor | None:
    return _floating(F.relu, x)


@RULES.add(lambda x: either(over((x + 3).relu6(), 6), (over(x, 6) + 0.5).clamp(0, 1)))
def hardsigmoid(x: Tensor) -> Tensor | None:
    return _floating(F.hardsigmoid, x)


@RULES.add(
    lambda x: either(
        x * x.hardsigmoid(), over(x * (x + 3).relu6(), 6), over(x, 6) * (x + 3).relu6()
    )
)
def hardswish(x: Tensor) -> Tensor | None:
    return _floating(F.hardswish, x)


def _softmax(x: Pattern, dim: Pattern, again: Pattern) -> Any:
    powers = (x - x.amax(dim, True)).exp()
    total = powers.sum(again, True)
    return either(powers / total, powers * either(1 / total, total.reciprocal()))


@RULES.add(_softmax, anchor="exp")
def softmax(x: Tensor, dim: Any, again: Any) -> Tensor | None:
    axis = _one_axis(x, dim, again)
    return None if axis is None else x.softmax(dim=axis)


def _renormalised(
    x: Pattern, dim: Pattern, again: Pattern, flags: Pattern, dtype: Pattern
) -> Any:
    kept = x.softmax(dim) * flags.to(dtype)
    total = kept.sum(again, True)
    some = Call("gt", (total, 0))
    return some.where(kept / some.where(total, 1), 0)


@RULES.add(_renormalised, anchor="softmax")
def masked_softmax(x: Tensor, dim: Any, again: Any, flags: Tensor) -> Tensor | None:
    """jax2onnx masks the weights, and scales those that are left to a sum of 1."""
    axis = _one_axis(x, dim, again)
    if axis is None or flags.info.dtype != torch.bool:
        return None
    if not broadcasts_into(flags.shape, x.shape):
        return None
    p = call(torch.where, flags, x, -math.inf).softmax(dim=axis)
    return p.masked_fill(p.isnan(), 0)


def _log_softmax(x: Pattern, dim: Pattern, again: Pattern) -> Any:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(again, True).log()


@RULES.add(_log_softmax, anchor="amax")
def log_softmax(x: Tensor, dim: Any, again: Any) -> Tensor | None:
    axis = _one_axis(x, dim, again)
    return None if axis is None else log_probabilities(x, axis)


def _one_axis(x: Tensor, a: Any, b: Any) -> int | None:
    """The axis that both `a` and `b` name."""
    if not isinstance(a, int) or not isinstance(b, int) or not is_float(x):
        return None
    if x.axis(a) != x.axis(b):
        return None
    return -1 if x.axis(a) + 1 == x.rank else a
