"""Adds nodes to a graph, and remembers where each run-time size can be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import fx

from onnx2fx.ir.control import add_placeholder
from onnx2fx.ir.dims import Sym
from onnx2fx.ir.folding import Folder
from onnx2fx.ir.infer import infer
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.steps import Step

_ACTIVE: ContextVar[Builder] = ContextVar("builder")


def active() -> Builder:
    return _ACTIVE.get()


class Builder:
    def __init__(self, graph: fx.Graph, parent: Builder | None = None) -> None:
        self.graph, self.parent = graph, parent
        self.notes = Notes()  # new nodes take their origin and `random` from it
        self.captures: dict[fx.Node, fx.Node] = {}  # outer node: placeholder
        self.captured: dict[fx.Node, fx.Node] = {}  # the other way round
        self.integers: dict[Sym, fx.Node] = {}
        self.origins: dict[Sym, tuple[fx.Node, int]] = {}
        self.warnings: list[str] = parent.warnings if parent else []
        # Given each ONNX node and its inputs; returns the inputs to use instead.
        self.adapt: Callable[..., Any] | None = parent.adapt if parent else None
        self.root: Builder = parent.root if parent else self
        self.steps: list[Step] = parent.steps if parent else []
        self.folder = Folder()  # the root's serves all
        self.unread: set[str] = set()  # ONNX values that nothing uses, in the root

    @contextmanager
    def activate(self) -> Iterator[Builder]:
        """Make this the builder that `call` and the proxies' operators add to."""
        token = _ACTIVE.set(self)
        try:
            yield self
        finally:
            _ACTIVE.reset(token)

    def add(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        known: Info | None = None,
    ) -> fx.Node:
        if self.parent:
            args, kwargs = fx.map_arg((args, kwargs), self.local)
        noted = Notes(origin=self.notes.origin, random=self.notes.random)
        node = create(self.graph, op, target, args, kwargs, noted)
        notes(node).type = known or infer(node)
        return node

    def placeholder(self, known: Info) -> fx.Node:
        node = self.graph.placeholder("value")
        node.target = node.name
        notes(node).type = known
        self.note_sizes(node)
        return node

    def local(self, node: fx.Node) -> fx.Node:
        """`node`, or the placeholder that captures it from an enclosing graph."""
        if node.graph is self.graph:
            return node
        assert self.parent
        outer = self.parent.local(node)
        if outer not in self.captures:
            inner = add_placeholder(
                self.graph, outer, next(reversed(self.captured), None)
            )
            self.captures[outer], self.captured[inner] = inner, outer
        return self.captures[outer]

    def note_sizes(self, node: fx.Node) -> None:
        """Sizes are read from the first tensor that has them, which frees the rest."""
        if info(node).is_tensor:
            for axis, dim in enumerate(info(node).shape or ()):
                if isinstance(dim, Sym) and not self.origin(dim):
                    self.origins[dim] = node, axis

    def origin(self, dim: Sym) -> tuple[fx.Node, int] | None:
        return self.origins.get(dim) or (
            self.parent.origin(dim) if self.parent else None
        )

    def integer(self, dim: Sym) -> fx.Node | None:
        """The host node that already has this value."""
        return self.integers.get(dim) or (
            self.parent.integer(dim) if self.parent else None
        )
