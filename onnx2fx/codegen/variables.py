"""Chooses variable names. A name is reused once its value is dead."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import fx

from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import info, op_name
from onnx2fx.graph.notes import notes
from onnx2fx.structure import hints
from onnx2fx.structure.identifiers import identifier, unique

_STREAMS = ("x", "h", "y")


@dataclass
class Variables:
    reserved: frozenset[str]
    names: dict[fx.Node, str] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)
    # What each name holds now, dead or alive, latest last.
    held: dict[str, Info] = field(default_factory=dict)
    wanted: dict[fx.Node, str] = field(default_factory=dict)  # taken if it is free

    def nested(self, assignable: Iterable[str] = ()) -> Variables:
        """For an indented block, which leaves all but the `assignable` names alone."""
        protected = (self.live | self.held.keys()) - set(assignable)
        held = dict(self.held)
        return Variables(self.reserved, self.names, protected, held, self.wanted)

    def bind(self, nodes: Iterable[fx.Node], name: str, known: Info) -> str:
        nodes = list(nodes)
        if any(map(_has_default_dtype, nodes)):
            known = replace(known, pinned=True)
        self.names.update(dict.fromkeys(nodes, name))
        self.live.add(name)
        self.held.pop(name, None)
        self.held[name] = known
        return name

    def fresh(self, wanted: str, known: Info) -> str:
        """`wanted`, numbered if it is in use or holds another sort of value."""
        other = {n for n, held in self.held.items() if _sort(held) != _sort(known)}
        return unique(wanted, self.reserved, self.live, other)

    def choose(self, node: fx.Node, lasting: bool, siblings: list[fx.Node]) -> str:
        """A name for `node`, which is assigned together with its `siblings`."""
        known = info(node)
        if (name := self.wanted.get(node)) and name not in self.live:
            return name
        if not known.is_tensor:
            hint = notes(node).name
            return self.fresh(identifier(hint) if hint else hints.describe(node), known)
        role = suggestion(node)
        if sum(suggestion(other) == role for other in siblings) > 1:
            return self._numbered(role or "x", known)
        if role:
            was_tensor = role in self.held and self.held[role].is_tensor
            free = was_tensor and role not in self.live
            return role if free else self.fresh(role, known)
        free_streams = (name for name in _STREAMS if self.fresh(name, known) == name)
        if node.meta.get("peer"):
            return self._numbered("x", known)
        if name := hints.describe(node) if lasting else next(free_streams, ""):
            return self.fresh(name, known)
        return self._numbered("x", known)

    def _numbered(self, stem: str, known: Info) -> str:
        names = (f"{stem}{number}" for number in itertools.count(1))
        return next(name for name in names if self.fresh(name, known) == name)

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[str]:
        """The variables that hold a tensor now, the handiest first."""
        found = [
            name
            for name, known in reversed(self.held.items())
            if known.is_tensor and known.dtype and dtype in (None, known.dtype)
            if not (dtype and known.pinned)
        ]
        return iter(sorted(found, key=lambda name: name != "x"))


def suggestion(node: fx.Node) -> str | None:
    """A name by what the tensor is, or by what it is about to become."""
    if hint := notes(node).name:
        return identifier(hint)
    return hints.noun(node) or node.meta.get("destiny")


def foresee(graph: fx.Graph) -> None:
    """Note what values will become: steps towards `q`, or one of a row of peers."""
    for node in reversed(graph.nodes):
        steps = [n for n in node.all_input_nodes if n.op.startswith("call")]
        if len(steps) >= 3 and len({(n.op, n.target) for n in steps}) == 1:
            for step in steps:
                step.meta["peer"] = True
        ends = {
            None
            if user.op == "call_module"
            else notes(user).name or user.meta.get("destiny")
            for user in node.users
            if not info(user).host
        }
        if len(ends) == 1 and node.op != "placeholder":
            node.meta["destiny"] = ends.pop()


def _has_default_dtype(node: fx.Node) -> bool:
    """A choice between two numbers doesn't follow the model when that is cast."""
    choices = (isinstance(arg, int | float) for arg in node.args[1:])
    return op_name(node) == "where" and all(choices)


def _sort(known: Info) -> tuple[object, ...]:
    floating = known.dtype is None or known.dtype.is_floating_point
    return known.host, known.containers, known.parts is None, floating
