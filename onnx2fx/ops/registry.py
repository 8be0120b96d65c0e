"""The table of lowerings. A lowering's signature is the operator's schema.

Inputs are positional, and their annotations say what kind of value they want:
`Tensor`, `Value` (as it is) or one of the aliases in `graph.coerce`. Attributes are
passed by name, so one that later became an input fills the same parameter. A keyword
`node` receives the ONNX node. A lowering returns one value per output, or
`NotImplemented` to use the operator's function body from the ONNX standard.
"""

from __future__ import annotations

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.coerce import Coercion, as_tensor
from onnx2fx.ir.values import Tensor, Value
from onnx2fx.reader.model import Graph, Node

NEWEST_OPSET = 29  # the lowerings were written against the standard up to here

Function = TypeVar("Function", bound=Callable[..., Any])
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it lowers its nodes into the active builder."""

    graph: Graph
    lower: Callable[[Sequence[Value]], list[Value]]

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.lower(inputs)


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    since: int
    fold: bool = True
    random: bool = False
    custom: Any = None  # a user's `CustomOp`; then `function` takes the node and inputs

    @cached_property
    def parameters(self) -> dict[str, _Parameter]:
        return dict(inspect.signature(self.function).parameters)

    @cached_property
    def inputs(self) -> list[tuple[_Parameter, Coercion]]:
        hints = typing.get_type_hints(self.function, include_extras=True)
        return [
            (parameter, _coercion(hints.get(name, Tensor)))
            for name, parameter in self.parameters.items()
            if parameter.kind not in (_Parameter.KEYWORD_ONLY, _Parameter.VAR_KEYWORD)
        ]

    @cached_property
    def optional(self) -> set[str]:
        """Inputs annotated `| None`: one before a required input has no default."""
        hints = typing.get_type_hints(self.function)
        return {n for n, hint in hints.items() if type(None) in typing.get_args(hint)}

    @cached_property
    def numeric(self) -> set[str]:
        """Attributes of numbers. Outside the standard, no schema checks their type."""
        hints = typing.get_type_hints(self.function)
        kinds = (int, float, int | None, float | None, Sequence[int], Sequence[float])
        return {name for name, hint in hints.items() if hint in kinds}

    def __call__(
        self, node: Node, inputs: Sequence[Value | None], attributes: dict[str, Any]
    ) -> Any:
        keywords = dict(attributes)
        keywords.pop("consumed_inputs", None)  # a memory hint of opset 1
        self._check_attributes(keywords)
        if "node" in self.parameters:
            keywords["node"] = node
        arguments, given = [], iter(inputs)
        for parameter, coerce in self.inputs:
            if parameter.kind is _Parameter.VAR_POSITIONAL:
                arguments += [None if v is None else coerce(v) for v in given]
            elif (value := next(given, None)) is not None:
                arguments.append(coerce(value))
            elif parameter.name in keywords or parameter.default is not parameter.empty:
                arguments.append(keywords.pop(parameter.name, parameter.default))
            elif parameter.name in self.optional:
                arguments.append(None)
            else:
                raise InvalidModelError(f"input {parameter.name!r} is missing")
            if parameter.name in keywords:
                raise InvalidModelError(
                    f"{parameter.name!r} is an input, so it can't also be an attribute"
                )
        if any(value is not None for value in given):
            raise InvalidModelError(f"{len(inputs)} inputs are too many")
        return self.function(*arguments, **keywords)

    def _check_attributes(self, attributes: dict[str, Any]) -> None:
        kinds = [parameter.kind for parameter in self.parameters.values()]
        unknown = sorted(attributes.keys() - (self.parameters.keys() - {"node"}))
        if unknown and _Parameter.VAR_KEYWORD not in kinds:
            raise UnsupportedError(f"attribute {unknown[0]!r} is not supported")
        for name in self.numeric & attributes.keys():
            value = attributes[name]
            items = value if isinstance(value, tuple) else (value,)
            if not all(isinstance(item, int | float) for item in items):
                raise InvalidModelError(f"attribute {name!r} must hold numbers")
        for name, parameter in self.parameters.items():
            required = parameter.default is parameter.empty and name != "node"
            is_attribute = parameter.kind is _Parameter.KEYWORD_ONLY
            if required and is_attribute and name not in attributes:
                raise InvalidModelError(f"attribute {name!r} is missing")


LOWERINGS: defaultdict[tuple[str, str], list[Lowering]] = defaultdict(list)
CUSTOM: dict[tuple[str, str], list[Lowering]] = {}
HOST_LOWERINGS: dict[str, Lowering] = {}


def op(
    *names: str,
    since: int = 1,
    domain: str = "",
    fold: bool = True,
    random: bool = False,
) -> Callable[[Function], Function]:
    """Register a lowering for opsets from `since` up to the next registered one.

    With `fold=False`, the op stays in the graph even if all its inputs are constants.
    """

    def register(function: Function) -> Function:
        for name in names:
            versions = LOWERINGS[domain, name]
            versions.insert(0, Lowering(function, since, fold and not random, random))
            versions.sort(key=lambda lowering: -lowering.since)
        return function

    return register


def host_op(*names: str) -> Callable[[Function], Function]:
    """Register a lowering to Python numbers, tried first if all inputs are `Host`."""

    def register(function: Function) -> Function:
        HOST_LOWERINGS.update(dict.fromkeys(names, Lowering(function, since=1)))
        return function

    return register


def find(node: Node) -> Lowering | None:
    """The newest lowering at or below the node's opset. A user's come first."""
    key = node.domain, node.op
    versions = CUSTOM.get(key, []) + LOWERINGS.get(key, [])
    return next((each for each in versions if each.since <= node.opset), None)


def _coercion(hint: Any) -> Coercion:
    options = [a for a in typing.get_args(hint) if a is not type(None)]
    if typing.get_origin(hint) is not typing.Annotated and len(options) == 1:
        hint = options[0]
    if typing.get_origin(hint) is typing.Annotated:
        coercion: Coercion = hint.__metadata__[0]
        return coercion
    return as_tensor if hint is Tensor else lambda value: value
