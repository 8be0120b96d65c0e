"""A class's `__init__`."""

import inspect
from typing import Any

from torch import nn

from onnx2fx.codegen import literals
from onnx2fx.codegen.expressions import size_text
from onnx2fx.structure import tree
from onnx2fx.structure.layout import ClassDef, New, Parameter, Repeat, Size

_REQUIRED = inspect.Parameter.empty


def constructor(owner: ClassDef) -> list[str]:
    """The method's lines; none if it would only call its base's."""
    if not (owner.members or owner.items or owner.parameters):
        return []
    signature = "".join(f", {_declaration(p)}" for p in owner.parameters)
    body = [f"super().__init__({_items(owner.items) if owner.items else ''})"]
    body += [f"self.{p.name} = {p.name}" for p in owner.parameters if p.kept]
    body += [
        f"{literals.attribute(path)} = {_text(new)}" for path, new in owner.members
    ]
    return [
        f"    def __init__(self{signature}) -> None:",
        *(f"        {line}" for line in body),
        "",
    ]


def _declaration(parameter: Parameter) -> str:
    default = "" if parameter.default is None else f" = {parameter.default}"
    return f"{parameter.name}: {parameter.annotation}{default}"


def _text(value: Any) -> str:
    match value:
        case New(nn.ModuleList | nn.ParameterList as target, items):
            return f"{literals.qualified(target)}({_items(list(items))})"
        case New(nn.ModuleDict | nn.ParameterDict as target, _, entries):
            pairs = ", ".join(f'"{name}": {_text(item)}' for name, item in entries)
            return f"{literals.qualified(target)}({{{pairs}}})"
        case New():
            return _call(value)
        case Repeat(item, count):
            return f"*({_text(item)} for _ in range({_text(count)}))"
        case Size():
            return size_text(value).text
        case tuple() | list():
            return literals.sequence(list(map(_text, value)), value)
    return literals.constant(value)


def _items(items: list[New | Repeat]) -> str:
    if len(items) == 1 and isinstance(items[0], Repeat):
        return _text(items[0])[2:-1]
    return _text(items)


def _call(new: New) -> str:
    """Required arguments go by position, others by name, and defaults not at all."""
    if isinstance(new.target, ClassDef):
        name = new.target.name
        defaults = {
            p.name: _REQUIRED if p.default is None else p.default
            for p in new.target.parameters
        }
    else:
        name = literals.qualified(new.target)
        defaults = (
            tree.defaults(new.target)
            if new.kwargs and isinstance(new.target, type)
            else {}
        )
    texts = list(map(_text, new.args))
    given = dict(new.kwargs)
    for key, default in defaults.items():
        if key in given and default is _REQUIRED:
            texts.append(_text(given.pop(key)))
    order = {key: index for index, key in enumerate(defaults)}
    for key in sorted(given, key=lambda key: order.get(key, len(order))):
        if given[key] != defaults.get(key, _REQUIRED):
            texts.append(f"{key}={_text(given[key])}")
    return f"{name}({', '.join(texts)})"
