"""Decides which nodes get a statement, and which nest inside another's expression."""

import ast
import operator
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from onnx2fx.emit import syntax
from onnx2fx.emit.expressions import Expression, render
from onnx2fx.emit.variables import Suggestions
from onnx2fx.ir import control
from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.cache import CACHES
from onnx2fx.ir.containers import or_default, present
from onnx2fx.ir.nodes import bodies, info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover import roles
from onnx2fx.recover.roles import is_norm

LINE_LENGTH = 88
_MAX_DEPTH = 3
_MAX_LAYERS = 2
_SHORT = 14  # a variable in place of an expression this long saves nothing


@dataclass(eq=False)
class Statement:
    node: fx.Node
    # The nodes that each assigned variable holds; none for `_`.
    targets: list[list[fx.Node]]
    unpacks: bool = False
    reads_shape: bool = False  # `a, b = node.shape`
    # Known once all statements are: the variables that no later one reads, and the
    # targets that live long.
    dying: list[str] = field(default_factory=list)
    lasting: list[bool] = field(default_factory=list)


def plan(
    graph: fx.Graph,
    indent: int,
    overlong: Counter[fx.Node],
    suggest: Suggestions,
    names: Mapping[Any, str],
) -> tuple[list[Statement], set[fx.Node]]:
    """The statements in order, ending with the output, and the nested nodes."""
    statements = _statements(graph)
    alone = {s.node for s in statements if not s.unpacks}
    candidates = alone.intersection(n for u in graph.nodes for n in _may_nest_in(u))
    planner = _Planner(LINE_LENGTH - indent, candidates, overlong, suggest, names)
    for statement in statements:
        if not statement.reads_shape:
            planner.visit(statement)
    nested = planner.nested | set(filter(_is_member, graph.nodes))
    nested.update(graph.find_nodes(op="call_function", target=present))
    return [s for s in statements if s.reads_shape or s.node not in nested], nested


def _is_member(node: fx.Node) -> bool:
    """`self.weight` or `self.layers[1:]`, which never needs a variable."""
    return node.op == "get_attr" or (info(node).is_module and node.op != "placeholder")


def _statements(graph: fx.Graph) -> list[Statement]:
    statements, absorbed = [], set[fx.Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or _is_member(node) or node in absorbed:
            continue
        statement = _shape_read(node) or _unpacking(node) or Statement(node, [[node]])
        absorbed.update(n for target in statement.targets for n in target)
        statements.append(statement)
    return statements


def _shape_read(node: fx.Node) -> Statement | None:
    if op_name(node) != "size" or not isinstance(tensor := node.args[0], fx.Node):
        return None
    axes = _picks(tensor, "size")
    if (rank := info(tensor).rank) is None or len(axes) < 2 or min(axes) < 0:
        return None
    targets = [axes[axis] for axis in range(rank)]
    return Statement(tensor, targets, unpacks=True, reads_shape=True)


def _unpacking(node: fx.Node) -> Statement | None:
    parts = info(node).parts
    if parts is None:
        return None
    items = _picks(node, "getitem")
    complete = sum(map(len, items.values())) == len(node.users) and min(items) >= 0
    if not complete or (len(node.users) == 1 and not bodies(node)):
        return None
    return Statement(node, [items[index] for index in range(len(parts))], unpacks=True)


def _picks(node: fx.Node, name: str) -> defaultdict[int, list[fx.Node]]:
    picks = defaultdict(list)
    for user in node.users:
        if op_name(user) == name and isinstance(index := user.args[-1], int):
            picks[index].append(user)
    return picks


def _may_nest_in(user: fx.Node) -> list[fx.Node]:
    # The stream that a loop passes through submodules is a variable from the start.
    if user.target is present:
        return []
    if bodies(user) and notes(user).maker:
        return [
            n
            for n in user.all_input_nodes
            if info(n) == CACHES and n.target in (list, operator.getitem)
        ]
    uses = Counter[fx.Node]()
    fx.map_arg((user.args, user.kwargs), lambda node: uses.update([node]))
    captured = {n for body in bodies(user) for n in control.captured(user, body)}
    return [
        node
        for node, count in uses.items()
        if count == len(node.users) == 1
        and not (bodies(node) or node in captured)
        and node.target not in (or_default, assigned)
        and (user.op == "output" or not notes(node).name)
        # Reading a size late would keep its tensor alive, and its variable from reuse.
        and (
            op_name(node) != "size"
            or bodies(user)
            or max(node.all_input_nodes[0].users) >= user
        )
    ]


@dataclass
class _Planner:
    """Nests greedily, with stand-ins for the variables that aren't named yet."""

    width: int
    candidates: set[fx.Node]
    overlong: Counter[fx.Node]
    suggest: Suggestions
    names: Mapping[Any, str]
    nested: set[fx.Node] = field(default_factory=set)
    parts: dict[fx.Node, Expression] = field(default_factory=dict)
    stand_ins: dict[fx.Node, Expression] = field(default_factory=dict)

    def operand(self, node: fx.Node) -> Expression:
        if _is_member(node):
            return render(node, self)
        return self.parts[node] if node in self.nested else self._stand_in(node)

    def device(self) -> ast.expr:
        return syntax.dotted("x.device")

    def dtype(self, dtype: torch.dtype) -> ast.expr | None:
        return syntax.dotted("x.dtype") if dtype.is_floating_point else None

    def _stand_in(self, node: fx.Node) -> Expression:
        if node not in self.stand_ins:
            name = self.suggest(node) if info(node).is_tensor else roles.describe(node)
            self.stand_ins[node] = Expression(ast.Name(name or "x"))
        return self.stand_ins[node]

    def visit(self, statement: Statement) -> None:
        node = statement.node
        inner = [n for n in node.all_input_nodes if n in self.candidates]
        if node.target is or_default:  # the default gets a line of its own anyway
            self.nested.update(inner)
            self.parts[node] = render(node, self)
        elif node.op == "output" or bodies(node):
            self._fill_list(node, inner)
        else:
            self._nest(statement, [n for n in inner if not self._ends_a_step(n, node)])

    def _fill_list(self, node: fx.Node, inner: list[fx.Node]) -> None:
        """Several values on one line are all nested, or only the short ones are."""
        widths = [
            (self.parts[n] if n in self.candidates else self._stand_in(n)).width
            for n in node.all_input_nodes
        ]
        fits = len("return ") + sum(widths) + 2 * (len(widths) - 1) <= self.width
        whole = len(widths) == 1 or (fits and not self.overlong[node])
        self.nested.update(n for n in inner if whole or self.parts[n].width <= _SHORT)

    def _nest(self, statement: Statement, inner: list[fx.Node]) -> None:
        """Nest all operands, and then give the worst lines of their own as needed."""
        node, parts = statement.node, self.parts
        returned = node.graph.output_node()
        alone = returned in node.users and len(returned._input_nodes) == 1
        names = sum(self._stand_in(t[0]).width if t else 1 for t in statement.targets)
        before = len("return ") if alone else names + 2 * len(statement.targets) + 1
        self.nested.update(inner)
        parts[node] = render(node, self)

        def trim(order: list[fx.Node], is_fit: Callable[[Expression], bool]) -> bool:
            def fits_without(count: int) -> bool:
                self.nested.update(order[count:])
                self.nested.difference_update(order[:count])
                parts[node] = render(node, self)
                return is_fit(parts[node])

            if is_fit(parts[node]) or not order:
                return is_fit(parts[node])
            return fits_without(
                bisect_left(range(len(order)), True, 1, key=fits_without)
            )

        def worst(key: Callable[[fx.Node], Any]) -> list[fx.Node]:
            return sorted(
                filter(self.nested.__contains__, inner), key=key, reverse=True
            )

        if (
            inner
            and trim(
                worst(lambda n: parts[n].layers), lambda e: e.layers <= _MAX_LAYERS
            )
            and trim(worst(lambda n: parts[n].depth), lambda e: e.depth <= _MAX_DEPTH)
        ):
            long = worst(lambda n: (not info(n).host, parts[n].width))
            long = [n for n in long if parts[n].width > _SHORT]
            trim(long, lambda expression: before + expression.width <= self.width)
            excess = self.overlong[returned if alone else node]
            trim([n for n in long if n in self.nested][:excess], lambda _: False)

    def _ends_a_step(self, inner: fx.Node, outer: fx.Node) -> bool:
        """Whether a person would start a new line between these two."""
        if outer.op != "call_module" or not self.parts[inner].layers:
            return False
        paths = notes(inner).path, notes(outer).path
        listed = all(path and path[-1].isdigit() for path in paths)
        if listed and (paths[0][:-1] == paths[1][:-1] or len(outer.args) > 1):
            return True
        # The statements for a named operand would come between the call and its use.
        named = [n for n in outer.all_input_nodes if notes(n).name]
        if any(n.op != "placeholder" for n in named) or len(outer.args) > 2:
            return True
        # After `relu(conv(x))`, if another such step follows.
        more = any(has(u, Trait.ACTIVATION) or is_norm(u) for u in outer.users)
        return more and not is_norm(outer) and inner.target is not operator.getitem
