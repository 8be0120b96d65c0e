"""A class's `__init__`."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from onnx2fx.emit import syntax, writer
from onnx2fx.emit.syntax import call, constant, qualified
from onnx2fx.ir.formulas import Formula
from onnx2fx.ir.module import (
    Condition,
    Either,
    Growing,
    Maybe,
    ModuleClass,
    New,
    Parameter,
    Repeat,
    Size,
    Written,
)
from onnx2fx.ir.notes import Path
from onnx2fx.recover.constructors import defaults

_REQUIRED = inspect.Parameter.empty
_SHORT = 30  # two items this short read better written out than as a loop
_LIST_WIDTH = 56  # of the longest that fits beside `self.name = nn.ModuleList(`
_ARGUMENTS_WIDTH = 76  # of those that fit on one line below a call
_PER_AXIS = ast.parse("int | tuple[int, ...]", mode="eval").body


def constructor(cls: ModuleClass, names: Mapping[Any, str]) -> list[ast.stmt]:
    """The method; none if it would only call its base's."""
    if not (cls.assignments or cls.items or cls.parameters):
        return []
    printer = _Printer(names)
    items = [printer.listed(cls.items)] if cls.items else []
    if cls.sequential:
        items = printer.items(cls.items)
    body: list[ast.stmt] = [
        ast.Expr(call(ast.Attribute(call("super"), "__init__"), *items)),
        *(printer.assignment(path, value) for path, value in cls.assignments),
    ]
    parameters = [
        (
            each.name,
            _PER_AXIS if each.per_axis else ast.Name("bool" if each.is_flag else "int"),
            None if each.default is None else constant(each.default),
        )
        for each in cls.parameters
    ]
    keywords = sum(each.is_keyword for each in cls.parameters)
    return [syntax.method("__init__", parameters, constant(None), body, keywords)]


class _Printer:
    def __init__(self, names: Mapping[Any, str]) -> None:
        self.names = names

    def assignment(self, path: Path, value: Any) -> ast.stmt:
        if not isinstance(value, Repeat):
            return ast.Assign([syntax.attribute(path)], self.value(value))
        number = ast.FormattedValue(_plus(ast.Name("i"), value.first), -1)
        name = ast.JoinedStr([constant(path[-1]), number])
        function = ast.Attribute(syntax.attribute(path[:-1]), "add_module")
        added = ast.Expr(call(function, name, self.value(value.item)))
        return ast.For(
            ast.Name("i"), call("range", self.value(value.count)), [added], []
        )

    def value(self, value: Any) -> ast.expr:
        match value:
            case New(nn.ModuleList | nn.ParameterList as target, items):
                return call(qualified(target), self.listed(items))
            case New(nn.ModuleDict as target, _, entries):
                keys: Any = [constant(name) for name, _ in entries]
                values = [self.value(item) for _, item in entries]
                return call(qualified(target), ast.Dict(keys, values))
            case New(str(method), (tensor, *sizes)):
                return call(
                    ast.Attribute(self.value(tensor), method), *self.items(sizes)
                )
            case Written(text):
                return ast.parse(text, mode="eval").body
            case New():
                return self._call(value)
            case Repeat(item, 1):
                return self.value(item)
            case Repeat(item, count):
                varies = isinstance(item, Either) or any(
                    isinstance(size, Growing) for _, size in item.kwargs
                )
                loop = syntax.for_each("i" if varies else "_", self.value(count))
                return ast.GeneratorExp(self.value(item), loop)
            case Either(places, period, chosen, other):
                test = _is_among(places, period)
                return ast.IfExp(test, self.value(chosen), self.value(other))
            case Growing(start, step):
                steps = ast.BinOp(self.value(step), ast.Mult(), ast.Name("i"))
                return ast.BinOp(self.value(start), ast.Add(), steps)
            case Maybe(flag, item):
                if item.target is nn.Buffer:
                    nothing = ast.Constant(None)
                    return ast.IfExp(self.value(flag), self.value(item), nothing)
                absent = call(qualified(nn.Identity))
                return ast.IfExp(self.value(flag), self.value(item), absent)
            case Condition(pairs, negated):
                op, both = (ast.NotEq(), ast.Or()) if negated else (ast.Eq(), ast.And())
                tests: list[ast.expr] = [
                    ast.Compare(self.value(a), [op], [self.value(b)]) for a, b in pairs
                ]
                return ast.BoolOp(both, tests) if tests[1:] else tests[0]
            case Parameter(name):
                return ast.Name(name)
            case Formula():
                return _formula(value)
            case Size(parameter, times, over, count):
                size: ast.expr = ast.Name(parameter.name)
                if count:
                    depth = _plus(self.value(count[0]), count[1])
                    size = ast.BinOp(depth, ast.Mult(), size)
                if times != 1:
                    size = ast.BinOp(constant(times), ast.Mult(), size)
                return (
                    ast.BinOp(size, ast.FloorDiv(), constant(over))
                    if over != 1
                    else size
                )
        return constant(value)

    def items(self, values: Sequence[Any]) -> list[ast.expr]:
        found: list[ast.expr] = []
        for value in values:
            tree = self.value(value)
            if not isinstance(tree, ast.GeneratorExp):
                found.append(tree)
            elif value.count == 2 and len(writer.text(tree.elt)) < _SHORT:
                found += [tree.elt] * 2
            else:
                found.append(ast.Starred(tree))
        return found

    def listed(self, values: Sequence[New | Repeat]) -> ast.expr:
        alone = len(values) == 1 and getattr(values[0], "count", 1) != 1
        if alone:
            return self.value(values[0])
        items = ast.List(self.items(values))
        is_long = len(writer.text(items)) > _LIST_WIDTH
        return (_over_widths(items.elts) if is_long else None) or items

    def _call(self, new: New) -> ast.expr:
        """Required sizes go by position, others by name, defaults not at all."""
        usual: dict[str, Any] = {}
        if isinstance(new.target, ModuleClass):
            for each in new.target.parameters:
                usual[each.name] = _REQUIRED if each.default is None else each.default
        elif new.kwargs and isinstance(new.target, type):
            usual = defaults(new.target)
        args, given = self.items(new.args), dict(new.kwargs)
        kwargs: dict[str, ast.expr] = {}
        for key in (key for key in {**usual, **given} if key in given):
            if usual.get(key) is _REQUIRED and key != "depth" and not kwargs:
                args.append(self.value(given[key]))
            elif given[key] != usual.get(key, _REQUIRED):
                kwargs[key] = self.value(given[key])
        name = self.names.get(new.target) or qualified(new.target)
        tree = syntax.call_with(name, args, kwargs)
        return _on_one_line(tree, list(usual))


def _on_one_line(tree: ast.Call, parameters: list[str]) -> ast.Call:
    """`stride` for `stride=stride`, if that spares each argument a line of its own."""
    if not tree.keywords or _width(tree) <= _ARGUMENTS_WIDTH:
        return tree
    first, *others = tree.keywords
    is_next = parameters[len(tree.args) :][:1] == [first.arg]
    shorter = ast.Call(tree.func, [*tree.args, first.value], others)
    fits = is_next and _width(shorter) <= _ARGUMENTS_WIDTH
    return shorter if fits and writer.text(first.value) == first.arg else tree


def _width(tree: ast.Call) -> int:
    return len(writer.text(ast.Call(ast.Name(""), tree.args, tree.keywords))) - 2


def _over_widths(items: list[ast.expr]) -> ast.expr | None:
    """`Head(n, 4) for n in (64, 128, 256)`, if only the first argument differs."""
    calls = [item for item in items if isinstance(item, ast.Call) and item.args]
    if not 3 <= len(calls) == len(items):
        return None
    n = ast.Name("n")
    forms = [ast.Call(each.func, [n, *each.args[1:]], each.keywords) for each in calls]
    widths = ast.Tuple([each.args[0] for each in calls])
    plain = all(isinstance(width, ast.Constant) for width in widths.elts)
    if not plain or len(set(map(writer.text, forms))) > 1:
        return None
    return ast.GeneratorExp(forms[0], [ast.comprehension(n, widths, [], 0)])


def _is_among(places: tuple[int, ...], period: int) -> ast.expr:
    if not period:
        return ast.Compare(ast.Name("i"), [ast.In()], [constant(places)])
    rest = ast.BinOp(ast.Name("i"), ast.Mod(), constant(period))
    return ast.Compare(rest, [ast.Eq()], [constant(places[0])])


def _formula(size: Formula) -> ast.expr:
    tree, *others = (_times(factor, ast.Name(name)) for factor, name in size.terms)
    for term in others:
        tree = ast.BinOp(tree, ast.Add(), term)
    tree = _times(size.times, _plus(tree, size.plus))
    return (
        tree if size.over == 1 else ast.BinOp(tree, ast.FloorDiv(), constant(size.over))
    )


def _times(number: int, tree: ast.expr) -> ast.expr:
    return tree if number == 1 else ast.BinOp(constant(number), ast.Mult(), tree)


def _plus(tree: ast.expr, number: int) -> ast.expr:
    sign = ast.Add() if number > 0 else ast.Sub()
    return ast.BinOp(tree, sign, constant(abs(number))) if number else tree
