"""Syntax trees for constants, names and calls."""

import ast
import builtins
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from onnx2fx.emit.helpers import is_helper
from onnx2fx.ir.notes import Path

# In order of preference, for what has several names.
_NAMESPACES = {
    "": builtins,
    "math.": math,
    "nn.": nn,
    "F.": F,
    "torch.": torch,
    "torch.linalg.": torch.linalg,
    "torch.fft.": torch.fft,
    "torch.special.": torch.special,
    "nn.init.": nn.init,
}


def dotted(name: str) -> ast.expr:
    first, *rest = name.split(".")
    start: ast.expr = ast.Name(first)
    return reduce(ast.Attribute, rest, start)


def call(function: ast.expr | str, *args: ast.expr, **kwargs: ast.expr) -> ast.Call:
    return call_with(function, args, kwargs)


def call_with(
    function: ast.expr | str, args: Iterable[ast.expr], kwargs: Mapping[str, ast.expr]
) -> ast.Call:
    function = dotted(function) if isinstance(function, str) else function
    return ast.Call(function, [*args], [ast.keyword(*item) for item in kwargs.items()])


def qualified(target: Any) -> ast.expr:
    """How the generated file spells a function or class."""
    if is_helper(target):
        return ast.Name(target.__name__)
    if id(target) not in _public_names():
        raise ValueError(f"{target!r} has no name in the generated file")
    return dotted(_public_names()[id(target)])


def constant(value: Any) -> ast.expr:
    match value:
        case ast.expr():
            return value
        case tuple() | list():
            return sequence(list(map(constant, value)), value)
        case bool() | None | str() | complex():
            return ast.Constant(value)
        case int() if value in (2**63 - 1, -(2**63)):
            limits = call("torch.iinfo", constant(torch.int64))
            return ast.Attribute(limits, "max" if value > 0 else "min")
        case float() if math.isnan(value) or value == math.inf:
            return dotted(f"torch.{float(value)}")
        case int() | float() if value < 0 or (
            not value and math.copysign(1, value) < 0
        ):
            size = (
                constant(-value) if isinstance(value, float) else ast.Constant(-value)
            )
            return ast.UnaryOp(ast.USub(), size)
        case int() | float():
            return ast.Constant(int(value) if isinstance(value, int) else float(value))
        case torch.dtype() | torch.memory_format():
            return dotted(repr(value))
    return ast.Constant(...) if value is ... else qualified(value)


def sequence(items: list[ast.expr], like: tuple[Any, ...] | list[Any]) -> ast.expr:
    return ast.List(items) if isinstance(like, list) else ast.Tuple(items)


def together(items: Sequence[ast.expr]) -> ast.expr:
    """`a, b`, or just `a`."""
    return items[0] if len(items) == 1 else ast.Tuple([*items])


def attribute(path: Path) -> ast.expr:
    """`self.layers[0].norm`."""
    tree: ast.expr = ast.Name("self")
    for name in path:
        index = ast.Constant(int(name)) if name.isdigit() else None
        tree = ast.Subscript(tree, index) if index else ast.Attribute(tree, name)
    return tree


def for_each(name: str, count: ast.expr) -> list[ast.comprehension]:
    """`for name in range(count)`, in a comprehension."""
    return [ast.comprehension(ast.Name(name), call("range", count), [], 0)]


def method(
    name: str,
    parameters: Sequence[tuple[str, ast.expr, ast.expr | None]],
    returns: ast.expr,
    body: list[ast.stmt],
    keywords: int = 0,
) -> ast.FunctionDef:
    """Each parameter has a name, a type and a default. The last few are `keywords`."""
    args = [ast.arg("self"), *(ast.arg(name, hint) for name, hint, _ in parameters)]
    defaults, end = [None, *(p[2] for p in parameters)], len(args) - keywords
    given = list(filter(None, defaults[:end]))
    listed = ast.arguments(
        [], args[:end], None, args[end:], defaults[end:], None, given
    )
    return ast.FunctionDef(name, listed, body, [], returns)


def or_none(hint: ast.expr) -> ast.expr:
    return ast.BinOp(hint, ast.BitOr(), ast.Constant(None))


def parameter_names(method: ast.FunctionDef) -> list[str]:
    return [each.arg for each in (*method.args.args[1:], *method.args.kwonlyargs)]


def names_in(*trees: ast.AST) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.id for node in nodes if isinstance(node, ast.Name)}


@cache
def _public_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for prefix, namespace in _NAMESPACES.items():
        members = {n: v for n, v in vars(namespace).items() if callable(v)}
        # A function's own name wins over its aliases.
        for name in sorted(
            members, key=lambda n: getattr(members[n], "__name__", n) != n
        ):
            if not name.startswith("_"):
                names.setdefault(id(members[name]), prefix + name)
    return names
