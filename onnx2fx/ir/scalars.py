"""Python numbers that are computed at run time, such as sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info


class Proxy:
    """Stands for a node while a graph is being built."""

    def __init__(self, node: fx.Node) -> None:
        self.node = node

    @property
    def info(self) -> Info:
        return info(self.node)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time")


def unwrap(value: Any) -> Any:
    """`value` with a node in place of each proxy."""
    return fx.node.map_aggregate(value, lambda v: v.node if isinstance(v, Proxy) else v)


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Scalar, other: Any) -> Any:
        if isinstance(other, Proxy) and not isinstance(other, Scalar):
            return NotImplemented
        return arithmetic(function, self, other)

    return forward, lambda self, other: arithmetic(function, other, self)


class Scalar(Proxy):
    """An int, float or bool. Its operators mean what they do in Python.

    `==` compares the proxies; use `compare` for the values.
    """

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)

    def __neg__(self) -> Any:
        if self.info.value is None:
            return host_call(operator.neg, self, dtype=torch.float64)
        return integer(dims.mul(self.info.value, -1), operator.neg, self)


Number = bool | int | float | Scalar


def host_call(
    target: Any, *args: Any, dtype: torch.dtype = torch.int64, low: float = -math.inf
) -> Scalar:
    """Call a function or method that returns a Python number."""
    value = dims.fresh(low=low) if dtype == torch.int64 else None
    return _add(target, args, Info(dtype, (), host=True, value=value))


def integer(value: Dim, target: Any, *args: Any) -> Any:
    """The host integer `value`, computed by this call unless it is at hand."""
    if isinstance(value, int):
        return value
    node = active().integer(value)
    # Arithmetic is kept beside a read, since it may need no tensor from elsewhere.
    if node and (target == "size" or node.target != "size"):
        return Scalar(node)
    result = _add(target, args, Info(torch.int64, (), host=True, value=value))
    active().integers[value] = result.node
    return result


def read_size(dim: Dim, tensor: fx.Node, axis: int) -> Any:
    """The size `dim`, which `tensor` has along `axis`."""
    if isinstance(dim, int):
        return dim
    builder = active()
    [(atoms, coefficient), *more] = dim.terms
    factors = [Sym.of(atom) for atom in atoms]
    if not (dim.atom or more) and all(map(builder.origin, factors)):
        sizes = [read_size(factor, tensor, axis) for factor in factors]
        return math.prod([coefficient, *sizes])
    return integer(dim, "size", *(builder.origin(dim) or (tensor, axis)))


def value_of(number: Any) -> Dim | None:
    """The symbolic value of an integer; None for floats and bools."""
    if isinstance(number, Scalar):
        return number.info.value
    return number if type(number) is int else None


def lowest(number: Any) -> float:
    """A lower bound, which may be minus infinity."""
    if not isinstance(number, Scalar):
        return float(number)
    return -math.inf if number.info.value is None else dims.lowest(number.info.value)


def arithmetic(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    left, right = value_of(a), value_of(b)
    if left is None or right is None or function is operator.truediv:
        return host_call(function, a, b, dtype=torch.float64)
    if function is operator.mod:
        low = 0 if dims.lowest(right) >= 0 else -math.inf
        divides = dims.exact_quotient(left, right) is not None
        value = 0 if divides else dims.opaque("mod", left, right, low=low)
    else:
        value = getattr(dims, function.__name__)(left, right)
    if value in (left, right):
        return a if value == left else b
    if function is operator.add and isinstance(b, int) and b < 0:
        function, b = operator.sub, -b
    return integer(value, function, a, b)


def minimum(a: Any, b: Any) -> Any:
    if isinstance(less := compare(operator.le, a, b), bool):
        return a if less else b
    return _extreme(min, a, b)


def maximum(a: Any, b: Any) -> Any:
    if isinstance(more := compare(operator.ge, a, b), bool):
        return a if more else b
    return _extreme(max, a, b)


def compare(function: Callable[[Any, Any], Any], a: Any, b: Any) -> bool | Scalar:
    """`function(a, b)` for one of `operator`'s comparisons, decided now if possible."""
    if not isinstance(a, Scalar) and not isinstance(b, Scalar):
        return bool(function(a, b))
    left, right = value_of(a), value_of(b)
    if left is not None and right is not None:
        low, high = (
            dims.lowest(dims.sub(left, right)),
            -dims.lowest(dims.sub(right, left)),
        )
        possible = {low, high} | ({0.0} if low <= 0 <= high else set())
        if len(outcomes := {function(difference, 0) for difference in possible}) == 1:
            return bool(outcomes.pop())
    return host_call(function, a, b, dtype=torch.bool)


def _extreme(function: Any, a: Any, b: Any) -> Any:
    left, right = value_of(a), value_of(b)
    if left is None or right is None:
        return host_call(function, a, b, dtype=torch.float64)
    low = function(lowest(a), lowest(b))
    return integer(dims.opaque(function.__name__, left, right, low=low), function, a, b)


def _add(target: Any, args: tuple[Any, ...], known: Info) -> Scalar:
    op = "call_method" if isinstance(target, str) else "call_function"
    return Scalar(active().add(op, target, unwrap(args), known=known))


class HostList(Proxy):
    """A Python list of numbers that come from a tensor's data, or an unknown shape."""

    @property
    def length(self) -> int | None:
        shape = dims.static(self.info.shape)
        return shape[0] if shape else None

    def item(self, index: int) -> Scalar:
        dtype = self.info.dtype or torch.int64
        return host_call(operator.getitem, self, index, dtype=dtype)


def host_list(
    target: Any, *args: Any, length: Dim | None = None, dtype: torch.dtype = torch.int64
) -> HostList:
    """Call a function or method that returns a list or tuple of Python numbers."""
    known = Info(dtype, (dims.fresh() if length is None else length,), host=True)
    return HostList(_add(target, args, known).node)
