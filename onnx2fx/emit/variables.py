"""Chooses variable names. A name is reused once its value is dead."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from onnx2fx.ir.identifiers import identifier, numbered
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_graphs, info
from onnx2fx.ir.notes import notes
from onnx2fx.passes.numerics.model_dtype import has_default_dtype
from onnx2fx.recover import roles

_STREAMS = ("x", "h", "y")


class Suggestions:
    """A name for each tensor, by what it is or by what it is about to become."""

    def __init__(self, root: fx.Graph) -> None:
        self.becomes: dict[fx.Node, str | None] = {}  # `q`, for the steps towards it
        self.peers: set[fx.Node] = set()  # alike operands of one call, to be numbered
        for node in (node for g in all_graphs(root) for node in reversed(g.nodes)):
            operands = (n for n in node.all_input_nodes if not info(n).is_module)
            steps = [n for n in operands if n.op.startswith("call")]
            if len(steps) >= 3 and len({(n.op, n.target) for n in steps}) == 1:
                self.peers.update(steps)
            ends = {
                None if user.op == "call_module" else self._end(user)
                for user in node.users
                if not info(user).host
            }
            if len(ends) == 1 and node.op != "placeholder":
                self.becomes[node] = ends.pop()

    def _end(self, node: fx.Node) -> str | None:
        return notes(node).name or self.becomes.get(node)

    def __call__(self, node: fx.Node) -> str | None:
        if name := notes(node).name:
            return identifier(name)
        return roles.noun(node) or self.becomes.get(node)


@dataclass
class _Series:
    """The numbers to try after one stem: those given back, and then new ones."""

    returned: list[int] = field(default_factory=list)  # a heap
    last: int = 0


@dataclass
class Variables:
    reserved: frozenset[str]
    suggest: Suggestions
    live: set[str] = field(default_factory=set)
    # What each name holds now, dead or alive, latest last.
    held: dict[str, Info] = field(default_factory=dict)
    wanted: dict[fx.Node, str] = field(default_factory=dict)  # taken if it is free
    stems: dict[fx.Node, str] = field(default_factory=dict)  # for what is no tensor

    def __post_init__(self) -> None:
        self._series: defaultdict[Hashable, _Series] = defaultdict(_Series)
        self._passed: defaultdict[str, list[tuple[_Series, int]]] = defaultdict(list)

    def nested(self, assignable: Iterable[str] = ()) -> Variables:
        """For an indented suite, which leaves all but the `assignable` names alone."""
        protected = (self.live | self.held.keys()) - set(assignable)
        return replace(self, live=protected, held=dict(self.held))

    def bind(self, name: str, node: fx.Node) -> str:
        self.live.add(name)
        self.held.pop(name, None)
        known = info(node)
        self.held[name] = (
            replace(known, pinned=True) if has_default_dtype(node) else known
        )
        return name

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self.live.discard(name)
            for series, number in self._passed.pop(name, ()):
                heapq.heappush(series.returned, number)

    def is_free(self, name: str, known: Info) -> bool:
        """Whether `name` is dead, and has held no other sort of value."""
        unused = name not in self.live and name not in self.reserved
        return unused and _sort(self.held.get(name, known)) == _sort(known)

    def fresh(self, stem: str, known: Info, from_one: bool = False) -> str:
        """The first free one of `stem` (or `stem1`), `stem2`, `stem3`, ..."""
        series = self._series[stem, from_one, _sort(known)]
        while True:
            if not series.returned:
                series.last += 1
                series.returned.append(series.last)
            number = series.returned[0]
            name = f"{stem}{number}" if from_one else numbered(stem, number)
            if self.is_free(name, known):
                return name
            self._passed[name].append((series, heapq.heappop(series.returned)))

    def choose(self, node: fx.Node, lasting: bool, has_twin: bool) -> str:
        """`has_twin` if another value of the statement has the same suggestion."""
        known = info(node)
        if (name := self.wanted.get(node)) and name not in self.live:
            return name
        if not known.is_tensor:
            hint = notes(node).name or self.stems.get(node)
            return self.fresh(identifier(hint) if hint else roles.describe(node), known)
        role = self.suggest(node)
        if has_twin:
            return self.fresh(role or "x", known, from_one=True)
        if role:
            was_tensor = role in self.held and self.held[role].is_tensor
            free = was_tensor and role not in self.live
            return role if free else self.fresh(role, known)
        streams = (name for name in _STREAMS if self.is_free(name, known))
        name = roles.describe(node) if lasting else next(streams, "")
        if name and node not in self.suggest.peers:
            return self.fresh(name, known)
        return self.fresh("x", known, from_one=True)

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[str]:
        """The variables that hold a tensor now, the handiest first."""
        if self._holds("x", dtype):
            yield "x"
        yield from (
            n for n in reversed(self.held) if n != "x" and self._holds(n, dtype)
        )

    def _holds(self, name: str, dtype: torch.dtype | None) -> bool:
        known = self.held.get(name)
        if not (known and known.is_tensor and known.dtype):
            return False
        return dtype is None or (dtype == known.dtype and not known.pinned)


def _sort(known: Info) -> Hashable:
    floating = known.dtype is None or known.dtype.is_floating_point
    return known.host, known.containers, known.parts is None, known.is_module, floating
