"""Chooses variable names. A name is reused once its value is dead."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.cache import packed
from onnx2fx.ir.identifiers import identifier, in_series, numbered
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_graphs, bodies, info, results
from onnx2fx.ir.notes import notes
from onnx2fx.passes.numerics.model_dtype import has_default_dtype
from onnx2fx.recover import roles

_STREAMS = ("x", "h")
_SPARE = ("y", "z")  # for a value of which nothing better can be said


class Suggestions:
    """A name for each tensor, by what it is or by what it is about to become."""

    def __init__(self, root: fx.Graph) -> None:
        self.becomes: dict[fx.Node, str | None] = {}  # `q`, for the steps towards it
        self.peers: dict[fx.Node, list[fx.Node]] = {}  # alike operands of one call
        for node in (node for g in all_graphs(root) for node in reversed(g.nodes)):
            operands = (n for n in node.all_input_nodes if info(n).is_tensor)
            steps = [n for n in operands if n.op.startswith("call")]
            alike = len({(n.op, n.target) for n in steps}) == 1
            if len(steps) >= 3 and alike and not bodies(node):
                self.peers.update(dict.fromkeys(steps, steps))
            ends = {
                None if user.op == "call_module" else self._end(_after(user, node))
                for user in node.users
                if not info(user).host and user.op != "output"
                if user.target is not packed
            }
            if len(ends) == 1 and node.op != "placeholder":
                self.becomes[node] = ends.pop()

    def _end(self, node: fx.Node) -> str | None:
        return notes(node).name or self.becomes.get(node)

    def __call__(self, node: fx.Node) -> str | None:
        if name := notes(node).name:
            return identifier(name)
        return roles.noun(node) or self.becomes.get(node)


def _after(user: fx.Node, node: fx.Node) -> fx.Node:
    """`user`; or, if that is an `if` that may leave `node` as it is, that result."""
    for body in bodies(user) if user.target is control.branch else ():
        outer = [*map(control.captures(user, body).get, results(body))]
        for pick in user.users if node in outer else ():
            if pick.args[-1] == outer.index(node):
                return pick
    return user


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
    inlined: set[fx.Node] = field(default_factory=set)  # these need no variable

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

    def fresh(self, stem: str, known: Info) -> str:
        """The first free one of `stem`, `stem2`, `stem3`, ..."""
        series = self._series[stem, _sort(known)]
        while True:
            if not series.returned:
                series.last += 1
                series.returned.append(series.last)
            number = series.returned[0]
            name = numbered(stem, number)
            if self.is_free(name, known):
                return name
            self._passed[name].append((series, heapq.heappop(series.returned)))

    def want_series(self, nodes: list[fx.Node], stem: str | None) -> None:
        """Number these from one, after the first stem that has room for them all."""
        whole = roles.whole(nodes[0])
        stems = (whole or "x", *_STREAMS, *_SPARE, "part")
        for each in map(identifier, (stem,) if stem else stems):
            names = {node: in_series(each, i) for i, node in enumerate(nodes, 1)}
            if all(self.is_free(name, info(n)) for n, name in names.items()):
                self.wanted.update((n, names[n]) for n in nodes if n not in self.wanted)
                return

    def choose(self, node: fx.Node, lasting: bool, source: str | None) -> str:
        """`source` is the variable that a size is read from."""
        known, role = info(node), self.suggest(node) if info(node).is_tensor else None
        peers = [] if node in self.wanted else self.suggest.peers.get(node, [])
        peers = [peer for peer in peers if peer not in self.inlined]
        if peers[1:] and not role:
            self.want_series(peers, roles.shared_name(map(roles.provenance, peers)))
        if (name := self.wanted.get(node)) and name not in self.live:
            return name
        if not known.is_tensor:
            hint = notes(node).name or notes(node).role or self.stems.get(node)
            name = identifier(hint) if hint else roles.describe(node)
            owner = re.sub(r".*_(?=[A-Za-z])", "", source) if source else "new"
            is_size = known.value is not None and notes(node).role
            names = [name, f"{owner}_{name}"] if is_size else [name]
            return self._first_free(names, known)
        if role:
            was_tensor = role in self.held and self.held[role].is_tensor
            free = was_tensor and role not in self.live
            return role if free else self.fresh(role, known)
        streams = (name for name in _STREAMS if self.is_free(name, known))
        if not lasting and (name := next(streams, None)):
            return name
        kept = [roles.describe(node), roles.purpose(node)] if lasting else []
        # A third stream keeps one name down its chain.
        goes_on = [user.all_input_nodes for user in node.users] == [[node]]
        words = [*kept, None if goes_on else roles.provenance(node), *_SPARE]
        return self._first_free([identifier(word) for word in words if word], known)

    def _first_free(self, names: Sequence[str], known: Info) -> str:
        """Or else the first of them, with a number."""
        free = (name for name in names if self.is_free(name, known))
        return next(free, None) or self.fresh(names[0], known)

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
