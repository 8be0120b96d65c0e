"""The module tree, and the constructor calls that build it."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from onnx2fx.graph.layer import Layer
from onnx2fx.graph.nodes import all_nodes
from onnx2fx.graph.notes import notes
from onnx2fx.reader.stored import Stored
from onnx2fx.structure.layout import Member, New, Path, Repeat
from onnx2fx.structure.outline import Block

_DICT_ATTRIBUTES = frozenset([*dir(nn.ModuleDict()), *dir(nn.ParameterDict())])


@dataclass(eq=False)
class Tree:
    """A member, a module with a `forward`, or a mere container."""

    children: dict[str, Tree] = field(default_factory=dict)
    member: Member | None = None
    calls: list[Block] = field(default_factory=list)  # all print alike
    sequential: bool = False
    new: New | None = None  # for a module with a `forward`, once it has its class

    @classmethod
    def of(cls, members: Mapping[Path, Member], root: Block) -> Tree:
        tree = cls()
        for path, member in members.items():
            tree.at(path).member = member
        for block in root.walk():
            tree.at(block.path).calls.append(block)
        return tree

    def at(self, path: Path) -> Tree:
        tree = self
        for name in path:
            tree = tree.children.get(name) or tree.children.setdefault(name, Tree())
        return tree

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.walk((*path, name))

    @property
    def indices(self) -> list[int]:
        return sorted(int(name) for name in self.children if name.isdigit())

    def contents(self) -> tuple[list[New | Repeat], list[tuple[Path, New]]]:
        """A class's own items, and its assignments in the order of their first use."""
        nodes = all_nodes(self.calls[0].graph)
        order: dict[Path, int] = {}
        for path in (notes(node).path for node in nodes):
            for end in range(1, len(path) + 1):
                order.setdefault(path[:end], len(order))
        writer = _Writer(order)
        items = writer.items(self, ())
        writer.assign_named(self, ())
        return items, writer.assignments

    def anchors(self) -> dict[torch.dtype, Path]:
        """The nearest tensor of each dtype, among those that every instance has."""
        found: dict[torch.dtype, Path] = {}
        for path, tree in sorted(
            self.walk(), key=lambda each: (len(".".join(each[0])), each[0])
        ):
            if any(name.isdigit() and name != "0" for name in path) and found:
                continue
            if isinstance(tree.member, Stored):
                found.setdefault(tree.member.dtype, path)
            elif tree.member:
                for slot, data in tree.member.tensors.items():
                    found.setdefault(data.dtype, (*path, slot))
        return found


@dataclass
class _Writer:
    order: dict[Path, int]
    assignments: list[tuple[Path, New]] = field(default_factory=list)

    def assign_named(self, tree: Tree, path: Path) -> None:
        for name in self._names(tree, path):
            position = len(self.assignments)
            new = self._new(tree.children[name], (*path, name))
            self.assignments.insert(position, ((*path, name), new))

    def items(self, tree: Tree, path: Path) -> list[New | Repeat]:
        """An Identity fills each index that was lost, so that the rest keep theirs."""
        made = [
            self._new(tree.children[name], (*path, name))
            if name in tree.children
            else New(nn.Identity)
            for name in map(str, range(max(tree.indices, default=-1) + 1))
        ]
        kinds = Counter(new.target for new in made)
        items: list[New | Repeat] = []
        for new, run in itertools.groupby(made):
            count = len(list(run))
            # A short run among its own kind is a coincidence that others may lack.
            is_run = count > 3 or 1 < count == kinds[new.target]
            items += [Repeat(new, count)] if is_run else [new] * count
        return items

    def _names(self, tree: Tree, path: Path) -> list[str]:
        names = [name for name in tree.children if not name.isdigit()]
        return sorted(
            names, key=lambda n: (self.order.get((*path, n), len(self.order)), n)
        )

    def _new(self, tree: Tree, path: Path) -> New:
        if tree.new:
            return tree.new
        if isinstance(tree.member, Stored):
            return _new_tensor(tree.member)
        if tree.member:
            return _new_layer(tree.member)
        tensors = [
            c.member for c in tree.children.values() if isinstance(c.member, Stored)
        ]
        if tree.indices:
            kind = nn.ParameterList if tensors else nn.ModuleList
            new = New(
                nn.Sequential if tree.sequential else kind, (*self.items(tree, path),)
            )
        elif tensors or _DICT_ATTRIBUTES & tree.children.keys():
            new = New(nn.Module)
        else:
            names = self._names(tree, path)
            entries = [(n, self._new(tree.children[n], (*path, n))) for n in names]
            return New(nn.ModuleDict, (), tuple(entries))
        self.assign_named(tree, path)
        return new


def _new_tensor(data: Stored) -> New:
    dtype = () if data.dtype == torch.float32 else (("dtype", data.dtype),)
    zeros = New(torch.zeros, data.shape or ((),), dtype)
    return New(nn.Parameter if data.learned else nn.Buffer, (zeros,))


def _new_layer(layer: Layer) -> New:
    """With every setting spelled out, so that `stride=2` and no stride can compare."""
    cls: type = layer.cls
    arguments = {
        name: default
        for name, default in defaults(cls).items()
        if name in layer.arguments or isinstance(default, int | float)
    }
    for name, value in layer.arguments.items():
        arguments[name] = tuple(value) if isinstance(value, list) else value
    return New(layer.cls, (), tuple(arguments.items()))


@cache
def defaults(cls: type) -> dict[str, Any]:
    """Each constructor parameter's default, or `inspect.Parameter.empty`."""
    # The recurrent layers hide their signature behind `*args`.
    source = nn.RNNBase if issubclass(cls, nn.RNNBase) else cls
    parameters = inspect.signature(source).parameters
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if name != "proj_size"
    }
