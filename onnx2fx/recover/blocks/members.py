"""Gives the named parts their paths, around the names that the file itself has."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import groupby
from operator import itemgetter

from torch import fx

from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, layer, stored
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.blocks.parts import Kind, Part
from onnx2fx.recover.dataflow import Dataflow, members, weights
from onnx2fx.recover.groups import Group
from onnx2fx.recover.layers import as_stateless_layer
from onnx2fx.recover.paths import (
    attribute_path,
    common_prefix,
    innermost,
    is_below,
    original_path,
)

_MAX_ARGUMENTS = 8


class Members:
    """One for a whole model, since bodies share a module with the steps around them."""

    def __init__(self, program: Program, parts: list[Part]) -> None:
        self.given: dict[Layer | Stored, Path] = {}
        self.taken: defaultdict[Path, set[str]] = defaultdict(set)
        self.calls = Counter(map(layer, all_nodes(program.graph)))
        named = (each for part in parts for each in part.walk() if each.name)
        self.copies = Counter(map(_layers, named))
        for node in all_nodes(program.graph):
            if (called := layer(node)) and called.original_path:
                self.given[called] = called.original_path
            elif (data := stored(node)) and (path := attribute_path(data)):
                self.given[data] = path
            elif data and (path := original_path(data)):
                self.taken[()].add(path[0])
        # How many of the file's names lie at or below each path.
        self.counts = Counter(
            path[:end] for path in self.given.values() for end in range(len(path) + 1)
        )
        for path in filter(None, self.counts):
            self.taken[path[:-1]].add(path[-1])
        self.known: dict[Hashable, Path] = {}  # a module is its weights, in its parent

    def groups(self, parts: list[Part], flow: Dataflow) -> Iterator[Group]:
        if parts:
            self.flow = flow
            self.stream = {node for part in parts for node in part.steps}
            around = innermost(notes(flow.steps[0]).scope)
            yield from self._inside(Part.of(Kind.RUN, parts), around)

    def _inside(self, parent: Part, path: Path) -> Iterator[Group]:
        items = list(self._items(parent, path))
        while (
            parent.name and len(items) == 1 and items[0].parts
        ):  # one module, named twice
            parent = items[0]
            items = list(self._items(parent, path))
        names: dict[Part, Path]
        if path not in self.counts and self._is_sequence(parent, items):
            names = {item: (str(index),) for index, item in enumerate(items)}
        else:
            names = self._names([item for item in items if item.name], path)
        for item, name in names.items():
            if len(item.steps) > 1:
                yield Group(name, self._closure(item))
                yield from self._inside(item, path + name)
            elif (called := layer(item.last)) and not called.original_path:
                called.original_path = path + name

    def _items(self, parent: Part, path: Path) -> Iterator[Part]:
        """The modules and steps that lie directly in `parent`."""
        for part in self._gathered(parent.parts, path):
            if part.name and self._is_module(part, path):
                yield part
                continue
            if part.name and part.parts and self._is_one_layer(part):
                kernel = next(p for p in part.walk() if p.kernels and not p.parts)
                kernel.called(part.name, part.listed)
            part.name = ""
            yield from self._items(part, path) if part.parts else [part]

    def _gathered(self, parts: list[Part], path: Path) -> Iterator[Part]:
        """Neighbours whose names put them in one module, and nothing else in it."""
        homes = (
            [self._home(part) for part in parts] if self.given else [()] * len(parts)
        )
        for home, pairs in groupby(zip(homes, parts, strict=True), key=itemgetter(0)):
            run = [part for _, part in pairs]
            whole = Part.of(Kind.RUN, run).called("block") if home else None
            is_new = len(run) > 1 or (not run[0].name and len(_layers(run[0])) > 1)
            fits = whole and is_new and self._given_path(whole, path)
            yield from [whole] if whole and fits and run != parts else run

    def _home(self, part: Part) -> Path:
        named = self._given(part)
        return common_prefix(path[:-1] for path in named) if named else ()

    def _is_one_layer(self, part: Part) -> bool:
        return len(part.kernels) == 1 and part.kind in (Kind.RUN, Kind.UNIT)

    def _is_module(self, part: Part, path: Path) -> bool:
        named, layers = self._given(part), _layers(part)
        copies = max(self.copies[layers], 1)
        if any(self.calls[each] > copies * n for each, n in Counter(layers).items()):
            return False  # other steps call one of its layers
        if len(part.steps) == 1:
            return bool(layers) and not named
        if named and not self._given_path(part, path):
            return False
        if len(self._arguments(part)) > _MAX_ARGUMENTS:
            return False
        if len(part.kernels) != 1 or not self._is_one_layer(part):
            return bool(part.kernels)
        # No class merely wraps a layer.
        chained = part.sequential and self._are_layers(part.steps) and not named
        if chained:
            return part.listed or len(layers) > 1
        return len(layers) > 1 and part.name != "stem"

    def _are_layers(self, steps: list[fx.Node]) -> bool:
        return all(layer(node) or as_stateless_layer(node) for node in steps)

    def _is_sequence(self, parent: Part, items: list[Part]) -> bool:
        before = parent.inputs[:1]
        for item in items if parent.sequential else ():
            fits = item.name or self._are_layers([item.last])
            is_tapped = item is not items[0] and not self._only_feeds(before[0], item)
            if not fits or is_tapped or self._arguments(item) != before:
                return False
            before = [item.last]
        return parent.sequential

    def _only_feeds(self, node: fx.Node, part: Part) -> bool:
        return set(part.steps).issuperset(self.flow.users(node))

    def _names(self, items: list[Part], path: Path) -> dict[Part, Path]:
        """Relative to `path`. Parts with the same weights are calls of one module."""
        held = {i: tuple(w for n in i.steps for w in weights(n)) for i in items}
        keys: dict[Part, Hashable] = {i: (path, own or i) for i, own in held.items()}
        new: defaultdict[tuple[str, bool], list[Hashable]] = defaultdict(list)
        for item, key in keys.items():
            if given := self._given_path(item, path):
                self.known[key] = given[len(path) :]
            elif key not in self.known:
                self.known[key] = ()
                new[item.name, item.listed].append(key)
        for (name, listed), each in new.items():
            stems = [name] if listed or not each[1:] else []
            stems = stems or [f"{name}{n}" for n in range(1, len(each) + 1)]
            free = [self._claim(path, stem) for stem in stems]
            for index, key in enumerate(each):
                self.known[key] = (free[0], str(index)) if listed else (free[index],)
        return {item: self.known[key] for item, key in keys.items()}

    def _claim(self, path: Path, name: str) -> str:
        name = unique(name, self.taken[path])
        self.taken[path].add(name)
        return name

    def _given(self, part: Part) -> list[Path]:
        used = {member for node in self._closure(part) for member in members(node)}
        return [self.given[member] for member in used if member in self.given]

    def _given_path(self, part: Part, parent: Path) -> Path | None:
        """The shortest path with the part's named members below it, and no others."""
        named = self._given(part) if self.given else []
        shared = self._home(part) if named else ()
        paths = (shared[:end] for end in range(len(shared) + 1))
        own = (p for p in paths if is_below(p, parent) and self.counts[p] == len(named))
        return next(own, None)

    def _closure(self, part: Part) -> list[fx.Node]:
        """Its steps, and those beside the stream that nothing else has a use for."""
        inside = set(part.steps)
        pending = list(part.steps)
        while pending:
            for node in self.flow.needs[pending.pop()]:
                if node not in inside and self._only_serves(node, inside):
                    inside.add(node)
                    pending.append(node)
        return sorted(inside, key=self.flow.position.__getitem__)

    def _only_serves(self, node: fx.Node, inside: set[fx.Node]) -> bool:
        users, operands = self.flow.users(node), self.flow.producers(node)
        if not users:  # it is only measured
            return bool(operands) and inside.issuperset(operands)
        whole = node.all_input_nodes[0] if has(node, Trait.INDEX) else None
        if whole and not info(whole).parts and len(self.flow.users(whole)) > 1:
            return False  # each block would differ in its `cache[2]`
        return node not in self.stream and inside.issuperset(users)

    def _arguments(self, part: Part) -> list[fx.Node]:
        steps = self._closure(part)
        inside = set(steps)
        operands = (node for step in steps for node in step.all_input_nodes)
        outer = (n for n in operands if n not in inside and n.op != "get_attr")
        return [node for node in dict.fromkeys(outer) if not info(node).host]


def _layers(part: Part) -> tuple[Layer, ...]:
    return tuple(filter(None, map(layer, part.steps)))
