"""Unrolled calls that pass on several values, or step through a tensor, are rolled."""

import operator
from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.ir.builder import active
from onnx2fx.ir.containers import sequence_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.edit import erase_unused
from onnx2fx.recover.loop_nodes import add, add_for, item_name, read_items

_MIN_TRIPS = 3


def roll_recurrences(graph: fx.Graph, module: Module) -> None:
    runs: defaultdict[Path, list[fx.Node]] = defaultdict(list)
    for call in graph.find_nodes(op="call_module"):
        path = notes(call).path
        runs[path[:-1] if path[-1].isdigit() else path].append(call)
    for path, calls in runs.items():
        paths = [notes(call).path for call in calls]
        listed = len(set(paths)) > 1
        names = module.at(path).item_names if listed else []
        in_order = not listed or paths == [(*path, name) for name in names]
        alike = len({(len(n.args), len(info(n).parts or ())) for n in calls}) == 1
        if len(calls) >= _MIN_TRIPS and in_order and alike:
            with graph.inserting_before(calls[-1]):
                _Recurrence(calls, listed).roll()


class _Recurrence:
    def __init__(self, calls: list[fx.Node], listed: bool) -> None:
        self.calls, self.listed = calls, listed
        # Each argument, and each result that is used, over all the calls.
        self.columns: list[Any] = list(zip(*(call.args for call in calls), strict=True))
        self.results = list(zip(*map(_results, calls), strict=True))
        earlier = {column[:-1]: index for index, column in enumerate(self.results)}
        self.carried = {
            slot: earlier[column[1:]]
            for slot, column in enumerate(self.columns)
            if column[1:] in earlier
        }
        self.zipped = [
            slot
            for slot, column in enumerate(self.columns)
            if slot not in self.carried and len(set(column)) > 1
        ]
        self.joins = {
            user: index
            for index, column in enumerate(self.results)
            for user in (column[0].users if column[0] else ())
            if has(user, Trait.JOIN) and user.args[0] == list(column)
        }

    def _is_closed(self) -> bool:
        """Whether nothing else needs a value from between two calls."""
        inside = {*self.calls, *self.joins}
        return all(
            inside.issuperset(node.users)
            for index, column in enumerate(self.results)
            for node in filter(
                None, column[:-1] if index in self.carried.values() else column
            )
        ) and all(
            op_name(user) == "getitem"
            for call in self.calls
            for user in (call.users if info(call).parts else ())
        )

    def roll(self) -> None:
        sources = [_source(self.columns[slot]) for slot in self.zipped]
        once = len(set(self.carried.values())) == len(self.carried)
        if not (self.carried and once and all(sources) and self._is_closed()):
            return
        container, zipped = notes(self.calls[0]).path[:-1], []
        for slot, (tensor, axis) in zip(
            self.zipped, filter(None, sources), strict=True
        ):
            item = _loose(self.columns[slot][0])
            if axis is not None:
                whole = sequence_of(item)
                tensor = active().add(
                    "call_method", "unbind", (tensor, axis), known=whole
                )
            zipped.append((tensor, item, "x"))
        if self.listed:
            zipped.append(
                (read_items(container), Info(is_module=True), item_name(container))
            )
        states = [
            (self.columns[s][0], _loose(self.columns[s][1])) for s in self.carried
        ]
        trips = None if zipped else len(self.calls)
        finals = add_for(self._trip, states, zipped, trips)
        for index, final in zip(self.carried.values(), finals, strict=False):
            if last := self.results[index][-1]:
                notes(final).type, notes(final).role = info(last), notes(last).role
                last.replace_all_uses_with(final, lambda user: user not in self.joins)
        for join, collected in zip(self.joins, finals[len(states) :], strict=True):
            join.update_arg(0, collected)
        erase_unused([*finals, *(n for column in self.results for n in column if n)])

    def _trip(self, _: fx.Node, *parameters: fx.Node) -> list[fx.Node]:
        first = self.calls[0]
        given = dict(zip([*self.carried, *self.zipped], parameters, strict=False))
        args = tuple(given.get(slot, arg) for slot, arg in enumerate(first.args))
        if self.listed:
            call = add(operator.call, (parameters[-1], *args), _loose(first))
        else:
            call = active().add("call_module", "module", args, known=_loose(first))
            notes(call).path = notes(first).path
        wanted = [*self.carried.values(), *self.joins.values()]
        parts = info(call).parts
        picks = {
            i: add(operator.getitem, (call, i), parts[i]) for i in set(wanted) if parts
        }
        return [picks.get(index, call) for index in wanted]


def _results(call: fx.Node) -> list[Any]:
    if (parts := info(call).parts) is None:
        return [call]
    picks = {user.args[1]: user for user in call.users if op_name(user) == "getitem"}
    return [picks.get(index) for index in range(len(parts))]


def _loose(node: fx.Node, known: Info | None = None) -> Info:
    """Its type without the sizes, which may differ from trip to trip."""
    known = known or info(node)
    parts = known.parts and tuple(_loose(node, part) for part in known.parts)
    return known if known.host else replace(known, shape=None, parts=parts)


def _source(column: tuple[fx.Node, ...]) -> tuple[fx.Node, int | None] | None:
    """The tuple whose items these are, or the tensor and the axis of these rows."""
    if any(op_name(node) != "getitem" for node in column):
        return None
    whole, key = column[0].all_input_nodes[0], column[0].args[1]
    axis = len(key) - 1 if isinstance(key, tuple) else 0
    keys = [(*[slice(None)] * axis, i) if axis else i for i in range(len(column))]
    if [node.args for node in column] != [(whole, key) for key in keys]:
        return None
    known = info(whole)
    if known.parts is not None:
        return (whole, None) if len(known.parts) == len(column) else None
    fits = known.is_tensor and known.shape and known.shape[axis] == len(column)
    return (whole, axis) if fits else None
