"""The source text of a user's function or class."""

from __future__ import annotations

import ast
import contextlib
import inspect
import symtable
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any


class Unprintable(Exception):
    """Says why something can't be copied into the generated file."""


@dataclass(frozen=True)
class Definition:
    text: str
    scope: Mapping[str, Any]  # its globals and closure
    wrapped: bool  # the value is a wrapper around what `text` defines

    @classmethod
    def of(cls, value: Any) -> Definition:
        inner = inspect.unwrap(value)
        if inner.__name__ == "<lambda>":
            raise Unprintable("it is a lambda; write it with `def`")
        try:
            text = _dedented(inspect.getsource(inner))
        except (OSError, TypeError, SyntaxError) as error:
            reason = f"the source of {inner.__name__} can't be found; put it in a file"
            raise Unprintable(reason) from error
        if inspect.isclass(inner):
            return cls(text, vars(sys.modules[inner.__module__]), wrapped=False)
        scope = dict(inner.__globals__)
        cells = zip(inner.__code__.co_freevars, inner.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                scope[name] = cell.cell_contents
        return cls(text, scope, wrapped=inner is not value)

    @property
    def tree(self) -> ast.FunctionDef | ast.ClassDef:
        statement = ast.parse(self.text).body[0]
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            raise Unprintable("it is not a plain `def` or `class`")
        return statement

    @property
    def name(self) -> str:
        return self.tree.name

    def without_decorators(self, unwanted: Callable[[ast.expr], bool]) -> Definition:
        tree, gone = self.tree, set[int]()
        for decorator in filter(unwanted, tree.decorator_list):
            gone.update(range(decorator.lineno - 1, decorator.end_lineno or 0))
        lines = enumerate(self.text.split("\n"))
        text = "\n".join(line for number, line in lines if number not in gone)
        result = replace(self, text=text.strip("\n"))
        if self.wrapped and not result.tree.decorator_list:
            raise Unprintable(f"{self.name} is wrapped by a call; use a decorator")
        return result

    def imported_modules(self) -> Iterator[str]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield "." * node.level + (node.module or "")

    def outer_names(self) -> list[str]:
        """The names that it reads from its module or an enclosing function."""
        try:
            symbols = list(self._symbols())
        except SyntaxError as error:  # `nonlocal` of a name outside the text
            raise Unprintable(f"{self.name} changes a variable outside it") from error
        if any(isinstance(node, ast.Global) for node in ast.walk(self.tree)):
            raise Unprintable(f"{self.name} changes a variable outside it")
        read = {s.get_name() for s in symbols if s.is_global() and s.is_referenced()}
        return sorted(read - {"__class__"})

    def renamed(self, name: str, renames: Mapping[str, str]) -> str:
        """The text, defining `name` and with the outer names replaced."""
        changes = {old: new for old, new in renames.items() if old != new}
        local = {s.get_name() for s in self._symbols() if not s.is_global()}
        for old, new in changes.items():
            if clash := local & {old, new}:
                raise Unprintable(
                    f"{old!r} must be called {new!r} in the file, but {self.name} has"
                    f" a variable {clash.pop()!r}; rename one of them"
                )
        tree, lines = self.tree, self.text.encode().split(b"\n")
        uses = [
            n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in changes
        ]
        for use in sorted(uses, key=lambda n: -n.col_offset):
            line, new = lines[use.lineno - 1], changes[use.id]
            before, after = line[: use.col_offset], line[use.end_col_offset :]
            lines[use.lineno - 1] = before + new.encode() + after
        word, rest = lines[tree.lineno - 1].split(None, 1)
        rest = rest.replace(tree.name.encode(), name.encode(), 1)
        lines[tree.lineno - 1] = word + b" " + rest
        return b"\n".join(lines).decode()

    def _symbols(self) -> Iterator[symtable.Symbol]:
        tables = [symtable.symtable(self.text, "custom", "exec")]
        while tables:
            table = tables.pop()
            tables += table.get_children()
            yield from table.get_symbols()


def _dedented(text: str) -> str:
    """Moves a nested definition to the margin, but not the contents of its strings."""
    margin = text[: len(text) - len(text.lstrip())]
    if not margin:
        return text
    nodes = list(ast.walk(ast.parse(f"if True:\n{text}")))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fixed = {
        number - 1
        for node in nodes
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings
        for number in range(node.lineno + 1, (node.end_lineno or 0) + 1)
    }
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(x if n in fixed else x.removeprefix(margin) for n, x in lines)
