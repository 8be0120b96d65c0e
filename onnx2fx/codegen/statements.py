"""Decides which nodes get a statement, and which nest inside another's expression."""

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.codegen.expressions import Expression, render
from onnx2fx.codegen.variables import suggestion
from onnx2fx.graph.containers import present
from onnx2fx.graph.nodes import bodies, info, op_name
from onnx2fx.graph.notes import notes
from onnx2fx.structure import hints
from onnx2fx.structure.kinds import ACTIVATIONS, is_norm
from onnx2fx.structure.layout import each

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


def plan(
    graph: fx.Graph, indent: int, overlong: Counter[fx.Node]
) -> tuple[list[Statement], set[fx.Node]]:
    """The statements in order, ending with the output, and the nested nodes."""
    statements = _statements(graph)
    alone = {s.node for s in statements if not s.unpacks and _may_nest(s.node)}
    planner = _Planner(LINE_LENGTH - indent, alone, overlong)
    for statement in statements:
        if not statement.reads_shape:
            planner.visit(statement)
    nested = planner.nested | set(graph.find_nodes(op="get_attr"))
    nested.update(graph.find_nodes(op="call_function", target=present))
    return [s for s in statements if s.reads_shape or s.node not in nested], nested


def _statements(graph: fx.Graph) -> list[Statement]:
    statements, absorbed = [], set[fx.Node]()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") or node in absorbed:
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


def _may_nest(node: fx.Node) -> bool:
    if len(node.users) != 1 or bodies(node) or node.target is each:
        return False
    [user] = node.users
    if user.target is present:
        return False
    if notes(node).name and user.op != "output":
        return False
    operands: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), operands.append)
    if operands.count(node) > 1:
        return False
    if bodies(user):
        # A condition, a trip count or an initial value, but not a capture.
        captured: Any = user.args[-len(bodies(user)) :]
        return not any(node in each_list for each_list in captured)
    if user.target is each:
        return False
    # Reading a size late would keep its tensor alive, and its variable from reuse.
    return op_name(node) != "size" or any(
        later >= user for later in node.all_input_nodes[0].users
    )


class _Planner:
    """Nests greedily, with stand-ins for the variables that aren't named yet."""

    def __init__(
        self, width: int, candidates: set[fx.Node], overlong: Counter[fx.Node]
    ) -> None:
        self.width, self.candidates, self.overlong = width, candidates, overlong
        self.nested: set[fx.Node] = set()
        self.expressions: dict[fx.Node, Expression] = {}

    def operand(self, node: fx.Node) -> Expression:
        if node.op == "get_attr":
            return render(node, self)
        return self.expressions[node] if node in self.nested else _stand_in(node)

    def device(self) -> str:
        return "x.device"

    def dtype(self, dtype: torch.dtype) -> str:
        return "x.dtype" if dtype.is_floating_point else str(dtype)

    def visit(self, statement: Statement) -> None:
        node = statement.node
        inner = [n for n in node.all_input_nodes if n in self.candidates]
        if node.op == "output" or bodies(node):
            self._fill_list(node, inner)
        elif node.target is not each:
            self._nest(statement, [n for n in inner if not self._ends_a_step(n, node)])

    def _fill_list(self, node: fx.Node, inner: list[fx.Node]) -> None:
        """Several values on one line are all nested, or none is."""
        texts = [
            self.expressions[n].text if n in inner else _stand_in(n).text
            for n in node.all_input_nodes
        ]
        fits = (
            len(f"return {', '.join(texts)}") <= self.width and not self.overlong[node]
        )
        if fits or len(texts) == 1:
            self.nested.update(inner)
        else:
            self.nested.update(
                n for n in inner if len(self.expressions[n].text) <= _SHORT
            )

    def _nest(self, statement: Statement, inner: list[fx.Node]) -> None:
        node = statement.node
        self.nested.update(inner)
        names = [
            _stand_in(target[0]).text if target else "_" for target in statement.targets
        ]
        returned = next((user for user in node.users if user.op == "output"), None)
        alone = returned is not None and len(returned.all_input_nodes) == 1
        room = self.width - len("return " if alone else f"{', '.join(names)} = ")
        excess = self.overlong[returned if returned and alone else node]
        while True:
            expression = self.expressions[node] = render(node, self)
            worst = self._worst(expression, inner, room)
            if not worst and excess:
                worst, excess = self._worst(expression, inner, 0), excess - 1
            if not worst:
                return
            inner.remove(worst)
            self.nested.remove(worst)

    def _worst(
        self, expression: Expression, inner: list[fx.Node], room: int
    ) -> fx.Node | None:
        """The operand to give a line of its own, if the expression is too much."""
        parts = self.expressions
        if expression.layers > _MAX_LAYERS:
            return max(inner, key=lambda node: parts[node].layers, default=None)
        if expression.depth > _MAX_DEPTH:
            return max(inner, key=lambda node: parts[node].depth, default=None)
        long = [node for node in inner if len(parts[node].text) > _SHORT]
        if len(expression.text) > room and long:
            return max(long, key=lambda n: (not info(n).host, len(parts[n].text)))
        return None

    def _ends_a_step(self, inner: fx.Node, outer: fx.Node) -> bool:
        """Whether a person would start a new line between these two."""
        if outer.op != "call_module" or not self.expressions[inner].layers:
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
        more = any(op_name(u) in ACTIVATIONS or is_norm(u) for u in outer.users)
        return more and not is_norm(outer) and inner.target is not operator.getitem


def _stand_in(node: fx.Node) -> Expression:
    is_tensor = info(node).is_tensor
    return Expression((suggestion(node) if is_tensor else hints.describe(node)) or "x")
