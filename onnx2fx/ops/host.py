"""Shape arithmetic as Python numbers. A rule declines with None, leaving it to torch.

Floats stay here only while Python's doubles must agree with float32: whole numbers,
and one division of them.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import fx

from onnx2fx.ir import dims, scalars
from onnx2fx.ir.coerce import MAX_HOST_ITEMS, Ints, fixed
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.scalars import Scalar, host_call, lowest, value_of
from onnx2fx.ir.values import Host
from onnx2fx.ops.registry import host_op
from onnx2fx.reader.dtypes import NATIVE
from onnx2fx.reader.model import Node

_INTEGERS = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.float64)
_EXACT = 2**24  # whole numbers up to here are exact in float32
_MAX_ODD_FACTOR = 15


def _same_type(x: Host, items: Any) -> Host:
    return Host.of(items, x.dtype)


def _each(
    function: Callable[..., Any], *operands: Host, dtype: torch.dtype | None = None
) -> Host | None:
    """Apply `function` elementwise; it too may decline with None."""
    dtype = dtype or operands[-1].dtype
    arrays = np.broadcast_arrays(*(operand.items for operand in operands))
    if arrays[0].size > MAX_HOST_ITEMS or dtype not in (
        *_INTEGERS,
        *_FLOATS,
        torch.bool,
    ):
        return None
    items = [function(*row) for row in zip(*(a.flat for a in arrays), strict=True)]
    limit = torch.iinfo(dtype).max if dtype in _INTEGERS else math.inf
    if any(i is None or (isinstance(i, int) and abs(i) > limit) for i in items):
        return None
    return Host(np.array(items, dtype=object).reshape(arrays[0].shape), dtype)


@host_op("Gather")
def gather(x: Host, indices: Host, *, axis: int = 0) -> Host | None:
    if fixed(tuple(indices.items.flat)) is None:
        return None
    return _same_type(x, np.take(x.items, indices.items.astype(np.int64), axis))


@host_op("Concat")
def concat(*parts: Host, axis: int = 1) -> Host | None:
    if sum(part.items.size for part in parts) > MAX_HOST_ITEMS:
        return None
    return _same_type(parts[0], np.concatenate([part.items for part in parts], axis))


@host_op("Unsqueeze")
def unsqueeze(x: Host, axes: Ints) -> Host | None:
    known = fixed(axes)
    return None if known is None else _same_type(x, np.expand_dims(x.items, known))


@host_op("Squeeze")
def squeeze(x: Host, axes: Ints = ()) -> Host | None:
    known = fixed(axes)
    return None if known is None else _same_type(x, x.items.squeeze(known or None))


@host_op("Reshape")
def reshape(x: Host, shape: Ints, *, allowzero: int = 0) -> Host | None:
    sizes = fixed(shape)
    return (
        None if sizes is None or 0 in sizes else _same_type(x, x.items.reshape(sizes))
    )


@host_op("Transpose")
def transpose(x: Host, *, perm: tuple[int, ...] | None = None) -> Host:
    return _same_type(x, x.items.transpose(perm))


@host_op("Slice")
def slice_(
    x: Host, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints = ()
) -> Host | None:
    count = len(fixed(starts) or ())
    bounds = starts, ends, axes or tuple(range(count)), steps or (1,) * count
    known = [numbers for each in bounds if (numbers := fixed(each)) is not None]
    if len(known) < len(bounds):
        return None
    items = x.items
    for start, end, axis, step in zip(*known, strict=True):
        size = items.shape[axis]
        # Going backwards, ONNX moves a start that is too low to 0; Python drops it.
        picks = range(size)[max(start, -size) : end : step]
        items = np.take(items, np.array(picks, dtype=np.int64), axis)
    return _same_type(x, items)


@host_op("ReduceProd")
def reduce_prod(x: Host, axes: Ints = (), *, keepdims: int = 1) -> Host | None:
    if x.items.ndim != 1 or x.dtype not in _INTEGERS or fixed(axes) is None:
        return None
    total = Host.of([math.prod(x.items)] if keepdims else math.prod(x.items), x.dtype)
    return _each(lambda item: item, total)


@host_op("ReduceMin", "ReduceMax")
def reduce_extreme(
    x: Host, axes: Ints = (), *, keepdims: int = 1, node: Node
) -> Host | None:
    if x.items.ndim != 1 or not x.items.size or fixed(axes) not in ((), (0,), (-1,)):
        return None
    whole = [_whole(item, x.dtype) for item in x.items]
    if x.dtype not in (*_INTEGERS, *_FLOATS) or any(item is None for item in whole):
        return None
    found = reduce(_WHOLE_OPS[node.op.removeprefix("Reduce")], whole)
    return Host.of([found] if keepdims else found, x.dtype)


def _whole(number: Any, dtype: torch.dtype) -> Any:
    """`number` as an integer, or None if it isn't exactly one."""
    if dtype in _FLOATS and not isinstance(number, Scalar):
        return int(number) if abs(number) < _EXACT and number % 1 == 0 else None
    return None if value_of(number) is None else number


def _on_whole(function: Callable[..., Any], *operands: Host) -> Host | None:
    def apply(*numbers: Any) -> Any:
        whole = [_whole(number, operands[0].dtype) for number in numbers]
        return None if any(n is None for n in whole) else function(*whole)

    return _each(apply, *operands)


def _may_overflow(*operands: Host) -> bool:
    """Whether a constant is so large that torch must compute, which wraps around."""
    if operands[0].dtype not in _INTEGERS:
        return False
    limit = math.isqrt(torch.iinfo(operands[0].dtype).max)
    items = (item for operand in operands for item in operand.items.flat)
    return any(isinstance(item, int) and abs(item) > limit for item in items)


_WHOLE_OPS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Neg": operator.neg,
    "Min": scalars.minimum,
    "Max": scalars.maximum,
}


@host_op(*_WHOLE_OPS)
def whole_arithmetic(*operands: Host, node: Node) -> Host | None:
    if len(operands) != (1 if node.op == "Neg" else 2):
        return None
    if node.op in ("Add", "Sub") and _may_overflow(*operands):
        return None
    if node.op not in ("Add", "Sub"):
        return _on_whole(_WHOLE_OPS[node.op], *operands)

    def combine(a: Any, b: Any) -> Any:
        function = dims.add if node.op == "Add" else dims.sub
        exact = _stays_exact(function, a, b, operands[0].dtype)
        return _WHOLE_OPS[node.op](a, b) if exact else None

    return _on_whole(combine, *operands)


def _stays_exact(
    function: Callable[[Dim, Dim], Dim], a: Any, b: Any, dtype: torch.dtype
) -> bool:
    """Whether float32 needn't round the result, for sizes up to about a million."""
    left, right = value_of(a), value_of(b)
    if dtype != torch.float32 or left is None or right is None:
        return True
    result = function(left, right)
    terms = result.terms if isinstance(result, Sym) else (((), result),)
    # A float holds the factors of 2 in its exponent.
    return all(
        abs(n) // (n & -n) <= _MAX_ODD_FACTOR if atoms else abs(n) <= _EXACT // 2
        for atoms, n in terms
    )


@host_op("Mul")
def mul(a: Host, b: Host) -> Host | None:
    def multiply(x: Any, y: Any) -> Any:
        x, y = (y, x) if isinstance(x, float) else (x, y)
        if (x := _whole(x, a.dtype)) is None:
            return None
        if (whole := _whole(y, a.dtype)) is not None:
            return x * whole if _stays_exact(dims.mul, x, whole, a.dtype) else None
        if not isinstance(y, float) or not math.isfinite(y):
            return None
        numerator, denominator = y.as_integer_ratio()
        small = max(abs(numerator), denominator) <= 256
        exact = small and _stays_exact(dims.mul, x, numerator, a.dtype)
        return x * numerator / denominator if exact else None

    return None if _may_overflow(a, b) else _each(multiply, a, b)


@host_op("Div")
def div(a: Host, b: Host) -> Host | None:
    if a.dtype in _INTEGERS:
        return _on_whole(_truncated_quotient, a, b)
    return _on_whole(lambda x, y: None if y == 0 else x / y, a, b)


def _truncated_quotient(x: Any, y: Any) -> Any:
    if y == 0:
        return None
    if min(lowest(x), lowest(y)) >= 0:
        return x // y
    if isinstance(y, int) and y < 0:
        quotient = _truncated_quotient(x, -y)
        return None if quotient is None else -quotient
    if isinstance(x, int) and (isinstance(y, int) or abs(x) > 2**52):
        return None
    low = (
        math.trunc(lowest(x) / y)
        if isinstance(y, int) and lowest(x) > -_EXACT
        else None
    )
    return host_call(int, x / y, low=-math.inf if low is None else low)


@host_op("Mod")
def mod(a: Host, b: Host, *, fmod: int = 0) -> Host | None:
    def remainder(x: Any, y: Any) -> Any:
        return None if y == 0 or (fmod and min(lowest(x), lowest(y)) < 0) else x % y

    return _on_whole(remainder, a, b)


def _rounded(number: Any, divide: Callable[[Any, Any], Any]) -> Any:
    """Round a float that is a whole number, or a quotient of two."""
    if value_of(number) is not None:
        return number
    if isinstance(number, float):
        return divide(*number.as_integer_ratio()) if abs(number) < _EXACT else None
    if not isinstance(number, Scalar) or number.node.target is not operator.truediv:
        return None
    return divide(
        *(Scalar(n) if isinstance(n, fx.Node) else n for n in number.node.args)
    )


@host_op("Floor")
def floor(x: Host) -> Host | None:
    return _each(lambda number: _rounded(number, operator.floordiv), x)


@host_op("Ceil")
def ceil(x: Host) -> Host | None:
    def divide(a: Any, b: Any) -> Any:
        return (a + (b - 1)) // b if lowest(b) >= 0 else -(-a // b)

    return _each(lambda number: _rounded(number, divide), x)


@host_op("Cast")
def cast(x: Host, *, to: int, saturate: int = 1) -> Host | None:
    dtype = NATIVE.get(to)
    if dtype == x.dtype:
        return x
    if dtype in _INTEGERS and x.dtype in (*_INTEGERS, *_FLOATS):
        return _each(lambda n: _rounded(n, _truncated_quotient), x, dtype=dtype)
    if dtype in _FLOATS and x.dtype in _INTEGERS:
        return _each(lambda n: _whole(n, torch.float32), x, dtype=dtype)
    return None


_COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


@host_op(*_COMPARISONS)
def compare(a: Host, b: Host, *, node: Node) -> Host | None:
    if a.dtype not in _INTEGERS:
        return None
    function = _COMPARISONS[node.op]
    return _each(lambda x, y: scalars.compare(function, x, y), a, b, dtype=torch.bool)


@host_op("Not")
def not_(x: Host) -> Host | None:
    return _each(lambda item: scalars.compare(operator.eq, item, False), x)


@host_op("Where")
def where(condition: Host, a: Host, b: Host) -> Host | None:
    def pick(flag: Any, x: Any, y: Any) -> Any:
        return None if isinstance(flag, Scalar) else x if flag else y

    return _each(pick, condition, a, b)
