"""The constructor calls that build a module's members."""

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir import containers
from onnx2fx.ir.formulas import Formula, symbolic
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import (
    Either,
    Growing,
    Maybe,
    Member,
    Module,
    ModuleClass,
    New,
    Repeat,
)
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.ir.notes import Path, notes
from onnx2fx.reader.stored import Stored

Fill = Callable[[Any, str], Any]  # from a size and what it is called

_DICT_ATTRIBUTES = frozenset([*dir(nn.ModuleDict()), *dir(nn.ParameterDict())])
# The layers that LoRA wraps, and the tensors that the wrapper still shows.
_ADAPTED = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SHOWN = ("weight", "bias")


def contents(module: Module) -> tuple[list[New | Repeat], list[tuple[Path, Any]]]:
    """A module's own items, and its assignments in the order of their first use."""
    assert module.forward
    order: dict[Path, int] = {}
    for path in (notes(node).path for node in all_nodes(module.forward)):
        for end in range(1, len(path) + 1):
            order.setdefault(path[:end], len(order))
    nodes = all_nodes(module.forward)
    loops = [n.args[0] for n in nodes if n.target is containers.children]
    looped = {notes(n).path for n in loops if isinstance(n, fx.Node)}
    writer = _Writer(order, looped, module.starts)
    items = writer.items(module, ())
    writer.assign_named(module, ())
    return items, writer.assignments


def form_of(member: Member) -> Any:
    """How a member is built, but for its sizes."""
    return filled(_Writer({}, set(), {}).new(member, ()), lambda *_: None)


def filled(value: Any, fill: Fill, name: str = "size") -> Any:
    """`value` with `fill` of each size and flag in its place."""
    match value:
        case Repeat(item, count):
            return replace(value, item=filled(item, fill), count=fill(count, "depth"))
        case Either(_, _, chosen, other):
            return replace(
                value, chosen=filled(chosen, fill), other=filled(other, fill)
            )
        case Growing(start, step):
            return Growing(fill(start, name), fill(step, "growth"))
        case Maybe((flag, is_set), item):
            inner = fill if is_set else lambda _, name: fill(None, name)
            if flag == "shifted" and item.target is nn.Buffer:  # a mask for each window
                made = filled(item, lambda size, _: inner(size, "num_windows"))
                return Maybe(fill(is_set, flag), made)
            return Maybe(fill(is_set, flag), filled(item, inner))
        case New(_, args, kwargs):
            args = tuple(filled(arg, fill) for arg in args)
            kwargs = tuple((key, filled(arg, fill, key)) for key, arg in kwargs)
            return replace(value, args=args, kwargs=kwargs)
    numbers = value if isinstance(value, tuple) else (value,)
    is_size = numbers and all(type(number) in (int, Formula) for number in numbers)
    return fill(value, name) if is_size or type(value) is bool else value


def anchors(module: Module) -> dict[torch.dtype, Path]:
    """The nearest tensor of each dtype, among those that every instance has."""
    found: dict[torch.dtype, Path] = {}
    hidden: dict[torch.dtype, Path] = {}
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
                wrapped = issubclass(leaf.cls, _ADAPTED) and slot not in _SHOWN
                (hidden if wrapped else found).setdefault(data.dtype, (*path, slot))
    return found | {dtype: hidden[dtype] for dtype in hidden if dtype not in found}


@dataclass
class _Writer:
    order: dict[Path, int]
    looped: set[Path]  # the modules whose named members a loop runs in turn
    starts: Mapping[Stored, New]
    assignments: list[tuple[Path, Any]] = field(default_factory=list)

    def assign_named(self, module: Module, path: Path) -> None:
        names = module.item_names if path in self.looped else self._names(module, path)
        if path in self.looped:
            made = [self.new(module.members[name], (*path, name)) for name in names]
            if run := _run_of(made):
                stem = names[0].rstrip("01")
                run = replace(run, first=int(names[0][-1]))
                return self.assignments.append(((*path, stem), run))
        for name in names:
            position = len(self.assignments)
            flag, member = module.optional.get(name, ("", module.members[name]))
            new: Any = self.new(member, (*path, name))
            new = Maybe((flag, module.constants[flag]), new) if flag else new
            self.assignments.insert(position, ((*path, name), new))

    def items(self, module: Module, path: Path) -> list[New | Repeat]:
        """An Identity fills each index that was lost, so that the rest keep theirs."""
        made = [
            self.new(module.members[name], (*path, name))
            if name in module.members
            else New(nn.Identity)
            for name in map(str, range(max(module.indices, default=-1) + 1))
        ]
        length = module.length and module.length.formula
        if run := _run_of(made):
            return [replace(run, count=length or run.count)]
        # A stage's first block changes the width, and the others keep it.
        if len(set(made[1:])) == 1 and made[0].target is made[1].target:
            rest = length and replace(length, plus=-1, value=len(made) - 1)
            return [made[0], Repeat(made[1], rest or len(made) - 1)]
        if not module.sequential and (mixed := _interleaved(made)):
            return [Repeat(mixed, len(made))]
        kinds = Counter(new.target for new in made)
        items: list[New | Repeat] = []
        for new, equal in itertools.groupby(made):
            count = len(list(equal))
            # A short run among its own kind is a coincidence that others may lack.
            is_run = count > 3 or (
                1 < count == kinds[new.target] and not module.forward
            )
            items += [Repeat(new, count)] if is_run else [new] * count
        return items

    def _names(self, module: Module, path: Path) -> list[str]:
        names = [name for name in module.members if not name.isdigit()]
        return sorted(
            names, key=lambda n: (self.order.get((*path, n), len(self.order)), n)
        )

    def new(self, module: Member, path: Path) -> New:
        if isinstance(module, Stored):
            holder = nn.Parameter if module.learned else nn.Buffer
            return New(holder, (self.starts.get(module) or _zeros(module),))
        if isinstance(module, Layer):
            return _new_layer(module)
        if module.cls:
            return New(module.cls, (), tuple(module.sizes.items()))
        kind = nn.Module if path in self.looped else container_class(module)
        if kind is nn.ModuleDict:
            names = self._names(module, path)
            entries = [(n, self.new(module.members[n], (*path, n))) for n in names]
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


def _interleaved(made: list[New]) -> Either | None:
    """Two classes that take turns, as a hybrid decoder's layers do."""
    kinds = [new for new, _ in Counter(made).most_common()]
    classes = {new.target for new in kinds if isinstance(new.target, ModuleClass)}
    if not len(kinds) == len(classes) == 2 or len([*itertools.groupby(made)]) < 4:
        return None
    other, chosen = kinds
    places = tuple(i for i, new in enumerate(made) if new == chosen)
    period = places[1] - places[0]
    if places == tuple(range(places[0] % period, len(made), period)):
        return Either(places[:1], period, chosen, other)
    return Either(places, 0, chosen, other)


def _run_of(made: list[New]) -> Repeat | None:
    """If the items are all equal, or a size grows by one step from each to the next."""
    if len(set(made)) == 1:
        return Repeat(made[0], len(made))
    if (
        len(made) < 4
        or len({(new.target, new.args, len(new.kwargs)) for new in made}) > 1
    ):
        return None
    kwargs = []
    for column in zip(*(new.kwargs for new in made), strict=True):
        (key, start), (_, second) = column[:2]
        step = second - start if type(start) is type(second) is int else 0
        line = [(key, start + step * i if step else start) for i in range(len(made))]
        if step < 0 or list(column) != line:
            return None
        kwargs.append((key, Growing(start, step) if step else start))
    return Repeat(replace(made[0], kwargs=tuple(kwargs)), len(made))


def _zeros(data: Stored) -> New:
    dtype = () if data.dtype == torch.float32 else (("dtype", data.dtype),)
    return New(torch.zeros, data.shape or ((),), dtype)


def _new_layer(layer: Layer) -> New:
    """With every setting spelled out, so that `stride=2` and no stride can compare."""
    cls: type = layer.cls
    arguments = {
        name: default
        for name, default in defaults(cls).items()
        if name in layer.arguments or isinstance(default, int | float)
    }
    for name, value in layer.arguments.items():
        arguments[name] = tuple(value) if isinstance(value, list) else symbolic(value)
    return New(layer.cls, (), tuple(arguments.items()))


@cache
def defaults(cls: type) -> dict[str, Any]:
    """Each constructor parameter's default, or `inspect.Parameter.empty`."""
    # The recurrent layers hide their signature behind `*args`.
    source = nn.RNNBase if issubclass(cls, nn.RNNBase) else cls
    parameters: dict[str, inspect.Parameter] = {}
    # A quantised layer passes `*args` on, and in the end to its float twin.
    for base in source.__mro__:
        own = inspect.signature(base).parameters
        parameters = {**own, **parameters}
        if "args" not in own or base.__module__.startswith("torch."):
            break
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if name not in ("proj_size", "args", "kwargs")
    }
