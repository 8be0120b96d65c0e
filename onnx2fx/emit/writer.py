"""Python's syntax trees as text, for black to lay out.

`ast.unparse` would write `1e-05`, `return (a, b)` and `a & b == c`; a person wouldn't.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from enum import IntEnum

INDENT = 4


class Binding(IntEnum):
    """Python's operator precedence, loosest first."""

    CONDITIONAL = 0
    NOT = 1
    COMPARISON = 2
    OR = 3
    XOR = 4
    AND = 5
    SHIFT = 6
    SUM = 7
    PRODUCT = 8
    UNARY = 9
    POWER = 10
    ATOM = 11


_OPERATORS: dict[type, tuple[str, Binding]] = {
    ast.Not: ("not ", Binding.NOT),
    ast.Eq: ("==", Binding.COMPARISON),
    ast.NotEq: ("!=", Binding.COMPARISON),
    ast.Lt: ("<", Binding.COMPARISON),
    ast.LtE: ("<=", Binding.COMPARISON),
    ast.Gt: (">", Binding.COMPARISON),
    ast.GtE: (">=", Binding.COMPARISON),
    ast.Is: ("is", Binding.COMPARISON),
    ast.IsNot: ("is not", Binding.COMPARISON),
    ast.In: ("in", Binding.COMPARISON),
    ast.NotIn: ("not in", Binding.COMPARISON),
    ast.BitOr: ("|", Binding.OR),
    ast.BitXor: ("^", Binding.XOR),
    ast.BitAnd: ("&", Binding.AND),
    ast.LShift: ("<<", Binding.SHIFT),
    ast.RShift: (">>", Binding.SHIFT),
    ast.Add: ("+", Binding.SUM),
    ast.Sub: ("-", Binding.SUM),
    ast.Mult: ("*", Binding.PRODUCT),
    ast.MatMult: ("@", Binding.PRODUCT),
    ast.Div: ("/", Binding.PRODUCT),
    ast.FloorDiv: ("//", Binding.PRODUCT),
    ast.Mod: ("%", Binding.PRODUCT),
    ast.USub: ("-", Binding.UNARY),
    ast.Invert: ("~", Binding.UNARY),
    ast.Pow: ("**", Binding.POWER),
}


def binding(tree: ast.expr) -> Binding:
    match tree:
        case ast.BinOp(op=op) | ast.UnaryOp(op=op) | ast.Compare(ops=[op, *_]):
            return _OPERATORS[type(op)][1]
        case ast.IfExp() | ast.BoolOp():
            return Binding.CONDITIONAL
    return Binding.ATOM


def sides(op: ast.AST) -> tuple[int, int]:
    """How tightly each operand of `op` must bind, to stand without brackets."""
    own = _OPERATORS[type(op)][1]
    if own is Binding.POWER:
        return Binding.ATOM, Binding.UNARY
    return (Binding.SHIFT,) * 2 if own is Binding.COMPARISON else (own, own + 1)


def text(tree: ast.AST | None, within: int = 0) -> str:
    """An expression, in brackets if it binds less tightly than `within`."""
    if within and isinstance(tree, ast.expr) and binding(tree) < within:
        return f"({text(tree)})"
    match tree:
        case ast.Name(name):
            return name
        case ast.Attribute(value, name):
            return f"{text(value, Binding.ATOM)}.{name}"
        case ast.Call(function, [ast.GeneratorExp() as only], []):
            return text(function) + text(only)
        case ast.Call(function, args, keywords):
            return f"{text(function, Binding.ATOM)}({_listed([*args, *keywords])})"
        case ast.Constant(float() as number):
            return re.sub(r"e\+?(-?)0*", r"e\1", repr(number))
        case ast.Constant(value):
            return "..." if value is ... else ascii(value)
        case ast.keyword(name, value):
            return f"{name}={text(value)}"
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            left, right = sides(op)
            return f"{text(a, left)} {_OPERATORS[type(op)][0]} {text(b, right)}"
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)][0] + text(operand, binding(tree))
        case ast.BoolOp(op, values):
            word = " and " if isinstance(op, ast.And) else " or "
            return word.join(text(value, Binding.NOT) for value in values)
        case ast.IfExp(test, body, other):
            return f"{text(body, 1)} if {text(test, 1)} else {text(other, 1)}"
        case ast.Subscript(value, key):
            return f"{text(value, Binding.ATOM)}[{bare(key)}]"
        case ast.Slice(lower, upper, step):
            return ":".join(map(text, [lower, upper, step] if step else [lower, upper]))
        case ast.Tuple(items):
            return f"({bare(tree)})" if items else "()"
        case ast.List(items):
            return f"[{_listed(items)}]"
        case ast.Set(items):
            return f"{{{_listed(items)}}}"
        case ast.Dict(keys, values):
            pairs = zip(map(text, keys), map(text, values), strict=True)
            return f"{{{', '.join(map(': '.join, pairs))}}}"
        case ast.Starred(value):
            return f"*{text(value, Binding.ATOM)}"
        case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]):
            inside = f"{text(item)} for {bare(loop.target)} in {text(loop.iter)}"
            inside += "".join(f" if {text(test, 1)}" for test in loop.ifs)
            return f"[{inside}]" if isinstance(tree, ast.ListComp) else f"({inside})"
    return "" if tree is None else ast.unparse(tree)


def bare(tree: ast.expr) -> str:
    """An expression where a tuple needs no brackets."""
    if not isinstance(tree, ast.Tuple) or not tree.elts:
        return text(tree)
    return _listed(tree.elts) + "," * (len(tree.elts) == 1)


def lines(statements: Iterable[ast.stmt], indent: str = "") -> Iterator[str]:
    for statement in statements:
        yield indent + head(statement)
        inner = indent + " " * INDENT
        yield from lines(getattr(statement, "body", ()), inner)
        while isinstance(statement, ast.If) and (rest := statement.orelse):
            if rest[1:] or not isinstance(statement := rest[0], ast.If):
                yield from (f"{indent}else:", *lines(rest, inner))
                break
            yield from (f"{indent}el{head(statement)}", *lines(statement.body, inner))


def head(statement: ast.stmt) -> str:
    """A statement's first line."""
    match statement:
        case ast.Assign([target], value):
            return f"{bare(target)} = {bare(value)}"
        case ast.Return(ast.expr() as value):
            return f"return {bare(value)}"
        case ast.Expr(value):
            return text(value)
        case ast.Raise(error):
            return f"raise {text(error)}"
        case ast.If(test) | ast.While(test):
            return f"{type(statement).__name__.lower()} {text(test)}:"
        case ast.For(target, items):
            return f"for {bare(target)} in {text(items)}:"
        case ast.ClassDef(name, bases):
            return f"class {name}({_listed(bases)}):"
        case ast.FunctionDef(name, parameters, returns=returns):
            return f"def {name}({_parameters(parameters)}) -> {text(returns)}:"
    return ast.unparse(statement)


def _parameters(parameters: ast.arguments) -> str:
    def declared(parameter: ast.arg, default: ast.expr | None) -> str:
        hint = f": {text(parameter.annotation)}" if parameter.annotation else ""
        return parameter.arg + hint + (f" = {text(default)}" if default else "")

    required = [None] * (len(parameters.args) - len(parameters.defaults))
    listed = list(map(declared, parameters.args, [*required, *parameters.defaults]))
    keywords = list(map(declared, parameters.kwonlyargs, parameters.kw_defaults))
    if parameters.vararg:
        listed.append(f"*{declared(parameters.vararg, None)}")
    elif keywords:
        listed.append("*")
    if parameters.kwarg:
        keywords.append(f"**{declared(parameters.kwarg, None)}")
    return ", ".join([*listed, *keywords])


def _listed(items: Iterable[ast.AST]) -> str:
    return ", ".join(map(text, items))
