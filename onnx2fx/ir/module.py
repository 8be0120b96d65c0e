"""The module tree, and the classes whose constructors build it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.formulas import Formula, Named
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.notes import Path
from onnx2fx.reader.stored import Stored


@dataclass(eq=False)
class Module:
    """One instance. It is a mere container if it has no `forward`."""

    path: Path = ()
    forward: fx.Graph | None = None  # shared by all instances, once they have a class
    members: dict[str, Member] = field(default_factory=dict)
    sequential: bool = False  # it only runs its numbered members in turn
    calls: list[Invocation] = field(default_factory=list)
    cls: ModuleClass | None = None
    sizes: dict[str, Any] = field(default_factory=dict)  # its constructor's arguments
    # The sizes and flags that `forward` reads.
    constants: dict[str, int] = field(default_factory=dict)
    # For each member that only some instances have: its flag, and the member or one
    # like it. The other instances have an Identity.
    optional: dict[str, tuple[str, Member]] = field(default_factory=dict)
    length: Named | None = None  # its number of items, if that is a keyword
    starts: Mapping[Stored, New] = field(default_factory=dict)  # the program's

    def at(self, path: Path) -> Module:
        """The submodule, which is added if it is missing."""
        module = self
        for name in path:
            found = module.members.get(name) or Module((*module.path, name))
            assert isinstance(found, Module)
            module.members[name] = module = found
        return module

    def find(self, path: Path) -> Member | None:
        found: Member | None = self
        for name in path:
            if isinstance(found, Layer):
                return found.tensors.get(name)
            found = found.members.get(name) if isinstance(found, Module) else None
        return found

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Member]]:
        """This module and all that is below it, each before its own members."""
        yield path, self
        for name, member in self.members.items():
            if isinstance(member, Module):
                yield from member.walk((*path, name))
            else:
                yield (*path, name), member

    def modules(self) -> Iterator[tuple[Path, Module]]:
        return ((path, m) for path, m in self.walk() if isinstance(m, Module))

    def tensors(self) -> Iterator[tuple[Path, Stored]]:
        """Its state dict."""
        for path, member in self.walk():
            if isinstance(member, Stored):
                yield path, member
            elif isinstance(member, Layer):
                yield from (((*path, s), data) for s, data in member.tensors.items())

    @property
    def indices(self) -> list[int]:
        return sorted(int(name) for name in self.members if name.isdigit())

    @property
    def item_names(self) -> list[str]:
        """Its members in order, if all are numbered: `0`, `1` or `unit1`, `unit2`."""
        stem = next(iter(self.members), "").rstrip("0123456789")
        first = int(f"{stem}0" not in self.members) if stem else 0
        names = [f"{stem}{first + number}" for number in range(len(self.members))]
        return names if self.members.keys() == set(names) else []


Member = Module | Layer | Stored


@dataclass
class Invocation:
    """The part of the flat graph that one call stood for: evidence for names."""

    steps: list[fx.Node]
    inputs: list[fx.Node]
    outputs: list[fx.Node]


@dataclass(eq=False)
class ModuleClass:
    instances: list[Module]
    parameters: list[Parameter]
    items: list[New | Repeat]  # if it is a ModuleList or a Sequential
    assignments: list[tuple[Path, Any]]  # a `Repeat` makes numbered members
    # Tensors to take a device or dtype from, when no variable has one.
    anchors: dict[torch.dtype, Path]
    name: str = ""

    @property
    def forward(self) -> fx.Graph:
        assert self.instances[0].forward
        return self.instances[0].forward

    @property
    def sequential(self) -> bool:
        return self.instances[0].sequential


@dataclass(eq=False)
class Parameter:
    """A constructor's parameter."""

    name: str
    default: int | None = None
    per_axis: bool = False  # it may be a tuple
    is_flag: bool = False
    is_keyword: bool = False  # one of `Model`'s, which goes only by name


@dataclass(frozen=True)
class Size:
    """`parameter * times // over`, in place of a size that differs among instances."""

    parameter: Parameter
    times: int = 1
    over: int = 1
    count: tuple[Parameter, int] | None = None  # it is also times `parameter + number`

    def value(self, sizes: dict[str, Any]) -> Any:
        times = sizes[self.count[0].name] + self.count[1] if self.count else 1
        size = sizes[self.parameter.name]
        size = size.value if isinstance(size, Formula) else size
        return times * self.times * size // self.over


@dataclass(frozen=True)
class Condition:
    """A flag that follows from sizes: whether each pair is equal, or else not."""

    pairs: tuple[tuple[Parameter, Parameter | int], ...]
    negated: bool = False


@dataclass(frozen=True)
class Maybe:
    """`item if flag else nn.Identity()`, or `else None` for a buffer."""

    flag: Any
    item: New


@dataclass(frozen=True)
class Growing:
    """`start + step * i`, in the item of a `Repeat`."""

    start: Any
    step: Any


@dataclass(frozen=True)
class Written:
    """An expression of numbers, which are no sizes."""

    text: str


@dataclass(frozen=True)
class New:
    """A call in `__init__`. Its arguments may be sizes and other calls."""

    target: Any  # a torch class or function, a `ModuleClass`, or a method's name
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Either:
    """`chosen if i in places else other`, as the item of a `Repeat`."""

    places: tuple[int, ...]
    period: int  # if the one place recurs; or else 0
    chosen: New
    other: New


@dataclass(frozen=True)
class Repeat:
    """`item for i in range(count)`, among a container's items."""

    item: New | Either
    count: Any
    first: int = 0  # the number of the first, where they are named members
