"""Applies rules: a pattern, and a replacement that may decline with None.

    @RULES.add(lambda x: x * x.sigmoid())
    def silu(x: Tensor) -> Tensor:
        return call(F.silu, x)

The replacement takes the pattern's variables by name, and the matched value as `root`.
Its annotations are conditions: `eps: float` matches only a literal number.
"""

from __future__ import annotations

import inspect
import re
import typing
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from onnx2fx.graph.builder import Builder, active
from onnx2fx.graph.dims import Sym
from onnx2fx.graph.nodes import info, op_name, replace
from onnx2fx.graph.notes import Notes, notes
from onnx2fx.graph.scalars import HostList, Scalar
from onnx2fx.graph.values import Tensor
from onnx2fx.rules.pattern import (
    Bindings,
    Call,
    Pattern,
    Variable,
    arguments,
    is_number,
    matches,
    operand_names,
    root_names,
)

Replacement = TypeVar("Replacement", bound=Callable[..., Tensor | None])
_MAX_ROUNDS = 8


@dataclass(frozen=True)
class Rule:
    pattern: Pattern
    replacement: Callable[..., Tensor | None]
    types: dict[str, Any]
    shared: bool
    anchor: str | None
    operands: frozenset[str] | None  # rules out most nodes, without matching


class Rules:
    def __init__(self, *included: Rules) -> None:
        self.by_root: defaultdict[str, list[Rule]] = defaultdict(list)
        for rules in included:
            for name, listed in rules.by_root.items():
                self.by_root[name] += listed

    def add(
        self,
        pattern: Callable[..., Any],
        *,
        shared: bool = False,
        anchor: str | None = None,
    ) -> Callable[[Replacement], Replacement]:
        """Register a replacement for `pattern`.

        It fires only if nothing else uses the intermediate values, unless `shared`.
        New nodes belong to the module of the matched call `anchor`, or of the root.
        """
        tree = pattern(*map(Variable, inspect.signature(pattern).parameters))

        def register(replacement: Replacement) -> Replacement:
            hints = typing.get_type_hints(replacement)
            types = {name: hint for name, hint in hints.items() if name != "return"}
            operands = operand_names(tree)
            for name in root_names(tree):
                rule = Rule(tree, replacement, types, shared, anchor, operands)
                self.by_root[name].append(rule)
            return replacement

        return register

    def apply(self, graph: fx.Graph) -> None:
        # One sweep does nearly all. Another finds values that have ceased to escape.
        for _ in range(_MAX_ROUNDS):
            if not self._sweep(graph):
                break

    def _sweep(self, graph: fx.Graph) -> bool:
        changed = False
        editor = Editor(graph)
        pending = list(reversed(graph.nodes))
        with editor.activate():
            while pending:
                node = pending.pop()
                if node._erased:
                    continue
                editor.note(node)
                rules = self.by_root.get(op_name(node), ())
                fixed = info(node).host or notes(node).random
                if rules and not fixed and not is_mutated(node):
                    operands = set(map(op_name, node.all_input_nodes))
                    for rule in rules:
                        if rule.operands and rule.operands.isdisjoint(operands):
                            continue
                        if (added := _fire(rule, node, editor)) is not None:
                            pending += reversed(added)
                            changed = True
                            break
        return changed


class Editor(Builder):
    """A builder for the middle of a graph. It reuses only sizes that are in reach."""

    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.added: list[fx.Node] = []
        self.place: fx.Node | None = None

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


def wrap(value: Any) -> Any:
    """`value` with a proxy in place of each node."""

    def proxy(node: fx.Node) -> Any:
        if not info(node).host:
            return Tensor(node)
        return Scalar(node) if info(node).shape == () else HostList(node)

    return fx.map_arg(value, proxy)


def inputs_of(value: Any, *names: str) -> tuple[Any, ...] | None:
    """The arguments of `value`, if it is the result of one of these calls."""
    if not isinstance(value, Tensor) or op_name(value.node) not in names:
        return None
    found = None if notes(value.node).random else arguments(value.node)
    return found and tuple(wrap(found))


def used_once(x: Tensor) -> bool:
    return len(x.node.users) == 1


def same_module(a: fx.Node, b: fx.Node) -> bool:
    """False if merging the nodes could make one of several repeated blocks differ."""
    return _repeats(a) == _repeats(b)


def _repeats(node: fx.Node) -> list[str]:
    """The indices in the path of the node's module, such as the 3 of `layer.3`."""
    if (source := notes(node).origin) is None:
        return []
    scopes = source.metadata.get("pkg.torch.onnx.name_scopes", "").rpartition(",")[0]
    return re.findall(r"\.\d+", scopes or source.name.rpartition("/")[0])


def is_in_place(node: fx.Node) -> bool:
    name = op_name(node)
    return name == "setitem" or (node.op == "call_method" and name.endswith("_"))


def is_mutated(node: fx.Node) -> bool:
    return any(is_in_place(user) and user.args[0] is node for user in node.users)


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


def _fire(rule: Rule, root: fx.Node, editor: Editor) -> list[fx.Node] | None:
    """Replace `root` if the rule allows; return the new nodes."""
    for bound in matches(rule.pattern, root, {}):
        inner = [node for key, node in bound.items() if isinstance(key, Call)]
        if not rule.shared and _escapes(inner, root):
            continue
        if (given := _given(rule, bound, root)) is None:
            continue
        owner = next((node for node in inner if op_name(node) == rule.anchor), root)
        editor.added = []
        with before(root, owner):
            result = rule.replacement(**given)
        if result is not None:
            if result.node in editor.added:
                _inherit_type(result.node, root)
            substitute(root, result.node)
        erase_unused(editor.added)
        if result is not None:
            return editor.added
    return None


def _escapes(inner: list[fx.Node], root: fx.Node) -> bool:
    return any(
        user not in inner for node in inner if node is not root for user in node.users
    )


def _given(rule: Rule, bound: Bindings, root: fx.Node) -> dict[str, Any] | None:
    values = {key.name: v for key, v in bound.items() if isinstance(key, Variable)}
    values["root"] = root
    given = {name: wrap(values[name]) for name in rule.types if name in values}
    fits = all(_fits(value, rule.types[name]) for name, value in given.items())
    return given if fits else None


def _fits(value: Any, hint: Any) -> bool:
    if hint is Tensor:
        return isinstance(value, Tensor) and not value.info.containers
    if hint is float:
        return is_number(value)
    if typing.get_origin(hint) is tuple:
        item = typing.get_args(hint)[0]
        return isinstance(value, tuple | list) and all(_fits(v, item) for v in value)
    return hint is Any or isinstance(value, hint)


def _inherit_type(new: fx.Node, old: fx.Node) -> None:
    """Later nodes were typed from the old one, so its sizes are the ones to keep."""
    known = info(old)
    if known.dtype is not None or known.parts is not None:
        shape = info(new).shape
        notes(new).type = known
        if known.shape is None and shape is not None:
            Tensor(new).typed(shape=shape)
