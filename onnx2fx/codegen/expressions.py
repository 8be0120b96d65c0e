"""One FX node as a Python expression."""

import operator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import fx

from onnx2fx.codegen import literals
from onnx2fx.graph import containers
from onnx2fx.graph.nodes import DEVICE, info, op_name
from onnx2fx.graph.notes import notes


class Binding(IntEnum):
    """Python's operator precedence, loosest first."""

    CONDITIONAL = 0
    COMPARISON = 1
    OR = 2
    XOR = 3
    AND = 4
    SHIFT = 5
    SUM = 6
    PRODUCT = 7
    UNARY = 8
    POWER = 9
    ATOM = 10


_BINARY: dict[Any, tuple[str, Binding]] = {
    operator.eq: ("==", Binding.COMPARISON),
    operator.ne: ("!=", Binding.COMPARISON),
    operator.lt: ("<", Binding.COMPARISON),
    operator.le: ("<=", Binding.COMPARISON),
    operator.gt: (">", Binding.COMPARISON),
    operator.ge: (">=", Binding.COMPARISON),
    operator.is_: ("is", Binding.COMPARISON),
    operator.is_not: ("is not", Binding.COMPARISON),
    operator.or_: ("|", Binding.OR),
    operator.xor: ("^", Binding.XOR),
    operator.and_: ("&", Binding.AND),
    operator.lshift: ("<<", Binding.SHIFT),
    operator.rshift: (">>", Binding.SHIFT),
    operator.add: ("+", Binding.SUM),
    operator.concat: ("+", Binding.SUM),
    operator.sub: ("-", Binding.SUM),
    operator.mul: ("*", Binding.PRODUCT),
    operator.matmul: ("@", Binding.PRODUCT),
    operator.truediv: ("/", Binding.PRODUCT),
    operator.floordiv: ("//", Binding.PRODUCT),
    operator.mod: ("%", Binding.PRODUCT),
    operator.pow: ("**", Binding.POWER),
}
_UNARY: dict[Any, str] = {operator.neg: "-", operator.invert: "~"}
_FILLS = frozenset("masked_fill where full full_like clamp pad tensor".split())
_CASTS = {torch.int64: "long", torch.int32: "int", torch.bool: "bool"}


@dataclass(frozen=True)
class Expression:
    text: str
    binding: Binding = Binding.ATOM
    depth: int = 0  # how deep its brackets nest, counting those around other calls
    layers: int = 0  # how many submodules it calls

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


class Context(Protocol):
    def operand(self, node: fx.Node) -> Expression: ...

    def device(self) -> str: ...

    def dtype(self, dtype: torch.dtype) -> str: ...


def render(node: fx.Node, context: Context) -> Expression:
    return Renderer(node, context).expression()


class Renderer:
    def __init__(self, node: fx.Node, context: Context) -> None:
        self.node, self.context = node, context
        self.depth = 0
        self.layers = int(node.op == "call_module")

    def expression(self) -> Expression:
        text, binding = self._text()
        return Expression(text, binding, self.depth, self.layers)

    def value(self, value: Any) -> Expression:
        if isinstance(value, fx.Node):
            operand = self.context.operand(value)
            self.layers += operand.layers
            return operand
        if isinstance(value, tuple | list):
            return Expression(literals.sequence(list(map(self.inner, value)), value))
        text = self._constant(value)
        if text.endswith(".min / 2"):
            return Expression(text, Binding.PRODUCT)
        return Expression(text, Binding.UNARY if text[0] == "-" else Binding.ATOM)

    def inner(self, value: Any) -> str:
        """`value` between brackets."""
        expression = self.value(value)
        self.depth = max(self.depth, expression.depth + 1)
        return expression.text

    def outer(self, value: Any, binding: int) -> str:
        """`value` beside an operator."""
        expression = self.value(value)
        self.depth = max(self.depth, expression.depth + (expression.binding < binding))
        return expression.within(binding)

    def _text(self) -> tuple[str, Binding]:
        node, args = self.node, self.node.args
        if node.op == "get_attr":
            return literals.attribute(notes(node).path), Binding.ATOM
        if node.op == "call_module":
            return self._call(literals.attribute(notes(node).path), args), Binding.ATOM
        if node.op == "call_method":
            return self._method(str(node.target), args[1:]), Binding.ATOM
        if node.target in _BINARY:
            return self._binary(*_BINARY[node.target])
        if node.target in _UNARY:
            return _UNARY[node.target] + self.outer(
                args[0], Binding.UNARY
            ), Binding.UNARY
        if node.target is operator.not_:
            return f"(not {self.outer(args[0], Binding.COMPARISON)})", Binding.ATOM
        if node.target is operator.getitem:
            base = self.outer(args[0], Binding.ATOM)
            return f"{base}[{self._key(args[1])}]", Binding.ATOM
        if node.target is getattr:
            return f"{self.outer(args[0], Binding.ATOM)}.{args[1]}", Binding.ATOM
        if node.target is containers.absent:
            return "None", Binding.ATOM
        if node.target is containers.present:
            return self.outer(args[0], Binding.ATOM), Binding.ATOM
        if node.target is containers.or_default:
            given, default = (self.outer(arg, Binding.COMPARISON) for arg in args)
            return f"{default} if {given} is None else {given}", Binding.CONDITIONAL
        if "callee" in node.meta:
            return self._call(node.meta["callee"], args), Binding.ATOM
        if node.target is list and isinstance(args[0], list):
            return self.value(args[0]).text, Binding.ATOM
        return self._call(literals.qualified(node.target), args), Binding.ATOM

    def _call(self, function: str, args: tuple[Any, ...]) -> str:
        texts = list(map(self.inner, args))
        texts += [f"{name}={self.inner(v)}" for name, v in self.node.kwargs.items()]
        return f"{function}({', '.join(texts)})"

    def _method(self, name: str, args: tuple[Any, ...]) -> str:
        base = self.outer(self.node.args[0], Binding.ATOM)
        if name == "size" and len(args) == 1:
            return f"{base}.shape[{self.value(args[0]).text}]"
        if name == "to" and args == (torch.float32,) and info(self.node).pinned:
            return f"{base}.float()"
        if (
            name == "to"
            and len(args) == 1
            and args[0] in _CASTS
            and not self.node.kwargs
        ):
            return f"{base}.{_CASTS[args[0]]}()"
        swaps = name == "transpose" and args in ((0, 1), (1, 0), (-1, -2), (-2, -1))
        if info(self.node).rank == 2 and (swaps or (name, args) == ("permute", (1, 0))):
            return f"{base}.T"
        return self._call(f"{base}.{name}", args)

    def _binary(self, symbol: str, binding: Binding) -> tuple[str, Binding]:
        left, right = map(self._plain_number, self.node.args)
        if binding is Binding.POWER:
            bindings: tuple[int, int] = Binding.ATOM, Binding.UNARY
        elif binding is Binding.COMPARISON:
            bindings = Binding.SHIFT, Binding.SHIFT
        else:
            bindings = binding, binding + 1
        texts = self.outer(left, bindings[0]), self.outer(right, bindings[1])
        return f" {symbol} ".join(texts), binding

    def _plain_number(self, value: Any) -> Any:
        """`1 - x` for `1.0 - x`, where x is a float tensor anyway."""
        whole = isinstance(value, float) and value % 1 == 0 and 0 < abs(value) < 6e4
        return (
            int(value)
            if whole and self._float_dtype(self.node.all_input_nodes)
            else value
        )

    def _key(self, key: Any) -> str:
        if isinstance(key, tuple) and key:
            return ", ".join(map(self._key, key)) + ("," if len(key) == 1 else "")
        if not isinstance(key, slice):
            return self.inner(key)
        bounds = [key.start, key.stop] + ([] if key.step is None else [key.step])
        return ":".join("" if b is None else self.inner(b) for b in bounds)

    def _constant(self, value: Any) -> str:
        if value is DEVICE:
            return self.context.device()
        if isinstance(value, torch.dtype):
            return self._dtype(value)
        if isinstance(value, float) and abs(value) > 6e4:
            dtype = self._float_dtype([self.node, *self.node.all_input_nodes])
            if dtype and abs(value) == torch.finfo(dtype).max:
                end = "min" if value < 0 else "max"
                return f"torch.finfo({self._dtype(dtype)}).{end}"
            if dtype and value == torch.finfo(dtype).min / 2:
                return f"torch.finfo({self._dtype(dtype)}).min / 2"
            if dtype and self._overflows_half(value, dtype):
                pick, end = ("max", "min") if value < 0 else ("min", "max")
                limit = f"torch.finfo({self._dtype(dtype)}).{end}"
                return f"{pick}({literals.constant(value)}, {limit})"
        return literals.constant(value)

    def _dtype(self, dtype: torch.dtype) -> str:
        followed = self.context.dtype(dtype)
        if not info(self.node).pinned or followed == str(dtype):
            return followed
        if dtype.itemsize == 2:  # float16 and bfloat16 promote each other to float32
            return f"torch.promote_types({followed}, {dtype})"
        return str(dtype)

    def _overflows_half(self, value: float, dtype: torch.dtype) -> bool:
        """Whether this is a mask's "infinity", such as -1e9, that `.half()` breaks."""
        name = op_name(self.node)
        masks = name in _FILLS or (value < 0 and name in ("mul", "add"))
        large = torch.finfo(torch.float16).max < abs(value) < torch.finfo(dtype).max
        return masks and large and self._dtype(dtype) != str(dtype)

    @staticmethod
    def _float_dtype(nodes: list[fx.Node]) -> torch.dtype | None:
        dtypes = (info(node).dtype for node in nodes if not info(node).host)
        return next((d for d in dtypes if d and d.is_floating_point), None)
