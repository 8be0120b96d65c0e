"""The modules that a conversion recovers, as `inspect --tree` shows them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from onnx2fx.emit import print_file
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Member, Module
from onnx2fx.options import Options
from onnx2fx.passes.runner import run
from onnx2fx.pipeline import to_program
from onnx2fx.reader.model import Model
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import recovery_passes
from onnx2fx.recover.constructors import container_class


@dataclass(frozen=True)
class Branch:
    """A module, or a run of equal items of a list."""

    name: str  # in its parent; of a run, the first index
    type: str
    repeats: int
    # The numbers in one instance and its submodules.
    parameters: int
    buffers: int
    modules: list["Branch"]


def module_tree(model: Model) -> Branch:
    program = to_program(model, Options())
    run(program, recovery_passes(Options()))
    return _branch("", program.root, print_file(program, "").names)


def _branch(name: str, member: Member, names: Mapping[Any, str]) -> Branch:
    if isinstance(member, Stored):
        count = math.prod(member.shape)
        learned = count * member.learned
        return Branch(name, "", 1, learned, count - learned, [])
    if isinstance(member, Layer):
        with torch.device("meta"):
            built = member.cls(**member.arguments)
        parameters = sum(each.numel() for each in built.parameters())
        buffers = sum(each.numel() for each in built.buffers())
        return Branch(name, member.cls.__name__, 1, parameters, buffers, [])
    parts = [
        replace(_branch(keys[0], member.members[keys[0]], names), repeats=len(keys))
        for keys in _runs(member)
    ]
    return Branch(
        name,
        names[member.cls] if member.cls else container_class(member).__name__,
        1,
        sum(part.repeats * part.parameters for part in parts),
        sum(part.repeats * part.buffers for part in parts),
        [part for part in parts if part.type],
    )


def _runs(module: Module) -> list[list[str]]:
    """The members' names: first the items, with equal neighbours together."""
    runs = groupby(
        enumerate(module.indices),
        key=lambda pair: (pair[1] - pair[0], _form(module.members[str(pair[1])])),
    )
    items = [[str(index) for _, index in each] for _, each in runs]
    return items + [[name] for name in _in_order_of_use(module)]


def _in_order_of_use(module: Module) -> list[str]:
    assigned = [path[0] for path, _ in module.cls.assignments] if module.cls else []
    names = dict.fromkeys([*assigned, *module.members])
    return [name for name in names if name in module.members and not name.isdigit()]


def _form(member: Member) -> object:
    """Equal for the members that one constructor call would build."""
    if isinstance(member, Stored):
        return member.shape, member.dtype, member.learned
    if isinstance(member, Layer):
        return member.cls, repr(member.arguments)
    inner = frozenset((name, _form(each)) for name, each in member.members.items())
    return member.cls, repr(member.sizes), inner
