"""Small wrong edits to Python source, such as a converter or a person might make."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

_LOOKALIKES = dict(
    pair.split(":")
    for pair in """relu:leaky_relu relu6:relu gelu:silu silu:hardswish hardswish:silu
    sigmoid:tanh tanh:sigmoid hardsigmoid:sigmoid softmax:log_softmax sin:cos cos:sin
    exp:expm1 sqrt:rsqrt rsqrt:sqrt mean:sum sum:mean amax:amin floor:ceil
    maximum:minimum max_pool2d:avg_pool2d avg_pool2d:max_pool2d MaxPool2d:AvgPool2d
    ReLU:LeakyReLU ReLU6:ReLU SiLU:Hardswish GELU:SiLU""".split()
)
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}


@dataclass(frozen=True)
class Mistake:
    old: ast.expr
    new: ast.expr

    def applied(self, code: str) -> str:
        lines, old = code.encode().splitlines(keepends=True), self.old
        before = (
            b"".join(lines[: old.lineno - 1]) + lines[old.lineno - 1][: old.col_offset]
        )
        after = lines[old.end_lineno - 1][old.end_col_offset :] + b"".join(
            lines[old.end_lineno :]
        )
        return f"{before.decode()}({ast.unparse(self.new)}){after.decode()}"

    def __str__(self) -> str:
        old, new = (ast.unparse(each)[:70] for each in (self.old, self.new))
        return f"line {self.old.lineno}: `{new}` for `{old}`"


def mistakes_in(module: ast.Module) -> dict[str, list[Mistake]]:
    """By kind."""
    found = defaultdict(list)
    for node in _expressions(module):
        for kind, new in _changes(node):
            found[kind].append(Mistake(node, new))
    return dict(found)


def _expressions(node: ast.AST) -> Iterator[ast.expr]:
    """All but those of `load`, of messages, and of loops that might then never end."""
    is_load = isinstance(node, ast.FunctionDef) and node.name == "load"
    if is_load or isinstance(node, ast.While | ast.Raise | ast.arguments):
        return
    if isinstance(node, ast.expr):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _expressions(child)


def _changes(node: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Constant(bool(flag)):
            yield "flag", ast.Constant(not flag)
        case ast.Constant(int(number)):
            yield "integer", ast.Constant(number + 1)
        case ast.Constant(float(number)):
            is_epsilon = abs(number) < 2e-3
            yield "number", ast.Constant(number * (10 if is_epsilon else 1.02) or 0.1)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            yield "operator", ast.BinOp(left, _OPERATORS[type(op)](), right)
            yield "lost operand", left
        case ast.Attribute(value, name) if name in _LOOKALIKES:
            yield "function", ast.Attribute(value, _LOOKALIKES[name])
        case ast.Call(_, [ast.List([_, _, *_] as items), *rest]):
            yield "order", _with(node, args=[ast.List(items[::-1]), *rest])
        case ast.Call(_, [first, *_]) if not isinstance(first, ast.Constant):
            yield "lost step", first
            yield "gain", ast.BinOp(node, ast.Mult(), ast.Constant(1.02))
    for index in range(len(keywords := getattr(node, "keywords", []))):
        others = keywords[:index] + keywords[index + 1 :]
        yield "lost keyword", _with(node, keywords=others)


def _with(node: ast.expr, **fields: object) -> ast.expr:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
