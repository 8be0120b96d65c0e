"""Calls of a list's layers that differ in their cache or arguments become one loop."""

import operator
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import cache, containers
from onnx2fx.ir.builder import Builder
from onnx2fx.ir.cache import CACHE, CACHES
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.program import Program
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover import loop_nodes
from onnx2fx.recover.loop_nodes import MODULES, add, add_branches, add_for

_MAX_FORMS = 3
_MIN_MIXED = 4  # fewer calls are shorter than a loop with a branch
_FLAG = Info(torch.bool, (), host=True)
_PAST = "past"

# A call's arguments: the number of a carried value, `_PAST`, or what all layers share.
Form = tuple[tuple[Any, ...], bool]  # and whether it gives a cache


@dataclass
class _Call:
    node: fx.Node
    index: int  # in its container
    streams: list[Any]  # its results other than the cache; None for one that is unused
    present: fx.Node | None
    past: fx.Node | None  # `past[3]`

    @classmethod
    def of(cls, node: fx.Node, index: int) -> "_Call":
        streams: list[Any] = [node]
        if parts := info(node).parts:
            picks = {user.args[-1]: user for user in node.users}
            streams = [picks.get(place) for place in range(len(parts))]
        present = streams.pop() if parts and parts[-1] == CACHE else None
        items = (n for n in node.all_input_nodes if op_name(n) == "getitem")
        lists = (n for n in items if info(n.all_input_nodes[0]) == CACHES)
        past = next((node for node in lists if info(node) == CACHE), None)
        return cls(node, index, streams, present, past)

    def feeds(self, other: "_Call") -> bool:
        """Whether `other` is the next layer, and all that reads this one's results."""
        alike = len(self.streams) == len(other.streams) > 0
        return (alike and other.index == self.index + 1) and all(
            node and [*node.users] == [other.node] and info(node).is_tensor
            for node in self.streams
        )

    def form(self, carried: list[Any]) -> Form:
        roles: dict[Any, Any] = {self.past: _PAST} if self.past else {}
        roles |= {node: place for place, node in enumerate(carried)}
        return tuple(roles.get(arg, arg) for arg in self.node.args), bool(self.present)


@dataclass
class _Place:
    """Where a loop's caches stand in the list that a module returns."""

    listed: fx.Node
    before: list[fx.Node]
    after: list[fx.Node]

    def fill(self, caches: fx.Node) -> None:
        """`caches` is the loop's result, which starts with those `before`."""
        notes(caches).name = "present"
        if len(self.before) == 1:
            notes(self.before[0]).name = "first"
        if self.after:
            with self.listed.graph.inserting_before(self.listed):
                after = add(list, (self.after,), CACHES)
                caches = add(operator.concat, (caches, after), CACHES)
        self.listed.replace_all_uses_with(caches)
        erase_unused([self.listed])


def roll_layers(program: Program) -> None:
    for path, module in program.root.modules():
        for run, container in _runs(module.forward, module) if module.forward else ():
            assert module.forward
            # A first layer may start what the others carry on, and stay outside.
            tails = filter(None, [_with_state(run), _with_state(run[1:])])
            loops = (_Loop(tail, container, module) for tail in tails)
            if loop := next((each for each in loops if each.can_roll_cached()), None):
                with Builder(module.forward).activate():
                    node = loop.roll()
                if loop.to_end and loop.sources:
                    [(_, offset)] = loop.sources
                    _count_layers(program, (*path, *container), node, offset)


def roll_mixed(graph: fx.Graph, module: Module) -> None:
    """Layers of two kinds in one list, such as global and local attention."""
    for run, container in _runs(graph, module):
        loop = _Loop(run, container, module)
        whole = len(run) == len(loop.names) >= _MIN_MIXED
        # With only an odd first or last layer, a plain loop takes the others.
        mixed = len(set(loop.forms[1:])) > 1 and len(set(loop.forms[:-1])) > 1
        has_state = any(call.past or call.present for call in run)
        if (
            whole
            and mixed
            and len(set(loop.forms)) == 2
            and not has_state
            and loop.can_roll()
        ):
            loop.roll()


def _runs(graph: fx.Graph, module: Module) -> list[tuple[list[_Call], Path]]:
    runs: defaultdict[Path, list[list[_Call]]] = defaultdict(list)
    for node in graph.find_nodes(op="call_module"):
        *container, name = notes(node).path
        names = module.at(tuple(container)).item_names
        if name in names and all(isinstance(arg, fx.Node) for arg in node.args):
            call, found = _Call.of(node, names.index(name)), runs[tuple(container)]
            if found and found[-1][-1].feeds(call):
                found[-1].append(call)
            else:
                found.append([call])
    return [(run, path) for path, found in runs.items() for run in found]


def _with_state(run: list[_Call]) -> list[_Call]:
    """Layers before the first one with a cache, or after the last, are in no list."""
    places = [place for place, call in enumerate(run) if call.present]
    return run[places[0] : places[-1] + 1] if places else []


def _count_layers(
    program: Program, container: Path, loop: fx.Node, offset: int
) -> None:
    """The model takes as many caches as it has layers, also once some are deleted."""
    [past] = program.graph.find_nodes(op="call_function", target=cache.grouped)
    layers = program.root.at(container)
    if past.args[1] == len(layers.indices) + offset and layers.indices:
        with Builder(program.graph).activate(), program.graph.inserting_before(past):
            count = add(len, (loop_nodes.read_items(container),), loop_nodes.counter())
            if offset:
                count = add(operator.add, (count, offset), loop_nodes.counter())
        notes(count).role, loop.kwargs = "count", {"strict": True}
        past.update_arg(1, count)


class _Loop:
    def __init__(self, run: list[_Call], container: Path, module: Module) -> None:
        self.run, self.container = run, container
        self.name = "cache" if module.path else "layer_cache"  # the root has `*cache`
        self.names = module.at(container).item_names
        later = [call.form(before.streams) for before, call in pairwise(run)]
        self.starts = self._starts(later)
        self.forms = [run[0].form(self.starts), *later]
        self.to_end = run[-1].index == len(self.names) - 1
        # The list of caches, and how far its numbers lie ahead of the layers'.
        reads: Any = [(c.past.args, c.index) for c in run if c.past]
        self.sources = {(past, number - index) for (past, number), index in reads}

    def _starts(self, later: list[Form]) -> list[Any]:
        """The first call's arguments where the others have the last one's results."""
        first, count = self.run[0], len(self.run[0].streams)
        args: Any = first.node.args
        guesses = [
            [args[roles.index(place)] for place in range(count)]
            for roles, _ in later
            if len(roles) == len(args)
        ]
        fitting = (guess for guess in guesses if first.form(guess) in later)
        return next(fitting, [*args[:count]])

    def can_roll(self) -> bool:
        run = self.run
        return (
            len(set(self.forms)) <= min(_MAX_FORMS, max(len(run) - 1, 2))
            and (self.to_end or len(run) > 1)
            and (self.names[0].isdigit() or len(run) == len(self.names))
            and self._carries_tensors()
        )

    def can_roll_cached(self) -> bool:
        # `zip` would stop short if the list lacked the first or the last layer.
        spanned = len(self.sources) == 1 and self.run[0].past and self.run[-1].past
        in_step = bool(spanned or not self.sources)
        return in_step and self._place() is not None and self.can_roll()

    def roll(self) -> fx.Node:
        last, place = self.run[-1], self._place()
        with last.node.graph.inserting_before(last.node):
            states = [(x, replace(info(x), shape=None)) for x in self.starts]
            if place:
                states.append((add(list, (place.before,), CACHES), CACHES))
            finals = add_for(self._trip, states, self._zipped())
        loop = finals[0].all_input_nodes[0]
        notes(loop).maker = notes(last.node).path
        for final, node in zip(finals, last.streams, strict=False):
            if node:
                notes(final).type, notes(final).role = info(node), notes(node).role
                notes(final).maker = notes(last.node).path
                node.replace_all_uses_with(final)
        if place:
            place.fill(finals[-1])
        erase_unused(node for call in self.run for node in call.streams if node)
        return loop

    def _zipped(self) -> list[tuple[fx.Node, Info, str]]:
        start, stop = self.run[0].index, None if self.to_end else self.run[-1].index + 1
        layers = loop_nodes.read_items(self.container)
        if not self.names[0].isdigit():
            layers = add(containers.children, (layers,), MODULES)
        name = loop_nodes.item_name(self.container)
        zipped = [(_part(layers, start, stop), Info(is_module=True), name)]
        for past, offset in self.sources:
            part = _part(past, start + offset, stop and stop + offset)
            zipped.append((part, CACHE, self.name))
        return zipped

    def _carries_tensors(self) -> bool:
        first = self.run[0]
        columns = zip(self.starts, *(call.streams for call in self.run), strict=False)
        return len({*self.starts}) == len(first.streams) > 0 and all(
            len({(info(n).is_tensor, info(n).dtype) for n in column if n}) == 1
            for column in columns
        )

    def _place(self) -> _Place | None:
        """The list that has the run's caches in a row, and what else it has."""
        if not (first := self.run[0].present):
            return None
        listed = next(iter(first.users))
        if (items := containers.written_items(listed)) is None:
            return None
        start = items.index(first)
        own = items[start : start + len(self.run)]
        found = [None if n.target is cache.packed and not n.args else n for n in own]
        if found != [call.present for call in self.run]:
            return None
        before = items[:start]
        if any(node > self.run[-1].node for node in before):
            return None
        return _Place(listed, before, items[start + len(self.run) :])

    def _trip(self, counter: fx.Node, *parameters: fx.Node) -> list[fx.Node]:
        count = len(self.starts)
        collects = bool(self.run[0].present)
        layer, *past = parameters[count + collects :]
        given: dict[Any, fx.Node] = dict(enumerate(parameters[:count]))
        given.update(zip([_PAST], past, strict=False))
        trips: defaultdict[Form, list[int]] = defaultdict(list)
        for trip, form in enumerate(self.forms):
            trips[form].append(trip)

        def call(form: Form) -> list[fx.Node]:
            known = info(self.run[trips[form][0]].node)
            parts = known.parts and tuple(replace(p, shape=None) for p in known.parts)
            args = layer, *(given.get(role, role) for role in form[0])
            node = add(operator.call, args, replace(known, shape=None, parts=parts))
            picks = [
                add(operator.getitem, (node, i), p) for i, p in enumerate(parts or ())
            ]
            empty = [add(cache.packed, (), CACHE)] if collects and not form[1] else []
            return (picks or [node]) + empty

        def choose(forms: list[Form]) -> list[fx.Node]:
            if not forms[1:]:
                return call(forms[0])
            test = _is_among(counter, trips[forms[0]], len(self.run))
            return add_branches(
                test, partial(call, forms[0]), partial(choose, forms[1:])
            )

        made = choose(sorted(trips, key=lambda form: len(trips[form])))
        if collects:
            notes(made[-1]).name = self.name
            made[-1] = add(containers.appended, (parameters[count], made[-1]), CACHES)
        return made


def _part(items: fx.Node, start: int, stop: int | None) -> fx.Node:
    if not start and stop is None:
        return items
    return add(operator.getitem, (items, slice(start or None, stop)), info(items))


def _is_among(counter: fx.Node, trips: list[int], count: int) -> fx.Node:
    """`i % 3 == 2` if that is the rule, so that it holds for more layers too."""
    period = trips[1] - trips[0] if trips[1:] else 0
    if period > 1 and trips == list(range(trips[0] % period, count, period)):
        rest = add(operator.mod, (counter, period), loop_nodes.counter())
        return add(operator.eq, (rest, trips[0]), _FLAG)
    if not trips[1:]:
        return add(operator.eq, (counter, trips[0]), _FLAG)
    return add(operator.contains, (tuple(trips), counter), _FLAG)
