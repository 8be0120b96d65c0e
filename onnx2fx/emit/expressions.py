"""One FX node as a Python expression."""

import ast
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import fx

from onnx2fx.emit import syntax, writer
from onnx2fx.emit.writer import Binding
from onnx2fx.ir import cache, containers
from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.nodes import DEVICE, info
from onnx2fx.ir.notes import notes
from onnx2fx.passes.numerics.model_dtype import Limit, float_dtype, limit_of, may_widen

_OPERATORS: dict[Any, ast.operator | ast.cmpop | ast.unaryop] = {
    operator.eq: ast.Eq(),
    operator.ne: ast.NotEq(),
    operator.lt: ast.Lt(),
    operator.le: ast.LtE(),
    operator.gt: ast.Gt(),
    operator.ge: ast.GtE(),
    operator.is_: ast.Is(),
    operator.is_not: ast.IsNot(),
    operator.or_: ast.BitOr(),
    operator.xor: ast.BitXor(),
    operator.and_: ast.BitAnd(),
    operator.lshift: ast.LShift(),
    operator.rshift: ast.RShift(),
    operator.add: ast.Add(),
    operator.concat: ast.Add(),
    operator.sub: ast.Sub(),
    operator.mul: ast.Mult(),
    operator.matmul: ast.MatMult(),
    operator.truediv: ast.Div(),
    operator.floordiv: ast.FloorDiv(),
    operator.mod: ast.Mod(),
    operator.pow: ast.Pow(),
    operator.neg: ast.USub(),
    operator.invert: ast.Invert(),
    operator.not_: ast.Not(),
}
_CASTS = {torch.int64: "long", torch.int32: "int", torch.bool: "bool"}


@dataclass
class Expression:
    tree: ast.expr
    depth: int = 0  # how deep its brackets nest, counting those around other calls
    layers: int = 0  # how many submodules it calls

    @cached_property
    def width(self) -> int:
        return len(writer.text(self.tree))


class Context(Protocol):
    @property
    def names(self) -> Mapping[Any, str]:
        """What the file calls each class and custom operator."""

    def operand(self, node: fx.Node) -> Expression: ...

    def device(self) -> ast.expr: ...

    def dtype(self, dtype: torch.dtype) -> ast.expr | None:
        """What stands for `dtype` after `.half()` too, if anything must and can."""


def render(node: fx.Node, context: Context) -> Expression:
    renderer = Renderer(node, context)
    return Expression(renderer.tree(), renderer.depth, renderer.layers)


class Renderer:
    def __init__(self, node: fx.Node, context: Context) -> None:
        self.node, self.context = node, context
        self.depth = 0
        self.layers = int(node.op == "call_module")

    def value(self, value: Any) -> Expression:
        if isinstance(value, fx.Node):
            operand = self.context.operand(value)
            self.layers += operand.layers
            return operand
        if isinstance(value, tuple | list):
            return Expression(syntax.sequence(list(map(self._inner, value)), value))
        return Expression(self._constant(value))

    def tree(self) -> ast.expr:
        node, args, target = self.node, self.node.args, self.node.target
        if node.op == "get_attr":
            return syntax.attribute(notes(node).path)
        if node.op == "call_module":
            return self._call(syntax.attribute(notes(node).path), args)
        if node.op == "call_method":
            return self._method(str(target), args[1:])
        if target in _OPERATORS:
            return self._operation(_OPERATORS[target])
        if target is operator.getitem:
            return ast.Subscript(self._beside(args[0]), self._key(args[1]))
        if target is assigned:  # in the parts that its statements are made of
            parts = self._beside(args[0]), self._key(args[1]), self._beside(args[2], 0)
            return syntax.call("_", *parts)
        if target is operator.call:
            return self._call(self._beside(args[0]), args[1:])
        if target is getattr:
            return ast.Attribute(self._beside(args[0]), str(args[1]))
        if target is containers.children:
            return syntax.call(ast.Attribute(self._beside(args[0]), "children"))
        if target is containers.appended:
            return ast.BinOp(self._beside(args[0]), ast.Add(), self._inner([args[1]]))
        if target is containers.absent:
            return ast.Constant(None)
        if target is containers.or_default:
            given, default = (self._beside(arg, Binding.NOT) for arg in args)
            missing = ast.Compare(given, [ast.Is()], [ast.Constant(None)])
            return ast.IfExp(missing, default, given)
        if target is operator.contains:
            return ast.Compare(
                self._beside(args[1]), [ast.In()], [self._inner(args[0])]
            )
        if target is cache.packed:
            return ast.Tuple(list(map(self._beside, args)))
        if target in (cache.part_or, cache.size_or):
            holder = self._beside(args[0])
            given = ast.Subscript(holder, self._key(args[1]))
            if target is cache.size_or:
                given = ast.Subscript(ast.Attribute(given, "shape"), self._key(args[2]))
            return ast.IfExp(holder, given, self._beside(args[-1], Binding.NOT))
        if target is containers.present or containers.written_items(node) is not None:
            return self._beside(args[0])
        return self._call(
            self.context.names.get(target) or syntax.qualified(target), args
        )

    def _inner(self, value: Any) -> ast.expr:
        """`value` between brackets."""
        expression = self.value(value)
        self.depth = max(self.depth, expression.depth + 1)
        return expression.tree

    def _beside(self, value: Any, binding: int = Binding.ATOM) -> ast.expr:
        """`value` beside an operator."""
        expression = self.value(value)
        bracketed = writer.binding(expression.tree) < binding
        self.depth = max(self.depth, expression.depth + bracketed)
        return expression.tree

    def _call(self, function: ast.expr | str, args: tuple[Any, ...]) -> ast.expr:
        trees = list(map(self._inner, args))
        kwargs = {name: self._inner(value) for name, value in self.node.kwargs.items()}
        return syntax.call_with(function, trees, kwargs)

    def _method(self, name: str, args: tuple[Any, ...]) -> ast.expr:
        base, known = self._beside(self.node.args[0]), info(self.node)
        if name == "size" and len(args) == 1:
            return ast.Subscript(ast.Attribute(base, "shape"), self.value(args[0]).tree)
        if name == "to" and args == (torch.float32,) and known.pinned:
            return syntax.call(ast.Attribute(base, "float"))
        if (
            name == "to"
            and len(args) == 1
            and args[0] in _CASTS
            and not self.node.kwargs
        ):
            return syntax.call(ast.Attribute(base, _CASTS[args[0]]))
        swaps = name == "transpose" and args in ((0, 1), (1, 0), (-1, -2), (-2, -1))
        if known.rank == 2 and (swaps or (name, args) == ("permute", (1, 0))):
            return ast.Attribute(base, "T")
        return self._call(ast.Attribute(base, name), args)

    def _operation(self, op: ast.operator | ast.cmpop | ast.unaryop) -> ast.expr:
        if isinstance(op, ast.unaryop):
            return ast.UnaryOp(op, self._beside(self.node.args[0], Binding.UNARY))
        a, b = map(self._beside, map(self._plain, self.node.args), writer.sides(op))
        return (
            ast.Compare(a, [op], [b])
            if isinstance(op, ast.cmpop)
            else ast.BinOp(a, op, b)
        )

    def _plain(self, value: Any) -> Any:
        """`1 - x` for `1.0 - x`, where x is a float tensor anyway."""
        whole = isinstance(value, float) and value % 1 == 0 and 0 < abs(value) < 6e4
        return int(value) if whole and float_dtype(self.node.all_input_nodes) else value

    def _key(self, key: Any) -> ast.expr:
        if isinstance(key, tuple) and key:
            return ast.Tuple(list(map(self._key, key)))
        if not isinstance(key, slice):
            return self._inner(key)
        bounds = key.start, key.stop, key.step
        return ast.Slice(*(None if b is None else self._inner(b) for b in bounds))

    def _constant(self, value: Any) -> ast.expr:
        if value is DEVICE:
            return self.context.device()
        if isinstance(value, torch.dtype):
            return self._following(value) or syntax.constant(value)
        limit = limit_of(self.node, value)
        return (limit and self._limit(limit, value)) or syntax.constant(value)

    def _limit(self, limit: Limit, value: float) -> ast.expr | None:
        following = self._following(limit.dtype)
        limits = syntax.call("torch.finfo", following or syntax.constant(limit.dtype))
        end = ast.Attribute(limits, "min" if value < 0 else "max")
        if limit.divisor is None:
            nearer = "max" if value < 0 else "min"
            return following and syntax.call(nearer, syntax.constant(value), end)
        divisor = syntax.constant(limit.divisor)
        return end if limit.divisor == 1 else ast.BinOp(end, ast.Div(), divisor)

    def _following(self, dtype: torch.dtype) -> ast.expr | None:
        following = self.context.dtype(dtype)
        if not (following and info(self.node).pinned):
            return following
        if not may_widen(dtype):
            return None
        return syntax.call("torch.promote_types", following, syntax.constant(dtype))
