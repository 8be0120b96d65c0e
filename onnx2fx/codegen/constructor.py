"""A class's `__init__`."""

import inspect
from typing import Any

from torch import nn

from onnx2fx.codegen import literals
from onnx2fx.structure import tree
from onnx2fx.structure.layout import ClassDef, New, Parameter, Repeat, Size

_REQUIRED = inspect.Parameter.empty
_SHORT = 30  # two items this short read better written out than as a loop


def constructor(owner: ClassDef) -> list[str]:
    """The method's lines; none if it would only call its base's."""
    if not (owner.members or owner.items or owner.parameters):
        return []
    signature = "".join(f", {_declaration(p)}" for p in owner.parameters)
    items = _items(owner.items) if owner.items else ""
    if owner.sequential:
        items = ", ".join(map(_text, owner.items))
    body = [f"super().__init__({items})"]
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
        case Repeat(item, 2) if len(text := _text(item)) < _SHORT:
            return f"{text}, {text}"
        case Repeat(item, count):
            return f"*({_text(item)} for _ in range({_text(count)}))"
        case Size():
            return _size(value)
        case tuple() | list():
            return literals.sequence(list(map(_text, value)), value)
    return literals.constant(value)


def _items(items: list[New | Repeat]) -> str:
    if len(items) == 1 and isinstance(items[0], Repeat):
        return f"{_text(items[0].item)} for _ in range({_text(items[0].count)})"
    return _text(items)


def _size(size: Size) -> str:
    times = f"{size.times} * " if size.times != 1 else ""
    return times + size.parameter.name + (f" // {size.over}" if size.over != 1 else "")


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
