"""Chooses variable names. A name is reused once its value is dead."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx

from onnx2fx.graph.dims import Sym
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import info, op_name
from onnx2fx.structure.identifiers import identifier, singular, snake_case, unique

_STREAMS = ("x", "h", "y", "z")
_AXES = {
    2: ("rows", "columns"),
    3: ("batch", "length", "width"),
    4: ("batch", "channels", "height", "width"),
    5: ("batch", "channels", "depth", "height", "width"),
}
_NOUNS = {
    "arange": "positions",
    "cos": "cos",
    "sin": "sin",
    "softmax": "probabilities",
    "mean": "mean",
    "var": "variance",
    "sum": "total",
    "zeros": "zeros",
    "ones": "ones",
    "sigmoid": "gate",
}
_VIEWS = {"getitem", "unsqueeze", "squeeze", "to", "expand", "reshape", "flatten"}


@dataclass
class Variables:
    reserved: frozenset[str]
    names: dict[fx.Node, str] = field(default_factory=dict)
    live: set[str] = field(default_factory=set)
    # What each name holds now, dead or alive, latest last.
    held: dict[str, Info] = field(default_factory=dict)

    def nested(self, assignable: Iterable[str] = ()) -> Variables:
        """For an indented block, which leaves all but the `assignable` names alone."""
        protected = (self.live | self.held.keys()) - set(assignable)
        return Variables(self.reserved, self.names, protected, dict(self.held))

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
        if hint := node.meta.get("name"):
            return self.fresh(identifier(hint), known)
        if not known.is_tensor:
            return self.fresh(describe(node), known)
        dying = [name for name in dying if _sort(self.held[name]) == _sort(known)]
        noun = _noun(node)
        if noun is None and not lasting:
            if any(name in _STREAMS for name in dying) or not dying:
                free = (name for name in _STREAMS if self.fresh(name, known) == name)
                return next(free, None) or self.fresh(describe(node), known)
            return dying[0] if _keeps_meaning(node) else self.choose(node, [], False)
        kept = [name for name in dying if name not in _STREAMS]
        if kept and noun is None and _keeps_meaning(node):
            return kept[0]
        return self.fresh(noun or describe(node), known)

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[str]:
        """The variables that hold a tensor now, the handiest first."""
        found = [
            name
            for name, known in reversed(self.held.items())
            if known.is_tensor and known.dtype and dtype in (None, known.dtype)
        ]
        return iter(sorted(found, key=lambda name: name != "x"))


def describe(node: fx.Node) -> str:
    """A name that says what the value is, or where it comes from."""
    known = info(node)
    if known.host:
        return _host_name(node)
    if "sequence" in known.containers:
        return "tensors"
    if known.parts is not None:
        return "state"
    origin = node
    while op_name(origin) == "getitem" and isinstance(origin.args[0], fx.Node):
        origin = origin.args[0]
    if origin is not node and op_name(origin) in ("split", "chunk", "unbind"):
        return "part"
    if (path := origin.meta.get("path")) and origin.op != "get_attr":
        word = next((atom for atom in reversed(path) if not atom.isdigit()), "")
        if len(word) > 2 and word not in ("model", "self"):
            word = snake_case(singular(word))
            return identifier(word + path[-1] if path[-1].isdigit() else word)
    return "features"


def _noun(node: fx.Node) -> str | None:
    """What a tensor is, if that is plain from the op that makes it or its dtype."""
    dtype, origin = info(node).dtype, node
    while op_name(origin) in _VIEWS and isinstance(inner := origin.args[0], fx.Node):
        if len(inner.users) > 1:
            break
        origin = inner
    noun = _NOUNS.get(op_name(origin))
    if dtype == torch.bool:
        return "mask"
    if dtype in (torch.int64, torch.int32):
        return noun or "indices"
    return noun


def _keeps_meaning(node: fx.Node) -> bool:
    """Whether the result is still what its operand's name says, such as `q`."""
    return node.op != "call_module" and op_name(node) not in (
        "scaled_dot_product_attention",
        "matmul",
        "linear",
        "cat",
    )


def _host_name(node: fx.Node) -> str:
    known = info(node)
    if known.shape != ():
        return "sizes"
    if known.value is None:
        return "flag" if known.dtype == torch.bool else "number"
    if isinstance(known.value, Sym) and (name := declared_name(known.value)):
        return name
    if op_name(node) == "size" and isinstance(tensor := node.args[0], fx.Node):
        names, axis = _AXES.get(info(tensor).rank or 0), node.args[1]
        return names[axis] if names and isinstance(axis, int) else "size"
    operands = {_host_name(n) for n in node.all_input_nodes if info(n).host}
    return operands.pop() if len(operands) == 1 else "size"


def declared_name(dim: Sym) -> str | None:
    """What the model's inputs call a size, unless that is a made-up name."""
    members = dim.atom.broadcast_of if dim.atom else ()
    for candidate in (dim, *sorted(members, key=lambda member: member.ages)):
        name = candidate.name or ""
        if re.fullmatch(r"[A-Za-z][A-Za-z_ ]{0,23}", name):
            return identifier(snake_case(name))
    return None


def _sort(known: Info) -> tuple[object, ...]:
    floating = known.dtype is None or known.dtype.is_floating_point
    return known.host, known.containers, known.parts is None, floating
