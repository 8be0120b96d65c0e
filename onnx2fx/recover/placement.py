"""Gives each layer and each tensor its attribute path."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.identifiers import in_series, unique
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, layer, placeholders, stored
from onnx2fx.ir.notes import Path, Scope, notes
from onnx2fx.ir.program import Program, Record
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.member_names import layer_roles, tensor_role
from onnx2fx.recover.paths import (
    atom,
    attribute_path,
    common_prefix,
    innermost,
    original_path,
)

Leaf = Layer | Stored


class PathTable:
    """Where each layer and tensor lives. No one's path lies inside another's."""

    def __init__(self) -> None:
        self.members: dict[Path, Leaf] = {}
        self.paths: dict[Leaf, Path] = {}  # also has the tensors inside layers
        self.modules: set[Path] = {()}

    def copy(self) -> "PathTable":
        other = PathTable()
        other.members, other.paths = dict(self.members), dict(self.paths)
        other.modules = set(self.modules)
        return other

    def __contains__(self, path: Path) -> bool:
        """Whether a module has this path, or a member has it or lies around it."""
        ends = range(len(path) + 1)
        return path in self.modules or any(path[:end] in self.members for end in ends)

    def may_hold(self, module: Path) -> bool:
        return module in self.modules or module not in self

    def add_modules(self, paths: Iterable[Path]) -> None:
        self.modules.update(p[:end] for p in paths for end in range(len(p) + 1))

    def claim(self, member: Leaf, path: Path) -> None:
        self.members[path], self.paths[member] = member, path
        self.add_modules([path[:-1]])
        if isinstance(member, Layer):
            self.paths.update((data, (*path, s)) for s, data in member.tensors.items())

    def name_by_use(
        self,
        uses: Iterable[tuple[Leaf, fx.Node, Scope]],
        name_for: Callable[[Any, fx.Node], str],
    ) -> None:
        """A member with no path joins the innermost module that has all its users."""
        users: defaultdict[Leaf, dict[fx.Node, Scope]] = defaultdict(dict)
        for member, node, scope in uses:
            if member not in self.paths:
                users[member][node] = scope
        wanted = {
            member: (innermost(common_prefix(by.values())), name_for(member, first))
            for member, by in users.items()
            for first in islice(by, 1)
        }
        counts, numbers = Counter(wanted.values()), Counter[tuple[Path, str]]()
        for member, (module, name) in wanted.items():
            numbers[module, name] += 1
            if counts[module, name] > 1:
                name = in_series(name, numbers[module, name])
            while not self.may_hold(module):
                module = module[:-1]
            self.claim(member, (*module, unique(name, _Names(self, module))))


class _Names:
    """The names that are taken in one module."""

    def __init__(self, table: PathTable, module: Path) -> None:
        self.table, self.module = table, module

    def __contains__(self, name: object) -> bool:
        return (*self.module, str(name)) in self.table


def place_layers(program: Program, flat: bool) -> PathTable:
    """Everything with an original path keeps it; other layers join their callers."""
    nodes, table = list(all_nodes(program.graph)), PathTable()
    known = _original_paths(nodes)
    if flat:
        for node in nodes:
            notes(node).scope = ()
        for member, path in known.items():
            known[member] = (atom("_".join(("item", *path)[not path[0].isdigit() :])),)
    elif program.record is Record.NONE:
        for data in _strays(nodes):
            known.pop(data, None)
    modules = {(), *(level for node in nodes for level in notes(node).scope)}
    for member, path in known.items():
        if isinstance(member, Stored):
            # Only a ParameterList can hold a tensor under an index.
            if path[-1].isdigit() and (path[:-1] in modules or not member.learned):
                path = (*path[:-1], f"item_{path[-1]}")
            if path in modules:
                continue
        if path not in table:
            table.claim(member, path)
    calls = {n: called for n in nodes if (called := layer(n))}
    unnamed = [node for node, called in calls.items() if called not in table.paths]
    names = layer_roles(program.graph, unnamed) if unnamed else {}
    uses = ((calls[node], node, notes(node).scope) for node in unnamed)
    table.name_by_use(uses, lambda _, node: names[node])
    return table


def _strays(nodes: list[fx.Node]) -> Iterator[Stored]:
    """Tensors of a list's items whose names, such as `const_a`, tell of no module."""
    for node in nodes:
        if any(name.isdigit() for name in innermost(notes(node).scope)):
            tensors = filter(None, map(stored, node.all_input_nodes))
            yield from (data for data in tensors if not attribute_path(data))


def _original_paths(nodes: list[fx.Node]) -> dict[Leaf, Path]:
    layers = list(filter(None, map(layer, nodes)))
    inside = {data for each in layers for data in each.tensors.values()}
    tensors = (data for data in map(stored, nodes) if data and data not in inside)
    known: dict[Leaf, Path] = {each: each.original_path for each in layers}
    known.update((data, original_path(data) or ()) for data in tensors)
    return {member: path for member, path in known.items() if path}


def place_tensors(
    graph: fx.Graph, scopes: Mapping[fx.Node, Scope], table: PathTable
) -> None:
    uses = (
        (data, user, scopes[user])
        for node in all_nodes(graph)
        if (data := stored(node)) and (user := next(iter(node.users)))
    )
    table.name_by_use(uses, tensor_role)
    has_tensor = any(isinstance(member, Stored) for member in table.paths)
    if not has_tensor and not any(info(n).is_tensor for n in placeholders(graph)):
        # With no tensor at all, nothing would say which device the model is on.
        anchor = Stored.of(torch.zeros(0, dtype=torch.uint8, device="cpu"))
        table.claim(anchor, (unique("device_anchor", _Names(table, ())),))
