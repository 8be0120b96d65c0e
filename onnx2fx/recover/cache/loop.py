"""Calls of a list's layers, each with its own cache, become one loop."""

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
        past = next((n for n in items if info(n.all_input_nodes[0]) == CACHES), None)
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


def roll_layers(program: Program) -> None:
    for path, module in program.root.modules():
        for run, container in _runs(module) if module.forward else ():
            assert module.forward
            # A first layer may start what the others carry on, and stay outside.
            tails = filter(None, [run, _with_state(run[1:])])
            loops = (_Loop(tail, container, module) for tail in tails)
            if loop := next(filter(_Loop.can_roll, loops), None):
                with Builder(module.forward).activate():
                    node = loop.roll()
                if loop.to_end and loop.sources:
                    [(_, offset)] = loop.sources
                    _count_layers(program, (*path, *container), node, offset)


def _runs(module: Module) -> list[tuple[list[_Call], Path]]:
    assert module.forward
    runs: defaultdict[Path, list[list[_Call]]] = defaultdict(list)
    for node in module.forward.find_nodes(op="call_module"):
        *container, name = notes(node).path
        names = module.at(tuple(container)).item_names
        if name in names and all(isinstance(arg, fx.Node) for arg in node.args):
            call, found = _Call.of(node, names.index(name)), runs[tuple(container)]
            if found and found[-1][-1].feeds(call):
                found[-1].append(call)
            else:
                found.append([call])
    trimmed = (
        (_with_state(run), path) for path, found in runs.items() for run in found
    )
    return [(run, path) for run, path in trimmed if run]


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
        self.names = module.at(container).item_names
        later = [call.form(before.streams) for before, call in pairwise(run)]
        self.starts = self._starts(later)
        self.forms = [run[0].form(self.starts), *later]
        self.to_end = run[-1].index == len(self.names) - 1
        # The list of caches, and how far its numbers lie ahead of the layers'.
        reads: Any = [
            (c.past.args, c.index) for c in run if c.past and info(c.past) == CACHE
        ]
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
            self._place() is not None
            and len(self.sources) == any(call.past for call in run)
            and all(offset + run[0].index >= 0 for _, offset in self.sources)
            and len(set(self.forms)) <= min(_MAX_FORMS, max(len(run) - 1, 2))
            and (self.to_end or len(run) > 1)
            and (self.names[0].isdigit() or len(run) == len(self.names))
            and self._carries_tensors()
        )

    def roll(self) -> fx.Node:
        first, last, place = self.run[0], self.run[-1], self._place()
        assert place
        present, before, after = place
        with last.node.graph.inserting_before(last.node):
            layers = loop_nodes.read_items(self.container)
            layers = (
                layers
                if self.names[0].isdigit()
                else add(containers.children, (layers,), MODULES)
            )
            stop = None if self.to_end else last.index + 1
            name = loop_nodes.item_name(self.container)
            zipped = [(_part(layers, first.index, stop), Info(is_module=True), name)]
            for past, offset in self.sources:
                part = _part(past, first.index + offset, stop and stop + offset)
                zipped.append((part, CACHE, "cache"))
            states = [(x, replace(info(x), shape=None)) for x in self.starts]
            states.append((add(list, (before,), CACHES), CACHES))
            *finals, caches = add_for(self._trip, states, zipped)
        loop = caches.all_input_nodes[0]
        self._replace(finals, caches, present, after)
        return loop

    def _carries_tensors(self) -> bool:
        first = self.run[0]
        columns = zip(self.starts, *(call.streams for call in self.run), strict=False)
        return len({*self.starts}) == len(first.streams) > 0 and all(
            len({(info(n).is_tensor, info(n).dtype) for n in column if n}) == 1
            for column in columns
        )

    def _place(self) -> tuple[fx.Node, list[fx.Node], list[fx.Node]] | None:
        """The list that has the run's caches in a row, and what else it has."""
        first = self.run[0].present
        assert first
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
        return listed, before, items[start + len(self.run) :]

    def _trip(self, counter: fx.Node, *parameters: fx.Node) -> list[fx.Node]:
        count = len(self.starts)
        caches, layer, *past = parameters[count:]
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
            return (picks or [node]) + [
                add(cache.packed, (), CACHE) for _ in range(not form[1])
            ]

        def choose(forms: list[Form]) -> list[fx.Node]:
            if not forms[1:]:
                return call(forms[0])
            test = _is_among(counter, trips[forms[0]], len(self.run))
            return add_branches(
                test, partial(call, forms[0]), partial(choose, forms[1:])
            )

        *streams, present = choose(sorted(trips, key=lambda form: len(trips[form])))
        notes(present).name = "cache"
        return [*streams, add(containers.appended, (caches, present), CACHES)]

    def _replace(
        self, finals: list[fx.Node], caches: fx.Node, old: fx.Node, after: list[fx.Node]
    ) -> None:
        last = self.run[-1]
        notes(caches).name = "present"
        notes(caches.all_input_nodes[0]).maker = notes(last.node).path
        for final, node in zip(finals, last.streams, strict=True):
            if node:
                notes(final).type, notes(final).role = info(node), notes(node).role
                node.replace_all_uses_with(final)
        if after:
            with old.graph.inserting_before(old):
                caches = add(
                    operator.concat, (caches, add(list, (after,), CACHES)), CACHES
                )
        old.replace_all_uses_with(caches)
        erase_unused([old, *(n for call in self.run for n in call.streams if n)])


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
