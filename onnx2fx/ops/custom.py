"""Operators that a user defines with an ordinary torch function."""

import inspect
import itertools
import keyword
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import onnx

from onnx2fx.errors import UnsupportedError, UsageError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import as_tensor
from onnx2fx.ir.custom_inference import probe
from onnx2fx.ir.info import Info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.types import to_info
from onnx2fx.ir.values import Tensor, Value, call, constant
from onnx2fx.ops import registry
from onnx2fx.reader.model import Graph, Node
from onnx2fx.reader.stored import Stored

Function = TypeVar("Function", bound=Callable[..., Any])
_NUMBERS = itertools.count()


def register_op(
    name: str, domain: str = "", since: int = 1
) -> Callable[[Function], Function]:
    """Convert the operator `name` of `domain`, from opset `since`, with a function.

    The function takes the inputs by position and the attributes by keyword. It is
    printed into the generated file, and wins over a built-in operator of that name.
    """
    if not (isinstance(name, str) and isinstance(domain, str) and type(since) is int):
        raise UsageError(
            'register_op takes a name, a domain and a version: @register_op("Frob",'
            ' domain="acme", since=1)'
        )
    domain = "" if domain == "ai.onnx" else domain
    if (domain, name) == ("", "Constant"):
        raise UsageError("Constant nodes are read as weights, and can't be overridden")

    def register(function: Function) -> Function:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise UsageError(f"operator {name!r} needs a function written with `def`")
        custom = CustomOp(function, f"{domain}.{name}" if domain else name)
        lowering = registry.Lowering(custom.lower, since, fold=False, custom=custom)
        kept = [x for x in registry.CUSTOM.get((domain, name), []) if x.since != since]
        registry.CUSTOM[domain, name] = sorted(
            [lowering, *kept], key=lambda x: -x.since
        )
        return function

    return register


@dataclass(eq=False)
class CustomOp:
    """A node's target. Its name is unique, so that no rule takes it for another."""

    function: Callable[..., Any]
    title: str
    __name__: str = field(default_factory=lambda: f"custom_{next(_NUMBERS)}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def lower(self, node: Node, inputs: Sequence[Value | None]) -> list[Tensor]:
        args = [None if value is None else as_tensor(value) for value in inputs]
        while args and args[-1] is None:
            args.pop()
        kwargs = {n: _attribute(n, value) for n, value in node.attributes.items()}
        signature = inspect.signature(self.function)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            where = f"{self.function.__name__}{signature}"
            raise UsageError(f"it doesn't fit {where}: {error}") from error
        args, kwargs = _skipping_omitted(signature, args, kwargs)
        result = call(self, *args, **kwargs)
        # Nothing says that the function is pure, so its calls are never merged.
        notes(result.node).random = True
        count = max((i + 1 for i, name in enumerate(node.outputs) if name), default=1)
        known = probe(self.function, result.node, several=len(node.outputs) > 1)
        if known is None:
            known = Info(parts=(Info(),) * count) if len(node.outputs) > 1 else Info()
        parts = [known] if known.parts is None else list(known.parts)
        if len(parts) < count:
            name = self.function.__name__
            raise UsageError(f"it has {count} outputs, but {name} returns {len(parts)}")
        for index, name in enumerate(node.outputs[:count]):
            if parts[index].host or parts[index].parts is not None:
                raise UsageError(f"its function returns no tensor for output {index}")
            parts[index] = _with_declared(parts[index], node, name)
        if known.parts is None:
            notes(result.node).type = parts[0]
            return [result]
        notes(result.node).type = Info(parts=tuple(parts))
        return result.unpack(count)


def _skipping_omitted(
    signature: inspect.Signature, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """Let an omitted input take its default, by naming the inputs after it."""
    parameters = list(signature.parameters.values())[: len(args)]
    if any(each.kind is not each.POSITIONAL_OR_KEYWORD for each in parameters):
        return args, kwargs
    for index, each in enumerate(parameters):
        if args[index] is None and each.default is not each.empty:
            rest = zip(parameters[index:], args[index:], strict=True)
            named = {later.name: value for later, value in rest if value is not None}
            return args[:index], {**named, **kwargs}
    return args, kwargs


def _attribute(name: str, value: Any) -> Any:
    if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
        raise UnsupportedError(f"attribute {name!r} can't be a Python keyword argument")
    if isinstance(value, tuple):
        return tuple(_attribute(name, item) for item in value)
    if isinstance(value, Graph | onnx.TypeProto):
        raise UnsupportedError(
            f"a custom operator can't take {name!r}, a graph or type"
        )
    return constant(value) if isinstance(value, Stored) else value


def _with_declared(known: Info, node: Node, output: str) -> Info:
    """Fall back on the dtype in the file. The shapes there can be stale."""
    if output not in node.declared:
        return known
    declared = to_info(node.declared[output], lambda _: dims.fresh())
    if known.dtype is None:
        return replace(declared, shape=None)
    if declared.dtype not in (None, known.dtype):
        active().warnings.append(
            f"the function for {node} returns {known.dtype}, but the model declares"
            f" {declared.dtype}"
        )
        return known
    return replace(known, narrow=declared.narrow)
