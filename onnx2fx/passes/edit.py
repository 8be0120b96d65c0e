"""Reads and changes the middle of a finished graph."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import fx

from onnx2fx.ir.builder import Builder, active
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.nodes import info, replace
from onnx2fx.ir.notes import Notes, notes
from onnx2fx.ir.ops import op_named, op_of
from onnx2fx.ir.scalars import HostList, Scalar
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.pattern import arguments

Answer = TypeVar("Answer")


class Editor(Builder):
    """A builder for the middle of a graph. It reuses only sizes that are in reach."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.added: list[fx.Node] = []
        self.place: fx.Node | None = None
        self.memo: dict[Hashable, Any] = {}

    def add(self, *args: Any, **kwargs: Any) -> fx.Node:
        self.added.append(super().add(*args, **kwargs))
        return self.added[-1]

    def note(self, node: fx.Node) -> None:
        self.place = None
        self.note_sizes(node)
        value = info(node).value
        if isinstance(value, Sym) and not self.integer(value):
            self.integers[value] = node

    def origin(self, dim: Sym) -> tuple[fx.Node, int] | None:
        found = self.origins.get(dim)
        return found if found and self._in_reach(found[0]) else None

    def integer(self, dim: Sym) -> fx.Node | None:
        found = self.integers.get(dim)
        return found if found and self._in_reach(found) else None

    def _in_reach(self, node: fx.Node) -> bool:
        return not node._erased and (self.place is None or node < self.place)


@contextmanager
def before(node: fx.Node, owner: fx.Node | None = None) -> Iterator[None]:
    """Add nodes just before `node`, in the module of `owner` or else in its own."""
    editor = active()
    assert isinstance(editor, Editor)
    enclosing = editor.place, editor.notes
    editor.place, editor.notes = node, Notes(origin=notes(owner or node).origin)
    try:
        with node.graph.inserting_before(node):
            yield
    finally:
        editor.place, editor.notes = enclosing


def per_sweep(key: Hashable, compute: Callable[[], Answer]) -> Answer:
    """For a question about a wide node, which each of its users would ask again."""
    editor = active()
    assert isinstance(editor, Editor)
    if key not in editor.memo:
        editor.memo[key] = compute()
    answer: Answer = editor.memo[key]
    return answer


def wrap(value: Any) -> Any:
    """`value` with a proxy in place of each node."""

    def proxy(node: fx.Node) -> Any:
        if not info(node).host:
            return Tensor(node)
        return Scalar(node) if info(node).shape == () else HostList(node)

    return fx.map_arg(value, proxy)


def inputs_of(value: Any, *names: str) -> tuple[Any, ...] | None:
    """The arguments of `value`, if it is the result of one of these calls."""
    ops = [op_named(name) for name in names]
    if not isinstance(value, Tensor) or op_of(value.node) not in ops:
        return None
    found = None if notes(value.node).random else arguments(value.node)
    return found and tuple(wrap(found))


def used_once(x: Tensor) -> bool:
    return len(x.node.users) == 1


def same_module(a: fx.Node, b: fx.Node) -> bool:
    """False if merging the nodes could make one of several repeated blocks differ."""
    first, second = notes(a).origin, notes(b).origin
    return (first.indices if first else ()) == (second.indices if second else ())


def module_of(node: fx.Node) -> str:
    """The PyTorch module that the file puts a node in; empty if it names none."""
    origin = notes(node).origin
    return origin.module if origin else ""


def substitute(old: fx.Node, new: fx.Node) -> None:
    """Replace `old`, and erase it with all that only it needed."""
    replace(old, new)
    if notes(old).name:
        notes(new).name = notes(new).name or notes(old).name
    erase_unused([old])


def erase_unused(nodes: Iterable[fx.Node]) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not (node.users or node._erased or node.op == "placeholder"):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def equate(graph: fx.Graph, old: Dim | None, new: Dim | None, kept: Dim | None) -> None:
    """Tell all nodes that the size `old` has turned out to be `new`."""
    if not isinstance(old, Sym) or new is None or old in (new, kept):
        return
    for node in graph.nodes:
        known = info(node)
        if known.shape and old in known.shape:
            shape = tuple(new if dim == old else dim for dim in known.shape)
            notes(node).type = dataclasses.replace(known, shape=shape)
        elif known.value == old:
            notes(node).type = dataclasses.replace(known, value=new)
