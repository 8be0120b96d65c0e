"""The constructor calls that build a module's members."""

import inspect
import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Member, Module, New, Repeat
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.ir.notes import Path, notes
from onnx2fx.reader.stored import Stored

_DICT_ATTRIBUTES = frozenset([*dir(nn.ModuleDict()), *dir(nn.ParameterDict())])


def contents(module: Module) -> tuple[list[New | Repeat], list[tuple[Path, New]]]:
    """A module's own items, and its assignments in the order of their first use."""
    assert module.forward
    order: dict[Path, int] = {}
    for path in (notes(node).path for node in all_nodes(module.forward)):
        for end in range(1, len(path) + 1):
            order.setdefault(path[:end], len(order))
    writer = _Writer(order)
    items = writer.items(module, ())
    writer.assign_named(module, ())
    return items, writer.assignments


def anchors(module: Module) -> dict[torch.dtype, Path]:
    """The nearest tensor of each dtype, among those that every instance has."""
    found: dict[torch.dtype, Path] = {}
    leaves = ((p, m) for p, m in module.walk() if not isinstance(m, Module))
    for path, leaf in sorted(
        leaves, key=lambda each: (len(".".join(each[0])), each[0])
    ):
        if found and any(name.isdigit() and name != "0" for name in path):
            continue
        if isinstance(leaf, Stored):
            found.setdefault(leaf.dtype, path)
        else:
            for slot, data in leaf.tensors.items():
                found.setdefault(data.dtype, (*path, slot))
    return found


@dataclass
class _Writer:
    order: dict[Path, int]
    assignments: list[tuple[Path, New]] = field(default_factory=list)

    def assign_named(self, module: Module, path: Path) -> None:
        for name in self._names(module, path):
            position = len(self.assignments)
            new = self._new(module.members[name], (*path, name))
            self.assignments.insert(position, ((*path, name), new))

    def items(self, module: Module, path: Path) -> list[New | Repeat]:
        """An Identity fills each index that was lost, so that the rest keep theirs."""
        made = [
            self._new(module.members[name], (*path, name))
            if name in module.members
            else New(nn.Identity)
            for name in map(str, range(max(module.indices, default=-1) + 1))
        ]
        kinds = Counter(new.target for new in made)
        items: list[New | Repeat] = []
        for new, run in itertools.groupby(made):
            count = len(list(run))
            # A short run among its own kind is a coincidence that others may lack.
            is_run = count > 3 or 1 < count == kinds[new.target]
            items += [Repeat(new, count)] if is_run else [new] * count
        return items

    def _names(self, module: Module, path: Path) -> list[str]:
        names = [name for name in module.members if not name.isdigit()]
        return sorted(
            names, key=lambda n: (self.order.get((*path, n), len(self.order)), n)
        )

    def _new(self, module: Member, path: Path) -> New:
        if isinstance(module, Stored):
            return _new_tensor(module)
        if isinstance(module, Layer):
            return _new_layer(module)
        if module.cls:
            return New(module.cls, (), tuple(module.sizes.items()))
        if (kind := container_class(module)) is nn.ModuleDict:
            names = self._names(module, path)
            entries = [(n, self._new(module.members[n], (*path, n))) for n in names]
            return New(nn.ModuleDict, (), tuple(entries))
        new = New(kind, (*self.items(module, path),))
        self.assign_named(module, path)
        return new


def container_class(module: Module) -> type[nn.Module]:
    """What holds the members of a module that has no class of its own."""
    tensors = any(isinstance(m, Stored) for m in module.members.values())
    if module.indices:
        kind = nn.ParameterList if tensors else nn.ModuleList
        return nn.Sequential if module.sequential else kind
    plain = tensors or _DICT_ATTRIBUTES & module.members.keys()
    return nn.Module if plain else nn.ModuleDict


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
