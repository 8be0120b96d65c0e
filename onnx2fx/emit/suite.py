"""The statements at one indentation, and the variables that they can see."""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import fx

from onnx2fx.emit import syntax, writer
from onnx2fx.emit.expressions import Expression, Renderer, render
from onnx2fx.emit.nesting import LINE_LENGTH, Statement
from onnx2fx.emit.variables import Variables
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Path, notes


@dataclass
class Suite:
    names: Mapping[Any, str]  # what the file calls each class and custom operator
    anchors: Mapping[torch.dtype, Path]
    model_dtype: torch.dtype | None
    variables: Variables
    # How often each statement has come out too long, in earlier attempts.
    overlong: Counter[fx.Node]
    indent: int = 2 * writer.INDENT
    body: list[ast.stmt] = field(default_factory=list)
    spelling: dict[fx.Node, ast.expr] = field(default_factory=dict)  # of what is stored
    pending: list[str] = field(default_factory=list)  # ONNX values, for the next line
    computes: dict[ast.stmt, tuple[str, ...]] = field(default_factory=dict)

    def indented(self, assignable: Iterable[str]) -> Suite:
        variables, indent = (
            self.variables.nested(assignable),
            self.indent + writer.INDENT,
        )
        return replace(self, variables=variables, indent=indent, body=[], pending=[])

    def emit(self, statement: ast.stmt, node: fx.Node | None = None) -> None:
        if node and self.indent + len(writer.head(statement)) > LINE_LENGTH:
            self.overlong[node] += 1
        self.body.append(statement)
        self.computes[statement] = (*self.computes.get(statement, ()), *self.pending)
        self.pending.clear()

    def operand(self, node: fx.Node) -> Expression:
        if node in self.spelling:
            return Expression(self.spelling[node])
        self.pending += notes(node).values
        return render(node, self)

    def argument(self, value: Any, user: fx.Node) -> ast.expr:
        return Renderer(user, self).value(value).tree

    def device(self) -> ast.expr:
        name, anchors = (
            next(self.variables.tensors(), None),
            iter(self.anchors.values()),
        )
        tensor = ast.Name(name) if name else syntax.attribute(next(anchors))
        return ast.Attribute(tensor, "device")

    def dtype(self, dtype: torch.dtype) -> ast.expr | None:
        if dtype == self.model_dtype:
            if name := next(self.variables.tensors(dtype), None):
                return ast.Attribute(ast.Name(name), "dtype")
            if path := self.anchors.get(dtype):
                return ast.Attribute(syntax.attribute(path), "dtype")
        return None

    def bind(self, nodes: list[fx.Node], name: str) -> str:
        self.spelling.update(dict.fromkeys(nodes, ast.Name(name)))
        return self.variables.bind(name, nodes[0])

    def name_targets(self, statement: Statement, keep: Iterable[str] = ()) -> list[str]:
        """Give each result a variable. It may be a dying one, unless that is kept."""
        variables, names = self.variables, []
        variables.release(set(statement.dying).difference(keep))
        twins = defaultdict[str | None, list[fx.Node]](list)
        for node, *_ in filter(None, statement.targets):
            if info(node).is_tensor and node not in variables.stems:
                twins[variables.suggest(node)].append(node)
        for role, nodes in twins.items():
            if nodes[1:]:
                variables.want_series(nodes, role)
        for target, lasting in zip(statement.targets, statement.lasting, strict=True):
            if not target:
                names.append("_")
                continue
            spared = self._spared(target[0]) - variables.live
            variables.live |= spared
            name = variables.choose(target[0], lasting, self._measured(target[0]))
            variables.release(spared)
            names.append(self.bind(target, name))
            self.pending += [value for node in target for value in notes(node).values]
        return names

    def _measured(self, node: fx.Node) -> str | None:
        """The variable whose size this is."""
        is_size = op_name(node) == "size"
        return variable(self.spelling.get(node.all_input_nodes[0])) if is_size else None

    def _spared(self, node: fx.Node) -> set[str]:
        """A float32 value mustn't overwrite the only sign of the model's dtype."""
        if not info(node).pinned or self.model_dtype in (None, *self.anchors):
            return set()
        holders = set(islice(self.variables.tensors(self.model_dtype), 2))
        return holders if len(holders) == 1 else set()

    def assign(self, names: list[str], values: list[ast.expr]) -> None:
        """Assign as if all at once: one by one while no other value reads the name."""
        pairs = zip(names, values, strict=True)
        left = {n: v for n, v in pairs if n not in ("_", variable(v))}
        reads = {name: syntax.names_in(value) - {name} for name, value in left.items()}
        readers = Counter(name for read in reads.values() for name in read)
        while name := next((name for name in left if not readers[name]), None):
            self.emit(ast.Assign([ast.Name(name)], left.pop(name)))
            readers.subtract(reads[name])
        if left:
            targets = ast.Tuple([ast.Name(name) for name in left])
            self.emit(ast.Assign([targets], ast.Tuple([*left.values()])))


def variable(tree: ast.expr | None) -> str | None:
    return tree.id if isinstance(tree, ast.Name) else None
