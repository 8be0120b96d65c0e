"""Elementwise operators of two or more operands."""

import functools
import math
import operator
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.scalars import lowest, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.broadcasting import as_literal, operands
from onnx2fx.ops.registry import op
from onnx2fx.ops.unary import as_float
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
    if not a.dtype.is_floating_point:
        return call(torch.div, left, right, rounding_mode="trunc")
    if isinstance(left, Tensor) or _is_power_of_two(left):
        return call(operator.truediv, left, right)
    # `6 / x` means `6 * (1 / x)`, which rounds twice: a Floor after it would be off.
    return call(torch.div, left, right)


def _is_power_of_two(number: Any) -> bool:
    return isinstance(number, float) and abs(math.frexp(number)[0]) == 0.5


@op("Pow")
def pow_(
    a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None
) -> Tensor:
    base, exponent = operands(a, b, broadcast, axis)
    floating = a.dtype.is_floating_point
    if isinstance(exponent, float) and exponent % 1 == 0 and abs(exponent) < 2**24:
        exponent = int(exponent)
    if not isinstance(exponent, Tensor):
        # torch refuses to raise integers to a negative number, though not to a tensor.
        if floating or (value_of(exponent) is not None and lowest(exponent) >= 0):
            return call(operator.pow, a, exponent)
        exponent = b
    if a.dtype == b.dtype:
        return call(operator.pow, base, exponent)
    if floating or b.dtype.is_floating_point:
        a_wide = a if floating else as_float(a)
        wide = torch.promote_types(a_wide.dtype, b.dtype)
        wide = torch.promote_types(wide, torch.float32)
    else:
        wide = torch.promote_types(a.dtype, b.dtype)
    base = base if floating and not isinstance(base, Tensor) else a.to(wide)
    return call(operator.pow, base, exponent.to(wide)).to(a.dtype)


@op("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    numbers = as_literal(a, beside=condition), as_literal(b, beside=condition)
    # Given two numbers, torch picks the dtype itself, and float32 for floats.
    if {type(n) for n in numbers} <= {bool, int, float} and a.dtype != torch.float64:
        natural = {bool: torch.bool, int: torch.int64, float: torch.float32}
        result = call(torch.where, condition, *numbers)
        return result.typed(natural[type(numbers[0])]).to(a.dtype)

    def simplest(x: Tensor, number: Any, other: Tensor) -> Any:
        number = as_literal(x, beside=other) if number is None else number
        return x if number is None else number

    second = simplest(b, numbers[1], a)
    first = simplest(a, numbers[0], b) if isinstance(second, Tensor) else a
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
