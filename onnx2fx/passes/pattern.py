"""Patterns, written as ordinary expressions, and how they match nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has, op_named, op_of

Bindings = dict["Pattern", Any]


def _operator(name: str) -> tuple[Any, Any]:
    return (
        lambda self, other: Call(name, (self, other)),
        lambda self, other: Call(name, (other, self)),
    )


class Pattern:
    """Any method or operator gives the pattern for that call.

    `x.sqrt()` also matches `torch.sqrt(x)`. An int matches only an equal number, and a
    float any that is equal within rounding.
    """

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("truediv")
    __pow__, __rpow__ = _operator("pow")
    __matmul__, __rmatmul__ = _operator("matmul")
    __and__, __rand__ = _operator("and_")
    __or__, __ror__ = _operator("or_")
    __getitem__ = _operator("getitem")[0]

    def __neg__(self) -> Pattern:
        return Call("neg", (self,))

    def __invert__(self) -> Pattern:
        return Call("invert", (self,))

    def __getattr__(self, method: str) -> Callable[..., Pattern]:
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args: Call(method, (self, *args))


@dataclass(eq=False)
class Variable(Pattern):
    name: str


@dataclass(eq=False)
class Call(Pattern):
    name: str
    args: tuple[Any, ...]  # all of them, as `arguments` gives them

    def __post_init__(self) -> None:
        op_named(self.name)


@dataclass(eq=False)
class AnyCall(Pattern):
    """One of these calls, whatever its arguments."""

    names: tuple[str, ...]

    def __post_init__(self) -> None:
        for name in self.names:
            op_named(name)


@dataclass(eq=False)
class Either(Pattern):
    options: tuple[Any, ...]


def either(*options: Any) -> Pattern:
    return Either(options)


def product(a: Any, b: Any, c: Any) -> Pattern:
    """`a * b * c`, in any order and grouping."""
    return either(a * b * c, a * c * b, b * c * a)


def over(x: Pattern, divisor: float) -> Pattern:
    """`x / divisor`, or the same as a product."""
    return either(x / divisor, x * (1 / divisor))


def root_names(pattern: Pattern) -> set[str]:
    """The calls that a match can end in."""
    if isinstance(pattern, Either):
        return set().union(*map(root_names, pattern.options))
    if isinstance(pattern, AnyCall):
        return set(pattern.names)
    assert isinstance(pattern, Call)
    return {pattern.name}


def operand_names(pattern: Any) -> frozenset[str] | None:
    """Calls of which one gives any match an operand; None if there need be none."""
    if isinstance(pattern, Either):
        found = [names for each in pattern.options if (names := operand_names(each))]
        every = len(found) == len(pattern.options)
        return frozenset().union(*found) if every else None
    calls = filter(_is_call, pattern.args if isinstance(pattern, Call) else ())
    return next((frozenset(root_names(call)) for call in calls), None)


def _is_call(pattern: Any) -> bool:
    if isinstance(pattern, Either):
        return all(map(_is_call, pattern.options))
    return isinstance(pattern, Call | AnyCall)


def arguments(node: fx.Node) -> tuple[Any, ...] | None:
    """A call's arguments by position, with defaults; None if a keyword is unknown."""
    args = node.args
    if has(node, Trait.VARIADIC) and not node.kwargs:
        whole = len(args) == 2 and not _is_one_size(args[1])
        sizes = args[1] if whole else args[1:]
        return args[0], tuple(sizes) if isinstance(sizes, list) else sizes
    rest = list(op_of(node).parameters.items())[len(args) - 1 :]
    if not node.kwargs.keys() <= dict(rest).keys():
        return None
    return *args, *(node.kwargs.get(key, default) for key, default in rest)


def _is_one_size(value: Any) -> bool:
    if isinstance(value, fx.Node):
        return info(value).shape == ()
    return isinstance(value, int)


def close(a: float, b: float, dtype: torch.dtype | None) -> bool:
    """Whether two constants differ only as an exporter's rounding makes them."""
    if dtype is None or not dtype.is_floating_point:
        return a == b
    least = 1e-7 if dtype == torch.float64 else 1e-5
    return math.isclose(a, b, rel_tol=max(least, torch.finfo(dtype).eps))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def matches(
    pattern: Any, value: Any, bound: Bindings, dtype: torch.dtype | None = None
) -> Iterator[Bindings]:
    """Each way to extend `bound` so that `pattern` describes `value`."""
    if isinstance(pattern, Either):
        for option in pattern.options:
            yield from matches(option, value, bound, dtype)
    elif isinstance(pattern, Pattern) and pattern in bound:
        if _identical(bound[pattern], value):
            yield bound
    elif isinstance(pattern, Variable):
        yield {**bound, pattern: value}
    elif isinstance(pattern, Call):
        yield from _call_matches(pattern, value, bound)
    elif isinstance(pattern, AnyCall):
        if op_name(value) in pattern.names:
            yield bound
    elif isinstance(pattern, tuple | list):
        if isinstance(value, tuple | list):
            yield from _all_match(pattern, value, bound, dtype)
    elif isinstance(pattern, float):
        if is_number(value) and close(pattern, value, dtype):
            yield bound
    elif not isinstance(value, fx.Node) and pattern == value:
        yield bound


def _call_matches(pattern: Call, node: Any, bound: Bindings) -> Iterator[Bindings]:
    if op_name(node) != pattern.name or info(node).host or notes(node).random:
        return
    if (args := arguments(node)) is not None:
        bound = {**bound, pattern: node}
        for order in (args, args[::-1]) if has(node, Trait.COMMUTATIVE) else (args,):
            yield from _all_match(pattern.args, order, bound, info(node).dtype)


def _all_match(
    patterns: Sequence[Any],
    values: Sequence[Any],
    bound: Bindings,
    dtype: torch.dtype | None,
) -> Iterator[Bindings]:
    if len(patterns) != len(values):
        return
    if not patterns:
        yield bound
        return
    for extended in matches(patterns[0], values[0], bound, dtype):
        yield from _all_match(patterns[1:], values[1:], extended, dtype)


def _identical(a: Any, b: Any) -> bool:
    return bool(a == b) or (stored(a) is not None and stored(a) is stored(b))
