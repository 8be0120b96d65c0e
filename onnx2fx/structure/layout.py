"""The classes of the generated file, ready to be printed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from onnx2fx.graph.layer import Layer
from onnx2fx.graph.program import Program
from onnx2fx.reader.stored import Stored

Path = tuple[str, ...]  # of attributes, such as ("encoder", "layer", "0")
Member = Layer | Stored


@dataclass(frozen=True)
class New:
    """A call in `__init__`. Its arguments may be lists, dicts and other calls."""

    target: Any  # a torch class or function, or a `ClassDef`
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class Repeat:
    """`item for _ in range(count)`, among a container's items."""

    item: New
    count: Any


@dataclass(eq=False)
class Parameter:
    """A constructor's parameter."""

    name: str
    annotation: str = "int"
    default: int | None = None


@dataclass(frozen=True)
class Size:
    """`parameter * times // over`, in place of a size that differs among instances."""

    parameter: Parameter
    times: int = 1
    over: int = 1


@dataclass(eq=False)
class ClassDef:
    name: str
    # `call_module` and `get_attr` nodes have their path from here in `meta["path"]`.
    graph: fx.Graph
    members: list[tuple[Path, New | Size]]
    items: list[New | Repeat] = field(default_factory=list)  # if it is a ModuleList
    parameters: list[Parameter] = field(default_factory=list)
    # Tensors to take a device or dtype from, when no variable has one.
    anchors: dict[torch.dtype, Path] = field(default_factory=dict)
    sequential: bool = False  # if so, its `graph` only says what the items do


@dataclass
class Layout:
    program: Program
    classes: list[ClassDef]  # each after those it uses, so `Model` is last
    members: dict[Path, Member]
    # The dtype that `.half()` and its kin replace; casts to it follow the model's.
    float_dtype: torch.dtype | None

    @property
    def training(self) -> list[str]:
        """The layers that the ONNX file has in training mode."""
        members = self.members.items()
        return [".".join(p) for p, m in members if isinstance(m, Layer) and m.training]

    @property
    def tensors(self) -> dict[str, Stored]:
        """The model's state dict."""
        state = {}
        for path, member in self.members.items():
            if isinstance(member, Stored):
                state[".".join(path)] = member
            else:
                for slot, stored in member.tensors.items():
                    state[".".join((*path, slot))] = stored
        return state


def each(carried: Any, *arguments: Any, instead: Any = ()) -> Any:
    """Marks a `for` over submodules, which replaces argument number `carried`.

    `meta["path"]` is the container, with `meta["range"]` its slice; or else the one
    module, with `meta["times"]` the number of calls. With `meta["every"]` as
    `(period, remainder)`, the items at those indices take the arguments `instead`.
    """
    raise NotImplementedError("this node is only ever printed")
