"""Decides which nodes get a statement, and which nest inside another's expression."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.codegen.expressions import Expression, render
from onnx2fx.graph.containers import present
from onnx2fx.graph.nodes import bodies, info, op_name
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


def plan(graph: fx.Graph, indent: int) -> tuple[list[Statement], set[fx.Node]]:
    """The statements in order, ending with the output, and the nested nodes."""
    statements = _statements(graph)
    alone = {s.node for s in statements if not s.unpacks and _may_nest(s.node)}
    planner = _Planner(LINE_LENGTH - indent, alone)
    for statement in statements:
        if not statement.reads_shape:
            planner.visit(statement)
    nested = planner.nested | set(graph.find_nodes(op="get_attr"))
    nested.update(graph.find_nodes(op="call_function", target=present))
    return [s for s in statements if s.reads_shape or s.node not in nested], nested


def _statements(graph: fx.Graph) -> list[Statement]:
    statements, absorbed = [], set()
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
    if "name" in node.meta and user.op != "output":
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

    def __init__(self, width: int, candidates: set[fx.Node]) -> None:
        self.width, self.candidates = width, candidates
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
            room = self.width - len("return ") - 4 * len(node.all_input_nodes[1:])
            for each_node in inner:
                if (length := len(self.expressions[each_node].text)) <= room or len(
                    inner
                ) == 1:
                    self.nested.add(each_node)
                    room -= length
            return
        if node.target is each:
            return
        inner = [n for n in inner if not self._ends_a_step(n, node)]
        self.nested.update(inner)
        room = (
            self.width
            - sum(len(_stand_in(t[0]).text) + 2 if t else 3 for t in statement.targets)
            - 1
        )
        if any(user.op == "output" for user in node.users):
            room = min(room, self.width - len("return "))
        while True:
            expression = self.expressions[node] = render(node, self)
            if not (worst := self._worst(expression, inner, room)):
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
        """Break after `relu(conv(x))` if more follows, and before a residual's sum."""
        if outer.op != "call_module" or not self.expressions[inner].layers:
            return False
        if is_norm(outer):
            return False
        continues = any(
            op_name(user) in ACTIVATIONS or is_norm(user) for user in outer.users
        )
        return continues and inner.target is not operator.getitem


def _stand_in(node: fx.Node) -> Expression:
    known = info(node)
    name = getattr(known.value, "name", None) or "length" if known.host else "x"
    return Expression(node.meta.get("name") or name)
