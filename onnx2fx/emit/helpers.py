"""Copies the runtime helpers that a model uses into its file."""

import ast
import inspect
import symtable
import sys
from dataclasses import dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import TypeGuard


@dataclass(frozen=True)
class Import:
    module: str
    name: str | None = None  # for `from module import name`
    alias: str | None = None

    @property
    def bound(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]


class Helpers:
    """The definitions and imports that some functions and classes need, each once."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}  # each after those it names
        self.imports: set[Import] = set()
        self._seen: set[tuple[ModuleType, str]] = set()

    @property
    def names(self) -> set[str]:
        return {*self.sources, *(entry.bound for entry in self.imports)}

    def add(self, helper: FunctionType | type) -> None:
        self._add(sys.modules[helper.__module__], helper.__name__)

    def add_constant(self, module: ModuleType, name: str) -> None:
        self._add(module, name)

    def _add(self, module: ModuleType, name: str) -> None:
        if (module, name) in self._seen:
            return
        self._seen.add((module, name))
        match _top_level(module).get(name):
            case Import(source, str(original)) if source.startswith("onnx2fx."):
                self._add(sys.modules[source], original)
            case Import() as entry:
                self.imports.add(entry)
            case (source, names):
                for used in names:
                    self._add(module, used)
                if self.sources.setdefault(name, source) != source:
                    raise ValueError(f"two helpers are called {name!r}")


def is_helper(target: object) -> TypeGuard[FunctionType | type]:
    return isinstance(target, FunctionType | type) and target.__module__.startswith(
        "onnx2fx.runtime."
    )


@cache
def _top_level(module: ModuleType) -> dict[str, Import | tuple[str, list[str]]]:
    """Each global's import, or its source and the names that this reads."""
    text = inspect.getsource(module)
    # What our own type checker needs says nothing to a reader.
    lines = [line.partition("  # type: ignore")[0] for line in text.splitlines()]
    found: dict[str, Import | tuple[str, list[str]]] = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Import(names=aliases):
                entries = [Import(a.name, None, a.asname) for a in aliases]
                found.update((entry.bound, entry) for entry in entries)
            case ast.ImportFrom(module=str(source), names=aliases):
                entries = [Import(source, a.name, a.asname) for a in aliases]
                found.update((entry.bound, entry) for entry in entries)
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                decorators = getattr(statement, "decorator_list", [])
                first = min(each.lineno for each in (statement, *decorators))
                source = "\n".join(lines[first - 1 : statement.end_lineno])
                found[name] = source, _globals_read(source)
    return found


def _globals_read(source: str) -> list[str]:
    """Asks the compiler, so that a local named like a helper doesn't pull it in."""
    names, tables = set(), [symtable.symtable(source, "helper", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        symbols = table.get_symbols()
        names |= {s.get_name() for s in symbols if s.is_global() and s.is_referenced()}
    return sorted(names)
