"""Applies rules: a pattern, and a replacement that may decline with None.

    @RULES.add(lambda x: x * x.sigmoid())
    def silu(x: Tensor) -> Tensor:
        return call(F.silu, x)

The replacement takes the pattern's variables by name, and the matched value as `root`.
Its annotations are conditions: `eps: float` matches only a literal number.
"""

from __future__ import annotations

import inspect
import typing
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import op_named
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import Editor, before, erase_unused, substitute, wrap
from onnx2fx.passes.pattern import (
    Bindings,
    Call,
    Pattern,
    Variable,
    is_number,
    matches,
    operand_names,
    root_names,
)
from onnx2fx.passes.relays import spread_operands
from onnx2fx.passes.tracing import TRACE

Replacement = TypeVar("Replacement", bound=Callable[..., Tensor | None])
RULE_NAMES: set[str] = set()
_MAX_ROUNDS = 8
_SPARE_GENERATIONS = 100


class RuleError(RuntimeError):
    """A fault in a rule, not in the model."""


@dataclass(frozen=True)
class Rule:
    name: str  # such as "activations.silu"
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
        anchor = anchor and op_named(anchor).name
        tree = pattern(*map(Variable, inspect.signature(pattern).parameters))

        def register(replacement: Replacement) -> Replacement:
            name = f"{replacement.__module__.rpartition('.')[2]}.{replacement.__name__}"
            types = typing.get_type_hints(replacement)
            types.pop("return", None)
            operands = operand_names(tree)
            rule = Rule(name, tree, replacement, types, shared, anchor, operands)
            RULE_NAMES.add(name)
            for root in root_names(tree):
                self.by_root[root].append(rule)
            return replacement

        return register

    def apply(self, graph: fx.Graph) -> bool:
        """Whether any rule fired."""
        # One sweep does nearly all. Another finds values that have ceased to escape.
        for count in range(_MAX_ROUNDS):
            if not self._sweep(graph):
                return count > 0
        return True

    def _sweep(self, graph: fx.Graph) -> bool:
        changed = False
        editor = Editor(graph)
        # With each node, the number of rewrites in a row that led to it.
        pending = [(node, 0) for node in reversed(graph.nodes)]
        limit = len(pending) + _SPARE_GENERATIONS
        with editor.activate(), spread_operands(graph) as restore:
            while pending:
                node, generation = pending.pop()
                if node._erased:
                    continue
                restore(node)
                editor.note(node)
                if rule := self._rewrite(node, editor):
                    if generation > limit:
                        raise RuleError(f"{rule.name} matches its own result for ever")
                    pending += [(new, generation + 1) for new in reversed(editor.added)]
                    changed = True
        return changed

    def _rewrite(self, node: fx.Node, editor: Editor) -> Rule | None:
        rules = self.by_root.get(op_name(node))
        if rules and not info(node).host and not notes(node).random:
            operands = set(map(op_name, node.all_input_nodes))
            for rule in rules:
                may_match = not rule.operands or not rule.operands.isdisjoint(operands)
                if may_match and _fire(rule, node, editor):
                    return rule
        return None


def _fire(rule: Rule, root: fx.Node, editor: Editor) -> bool:
    """Replace `root` if the rule allows. The new nodes are then `editor.added`."""
    trace = TRACE.get()
    if not trace.allows(rule.name):
        return False
    for bound in matches(rule.pattern, root, {}):
        inner = [node for key, node in bound.items() if isinstance(key, Call)]
        if not rule.shared and _escapes(inner, root):
            trace.decline(rule.name, root, "an intermediate value is used elsewhere")
            continue
        given = _given(rule, bound, root)
        if misfit := next((n for n in given if not _fits(given[n], rule.types[n])), ""):
            trace.decline(rule.name, root, f"`{misfit}` doesn't fit its annotation")
            continue
        owner = next((node for node in inner if op_name(node) == rule.anchor), root)
        editor.added = []
        with before(root, owner):
            result = trace.attempt(rule.name, root, rule.replacement, given)
        if result is not None:
            _check_result(rule, result.node, root)
            if result.node in editor.added:
                _inherit_type(result.node, root)
            substitute(root, result.node)
        erase_unused(editor.added)
        if result is not None:
            return True
    return False


def _escapes(inner: list[fx.Node], root: fx.Node) -> bool:
    return any(
        user not in inner for node in inner if node is not root for user in node.users
    )


def _given(rule: Rule, bound: Bindings, root: fx.Node) -> dict[str, Any]:
    values = {key.name: v for key, v in bound.items() if isinstance(key, Variable)}
    values["root"] = root
    return {name: wrap(values[name]) for name in rule.types if name in values}


def _fits(value: Any, hint: Any) -> bool:
    if hint is Tensor:
        return isinstance(value, Tensor) and not value.info.containers
    if hint is float:
        return is_number(value)
    if typing.get_origin(hint) is tuple:
        item = typing.get_args(hint)[0]
        return isinstance(value, tuple | list) and all(_fits(v, item) for v in value)
    return hint is Any or isinstance(value, hint)


def _check_result(rule: Rule, new: fx.Node, old: fx.Node) -> None:
    if new is old:
        raise RuleError(f"{rule.name} returns what it matched; decline with None")
    a, b = info(old), info(new)
    sizes = zip(a.shape or (), b.shape or (), strict=False)
    pairs: list[tuple[Any, Any]] = [(a.dtype, b.dtype), (a.rank, b.rank)]
    pairs += [(x, y) for x, y in sizes if isinstance(x, int) and isinstance(y, int)]
    if a.host != b.host or any(None not in (x, y) and x != y for x, y in pairs):
        raise RuleError(
            f"{rule.name} replaces {a.dtype} {a.shape} with {b.dtype} {b.shape},"
            f" at {notes(old).origin}"
        )


def _inherit_type(new: fx.Node, old: fx.Node) -> None:
    """Later nodes were typed from the old one, so its sizes are the ones to keep."""
    known = info(old)
    if known.dtype is not None or known.parts is not None:
        shape = info(new).shape
        notes(new).type = known
        if known.shape is None and shape is not None:
            Tensor(new).typed(shape=shape)
