"""Elementwise operators of two or more operands."""

import functools
import operator
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.graph.values import Tensor, call
from onnx2fx.ops.broadcasting import as_literal, operands
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node

_OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@op(*_OPERATORS)
def binary(
    a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None, node: Node
) -> Tensor:
    return call(_OPERATORS[node.op], *operands(a, b, broadcast, axis))


@op("Div")
def div(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
    left, right = operands(a, b, broadcast, axis)
    if a.dtype.is_floating_point:
        return call(operator.truediv, left, right)
    left = left if isinstance(left, Tensor) else a
    return call(torch.div, left, right, rounding_mode="trunc")


@op("Pow")
def pow_(
    a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None
) -> Tensor:
    base, exponent = operands(a, b, broadcast, axis)
    if a.dtype.is_floating_point and not isinstance(exponent, Tensor):
        return call(operator.pow, a, exponent)
    if a.dtype == b.dtype:
        return call(operator.pow, base, exponent)
    return call("to", call(operator.pow, a, exponent), a.dtype)


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    def simplest(x: Tensor, other: Tensor) -> Any:
        numbers = as_literal(x, beside=condition), as_literal(x, beside=other)
        return next((number for number in numbers if number is not None), x)

    second = simplest(b, a)
    # With two numbers, torch would pick the dtype itself.
    first = simplest(a, b) if isinstance(second, Tensor) else a
    return call(torch.where, condition, first, second)


@op("Min", "Max")
def extreme(*inputs: Tensor, node: Node) -> Tensor:
    function, bound = (
        (torch.minimum, "max") if node.op == "Min" else (torch.maximum, "min")
    )

    def pair(a: Tensor, b: Tensor) -> Tensor:
        left, right = operands(a, b)
        if isinstance(left, Tensor) and isinstance(right, Tensor):
            return call(function, left, right)
        x, number = (left, right) if isinstance(left, Tensor) else (right, left)
        return call("clamp", x, **{bound: number})

    return functools.reduce(pair, inputs)


@op("Sum")
def sum_(*inputs: Tensor) -> Tensor:
    return functools.reduce(lambda a, b: call(operator.add, *operands(a, b)), inputs)


@op("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return sum_(*inputs) / len(inputs) if len(inputs) > 1 else inputs[0]


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    divisor = as_literal(b, beside=a)
    divisor = b if divisor is None else divisor
    if fmod:
        return call(torch.fmod, a, divisor)
    result = call(operator.mod, a, divisor)
    if a.dtype.is_floating_point:  # a zero too has the divisor's sign
        return result.copysign(divisor).like(result)
    return result


@op("BitShift")
def bit_shift(a: Tensor, b: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidModelError(f"direction can't be {direction!r}")
    count = as_literal(b, beside=a)
    shift = operator.lshift if direction == "LEFT" else operator.rshift
    return call(shift, a, b if count is None else count)
