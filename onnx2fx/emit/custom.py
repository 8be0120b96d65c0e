"""Copies a custom operator's function into the file, with all that it names.

A name is followed to the value that it has now, so it doesn't matter how the user's
module came by it. A definition is renamed if the file has another use for its name.
"""

import ast
import builtins
import importlib
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from onnx2fx.emit import preamble, syntax, writer
from onnx2fx.emit.definitions import Definition, Unprintable
from onnx2fx.emit.helpers import Helpers, Import
from onnx2fx.errors import UnsupportedError
from onnx2fx.ir.identifiers import unique
from onnx2fx.ops.custom import CustomOp, register_op

_TAKEN = frozenset([*dir(builtins), "Model", "load", "self", "_"])
_ONLY = ", but the generated file imports only torch and the standard library"
# Where to look for a function that doesn't know its public home.
_HOMES = (
    "torch torch.nn torch.nn.functional torch.fft torch.linalg torch.special"
    " torch.autograd math operator typing collections.abc"
).split()


class CustomSources:
    """Adds to `helpers`, which must already hold the runtime's own."""

    def __init__(self, helpers: Helpers) -> None:
        self.helpers = helpers
        self.imports = {e.bound: e for e in (*preamble.IMPORTS, *helpers.imports)}
        self.names: dict[Any, str] = {}  # by a definition's id, or a constant's line

    def add(self, custom: CustomOp) -> str:
        """Returns what the file calls the function."""
        try:
            return self._define(custom.function)
        except Unprintable as error:
            raise UnsupportedError(
                f"the function for operator {custom.title!r} can't be printed: {error}"
            ) from error

    def _free(self, name: str) -> str:
        taken = _TAKEN, self.helpers.names, self.imports, self.names.values()
        # Python would mangle a name with two leading underscores inside a class.
        return unique(name.lstrip("_") or "op" if name[:2] == "__" else name, *taken)

    def _define(self, value: Any) -> str:
        if id(value) in self.names:
            return self.names[id(value)]
        definition = Definition.of(value)
        scope = definition.scope
        definition = definition.without_decorators(
            lambda each: _registers(_named_by(each, scope), value)
        )
        name = self.names[id(value)] = self._free(definition.name)
        for module in definition.imported_modules():
            if not _is_allowed(module):
                raise Unprintable(f"{definition.name} imports {module!r}{_ONLY}")
        renames = {}
        for used in definition.outer_names():
            try:
                renames[used] = self._resolve(used, scope)
            except Unprintable as error:
                raise Unprintable(
                    f"{definition.name} uses {used!r}: {error}"
                ) from error
        self.helpers.sources[name] = definition.renamed(name, renames)
        return name

    def _resolve(self, name: str, scope: Mapping[str, Any]) -> str:
        """What the file calls the value of `name`."""
        if name not in scope:
            if name in ("Tensor", "nn", "torch"):  # imported for annotations only
                self.helpers.imports.add(self.imports[name])
            elif not hasattr(builtins, name):
                raise Unprintable("it is not defined at the top level of the module")
            return name
        value = scope[name]
        if entry := _import_of(name, value):
            return self._import(name, value, entry)
        if inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value)):
            return self._define(value)
        text = writer.text(tree := _literal(value))
        if (name, text) not in self.names:
            self.names[name, text] = self._free(name)
            line = f"{self.names[name, text]} = {text}"
            self.helpers.sources[self.names[name, text]] = line
            used = syntax.names_in(tree)
            self.helpers.imports |= {e for e in preamble.IMPORTS if e.bound in used}
        return self.names[name, text]

    def _import(self, name: str, value: Any, entry: Import) -> str:
        known = self.imports.get(name)
        if known is None or _imported(known) is not value:
            bound = self._free(name)
            natural = entry.name or entry.module
            known = Import(
                entry.module, entry.name, None if bound == natural else bound
            )
            self.imports[bound] = known
        self.helpers.imports.add(known)
        return known.bound


def _is_allowed(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _imported(entry: Import) -> Any:
    module = entry.module if entry.name or entry.alias else entry.bound
    found = importlib.import_module(module)
    return getattr(found, entry.name) if entry.name else found


def _import_of(name: str, value: Any) -> Import | None:
    """How to import `value`, if it belongs to torch or the standard library."""
    if isinstance(value, ModuleType):
        if not _is_allowed(value.__name__):
            raise Unprintable(f"it is the module {value.__name__!r}{_ONLY}")
        return Import(value.__name__)
    if isinstance(value, int | float | str | bytes | tuple | None):
        return None
    home = getattr(value, "__module__", None) or ""
    for module in [*_HOMES, *[home] * _is_allowed(home)]:
        members = vars(importlib.import_module(module))
        for candidate in (name, getattr(value, "__name__", name)):
            if members.get(candidate) is value:
                return Import(module, candidate)
    return None


def _literal(value: Any) -> ast.expr:
    if type(value) in (tuple, list):
        return syntax.sequence(list(map(_literal, value)), value)
    if type(value) is dict:
        return ast.Dict([*map(_literal, value)], [*map(_literal, value.values())])
    if type(value) in (set, frozenset):
        items = [ast.Set(sorted(map(_literal, value), key=writer.text))] * bool(value)
        plain = value and type(value) is set
        return items[0] if plain else syntax.call(type(value).__name__, *items)
    if type(value) is bytes:
        return ast.Constant(value)
    if isinstance(value, torch.Tensor):
        raise Unprintable(
            "it is a tensor; create it inside the function, on an input's device"
        )
    if type(value) in (bool, int, float, str, type(None), torch.dtype):
        return syntax.constant(value)
    if callable(value) and _import_of("", value):
        try:
            return syntax.qualified(value)
        except ValueError:
            pass
    raise Unprintable(f"a value of type {type(value).__name__} has no literal form")


def _named_by(expression: ast.expr, scope: Mapping[str, Any]) -> Any:
    """The object that a decorator names or calls."""
    match expression:
        case ast.Call(func=function):
            return _named_by(function, scope)
        case ast.Attribute(value=owner, attr=attribute):
            return getattr(_named_by(owner, scope), attribute, None)
        case ast.Name(id=name):
            return scope.get(name)
    return None


def _registers(decorator: Any, decorated: Any) -> bool:
    """Whether a decorator only registers: it is ours, or returned its function."""
    if decorator is register_op:
        return True
    plain = inspect.isfunction(decorated) and not hasattr(decorated, "__wrapped__")
    module = getattr(decorator, "__module__", None) or ""
    return plain and not module.startswith("torch")
