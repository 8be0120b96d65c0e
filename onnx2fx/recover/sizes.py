"""Each call reads the sizes that it needs from its own tensors, where it can.

Exporters read a size once and share it among all layers. Left so, the first layer
would differ from the rest, and every `forward` would take a row of integers.
"""

from collections.abc import Iterable
from typing import Any

from torch import fx

from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.recover.dataflow import Dataflow
from onnx2fx.recover.groups import Group

Use = tuple[fx.Node, fx.Node]  # a step, and a size that it takes


def localise(root: Group, flow: Dataflow, output: fx.Node) -> dict[fx.Node, Group]:
    """Returns the call that computes each step, and each size that is now in use."""
    homes = {step: group for group, _ in root.walk() for step in group.own_steps}
    reader = _Reader(root, flow, homes, output)
    reader.offer(output.graph.find_nodes(op="placeholder"), reader.arguments)
    reader.visit()
    for size in filter(flow.sizes.__contains__, output.all_input_nodes):
        reader.serve(output, size)  # a body may return one
    return homes


class _Reader:
    def __init__(
        self, group: Group, flow: Dataflow, homes: dict[fx.Node, Group], output: fx.Node
    ) -> None:
        self.group, self.flow, self.homes, self.output = group, flow, homes, output
        self.arguments: dict[Dim | None, tuple[fx.Node, int]] = {}
        self.locals: dict[Dim | None, tuple[fx.Node, int]] = {}
        self.made: dict[object, fx.Node] = {}
        self.passed: set[object] = set()
        self.inside = set(group.steps)
        self.unserved: list[Use] = []

    def visit(self) -> list[Use]:
        """Serve the uses inside the call; return those that only a caller can."""
        operands = [n for step in self.group.steps for n in step.all_input_nodes]
        outer = [n for n in operands if n not in self.inside]
        # The main stream comes first. A residual sum tells it where no weight has
        # touched it yet, or else a first layer would differ from the rest.
        summed = {
            operand
            for step in self.group.steps
            if op_name(step) == "add" and step in self.flow.learned
            for operand in step.all_input_nodes
            if info(operand).shape == info(step).shape
        }
        outer.sort(key=lambda n: n not in self.flow.learned and n not in summed)
        self.offer(outer, self.arguments)
        for item in self.group.items:
            if isinstance(item, Group):
                uses = _Reader(item, self.flow, self.homes, self.output).visit()
                own = set(item.steps)
                made = [n for n in item.steps if not own.issuperset(self.flow.users(n))]
            else:
                uses = [(item, n) for n in item.all_input_nodes if n in self.flow.sizes]
                made = [item]
            for user, size in uses:
                self.serve(user, size)
            self.offer(made, self.locals)
        return self.unserved

    def serve(self, user: fx.Node, size: fx.Node) -> None:
        key = _key(size)
        local = None if key in self.passed else self._find(size)
        if local is None and self.inside.intersection(self.flow.needs[size]):
            local = self.made[key] = self._fetch(size)
        if local is None:
            self.passed.add(key)
            self.unserved.append((user, size))
        else:
            user.replace_input_with(size, local)

    def offer(
        self, nodes: Iterable[fx.Node], table: dict[Dim | None, tuple[fx.Node, int]]
    ) -> None:
        for node in nodes:
            for axis, dim in enumerate(info(node).shape or ()):
                if isinstance(dim, Sym) and info(node).is_tensor:
                    table.setdefault(dim, (node, axis))

    def _fetch(self, size: fx.Node) -> fx.Node:
        """Have the nested call that makes the tensor return its size."""
        copy = self._add(size, size.op, size.target, size.args)
        if op_name(size) == "size":
            self.homes[copy] = self.homes[size.all_input_nodes[0]]
        else:
            for operand in size.all_input_nodes:
                self.serve(copy, operand)
        return copy

    def _find(self, wanted: fx.Node) -> fx.Node | None:
        """Keeps its own stack, since a chain of sizes may be longer than Python's."""
        pending, lacking = [wanted], set[fx.Node]()
        while pending:
            size = pending.pop()
            key, value = _key(size), info(size).value
            if key in self.made:
                continue
            operands = [] if op_name(size) == "size" else size.all_input_nodes
            missing = next((n for n in operands if _key(n) not in self.made), None)
            if self._is_joined(value):
                self.made[key] = self._read(size, *self.locals[value])
            elif value in self.arguments:
                self.made[key] = self._read(size, *self.arguments[value])
            elif missing and missing not in lacking:
                pending += [size, missing]
            elif operands and not missing:
                args = fx.map_arg(size.args, lambda n: self.made[_key(n)])
                self.made[key] = self._add(size, size.op, size.target, args)
            elif value in self.locals:
                self.made[key] = self._read(size, *self.locals[value])
            else:
                lacking.add(size)
        return self.made.get(_key(wanted))

    def _is_joined(self, value: Dim | None) -> bool:
        """Whether it is a cache's new length, which only a first layer has twice."""
        node, _ = self.locals.get(value, (None, 0))
        parts = node.all_input_nodes if node and op_name(node) == "cat" else []
        is_sum = all(value not in (info(part).shape or ()) for part in parts)
        return is_sum and any(part.op == "placeholder" for part in parts)

    def _read(self, size: fx.Node, tensor: fx.Node, axis: int) -> fx.Node:
        return self._add(size, "call_method", "size", (tensor, axis))

    def _add(self, like: fx.Node, op: str, target: Any, args: Any) -> fx.Node:
        # Its place in this graph doesn't matter: outlining copies it on demand.
        with like.graph.inserting_before(self.output):
            noted = Notes(info(like), role=notes(like).role)
            node = create(like.graph, op, target, args, noted=noted)
        self.flow.sizes.add(node)
        self.flow.needs[node] = self.flow.needs[like]
        self.homes[node] = self.group
        return node


def _key(size: fx.Node) -> object:
    return info(size).value or size
