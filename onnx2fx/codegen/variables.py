"""Chooses variable names. A name is reused once its value is dead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import info, op_name
from onnx2fx.structure import hints
from onnx2fx.structure.identifiers import identifier, unique

_STREAMS = ("x", "h", "y", "z")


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
        self.names.update(dict.fromkeys(nodes, name))
        self.live.add(name)
        self.held.pop(name, None)
        self.held[name] = known
        return name

    def fresh(self, wanted: str, known: Info) -> str:
        """`wanted`, numbered if it is in use or holds another sort of value."""
        other = {n for n, held in self.held.items() if _sort(held) != _sort(known)}
        return unique(wanted, self.reserved, self.live, other)

    def choose(self, node: fx.Node, dying: list[str], lasting: bool) -> str:
        """A name for `node`, whose statement is the last to read the `dying` ones."""
        known = info(node)
        if (name := self.wanted.get(node)) and name not in self.live:
            return name
        if hint := node.meta.get("name"):
            return self.fresh(identifier(hint), known)
        if not known.is_tensor:
            return self.fresh(hints.describe(node), known)
        dying = [name for name in dying if _sort(self.held[name]) == _sort(known)]
        noun = hints.noun(node)
        if noun is None and not lasting:
            if any(name in _STREAMS for name in dying) or not dying:
                free = (name for name in _STREAMS if self.fresh(name, known) == name)
                return next(free, None) or self.fresh(hints.describe(node), known)
            return dying[0] if _keeps_meaning(node) else self.choose(node, [], False)
        kept = [name for name in dying if name not in _STREAMS]
        if kept and noun is None and _keeps_meaning(node):
            return kept[0]
        return self.fresh(noun or hints.describe(node), known)

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[str]:
        """The variables that hold a tensor now, the handiest first."""
        found = [
            name
            for name, known in reversed(self.held.items())
            if known.is_tensor and known.dtype and dtype in (None, known.dtype)
        ]
        return iter(sorted(found, key=lambda name: name != "x"))


def _keeps_meaning(node: fx.Node) -> bool:
    """Whether the result is still what its operand's name says, such as `q`."""
    return node.op != "call_module" and op_name(node) not in (
        "scaled_dot_product_attention",
        "matmul",
        "linear",
        "cat",
    )


def _sort(known: Info) -> tuple[object, ...]:
    floating = known.dtype is None or known.dtype.is_floating_point
    return known.host, known.containers, known.parts is None, floating
