"""Builds the planned graph in the place of the branch."""

import operator
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import control, dims, nodes
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.identifiers import identifier
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_nodes, info, results, stored
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.recover.twins.pairs import Twins, operands
from onnx2fx.recover.twins.plan import Plan, Step, choice_key


def weave(twins: Twins, plan: Plan) -> None:
    branch = twins.branch
    _unite_members(twins)
    with branch.graph.inserting_before(branch):
        weaver = _Weaver(twins, plan)
        for block in plan.blocks:
            if block[0].is_shared:
                weaver.add_shared(block[0])
            else:
                weaver.add_branch(block)
        pairs = zip(*map(results, twins.bodies), strict=True)
        values = [weaver.either(pair) for pair in pairs]
    for user in list(branch.users):
        index: Any = user.args[1]
        nodes.replace(user, values[index])


def _unite_members(twins: Twins) -> None:
    """Each body has its own object for a tensor behind an Identity, or for a layer."""
    first: dict[Hashable, Any] = {}
    for body in reversed(twins.bodies):
        for noted in map(notes, all_nodes(body)):
            if noted.member and not getattr(noted.member, "foldable", False):
                noted.member = first.setdefault(twins.key(noted.member), noted.member)


class _Weaver:
    def __init__(self, twins: Twins, plan: Plan) -> None:
        self.twins, self.plan, self.graph = twins, plan, twins.branch.graph
        self.made: dict[Step, fx.Node] = {}
        self.sizes: dict[tuple[Dim, Dim], Dim] = {}
        self.position = {n: i for calls in twins.calls for i, n in enumerate(calls)}
        self.test = twins.branch.all_input_nodes[0]
        if not info(self.test).host:  # read once, since that waits for a GPU
            role = identifier(notes(self.test).name or "flag").removesuffix("_branch")
            noted = Notes(Info(torch.bool, (), host=True), role=role)
            self.test = create(
                self.graph, "call_function", bool, (self.test,), {}, noted
            )

    def either(self, pair: tuple[Any, ...]) -> fx.Node:
        """The value that is the first on one path, and the second on the other."""
        if key := choice_key(self.twins, pair):
            return self.made[self.plan.choices[key]]
        if stored(pair[1]):
            return _copy(self.graph, pair[1], [])
        return self._outside(pair[1])

    def _outside(self, node: fx.Node) -> fx.Node:
        return self.twins.outer.get(node) or self.made[self.plan.steps[node]]

    def add_shared(self, step: Step) -> None:
        calls = [node for node in step.values if node]
        pairs = zip(operands(calls[0]), operands(calls[-1]), strict=True)
        made = _copy(self.graph, step.node, [self.either(pair) for pair in pairs])
        notes(made).type = self._join(info(calls[0]), info(calls[-1]))
        self.made[step] = made

    def add_branch(self, block: list[Step]) -> None:
        inside = set(block)
        wanted = [s for s in block if s.is_choice or not inside.issuperset(s.users)]
        (then, first), (otherwise, second) = (
            self._body(side, block, wanted) for side in (0, 1)
        )
        parts = tuple(map(self._type, wanted))
        origin = self.plan.origins.get(block[0].home)
        noted = Notes(Info(parts=parts), origin, bodies=(then, otherwise))
        noted.random = any(notes(s.node).random for s in block if not s.is_choice)
        args = self.test, first, second
        branch = create(self.graph, "call_function", control.branch, args, {}, noted)
        names = list(map(_name, wanted))
        for index, (step, name) in enumerate(zip(wanted, names, strict=True)):
            if name and names.count(name) > 1 and not step.users:
                name = f"{name}_out"
            noted = Notes(parts[index], origin, name=name)
            self.made[step] = create(
                self.graph,
                "call_function",
                operator.getitem,
                (branch, index),
                {},
                noted,
            )

    def _body(
        self, side: int, block: list[Step], wanted: list[Step]
    ) -> tuple[fx.Graph, list[fx.Node]]:
        body = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        captured: dict[fx.Node, fx.Node] = {}

        def local(node: fx.Node) -> fx.Node:
            if node in copies:
                return copies[node]
            if stored(node):
                return _copy(body, node, [])
            if (outer := self._outside(node)) not in captured:
                captured[outer] = control.add_placeholder(body, node)
            return captured[outer]

        calls = [s.values[side] for s in block if not s.is_choice and s.values[side]]
        for node in sorted(calls, key=self.position.__getitem__):
            copies[node] = _copy(body, node, [local(n) for n in operands(node)])
        body.output(fx.map_arg(tuple(step.values[side] for step in wanted), local))
        return body, list(captured)

    def _type(self, step: Step) -> Info:
        if step.is_choice:
            return self._join(*map(_info, step.values))
        known = info(step.node)  # it is None on the other path
        containers = dict.fromkeys(("optional", *known.containers))
        return replace(known, containers=tuple(containers), value=None)

    def _join(self, first: Info, second: Info) -> Info:
        """Unlike `containers.join`, it keeps sizes equal that are so on each path."""
        if first == second:
            return first
        shape = value = parts = None
        if first.shape is not None and first.rank == second.rank:
            shape = tuple(map(self._size, first.shape, second.shape or ()))
        if first.value is not None and second.value is not None:
            value = self._size(first.value, second.value)
        if first.parts and second.parts:
            parts = tuple(map(self._join, first.parts, second.parts))
        return replace(
            second,
            dtype=first.dtype if first.dtype == second.dtype else None,
            containers=max(first.containers, second.containers, key=len),
            shape=shape,
            value=value,
            parts=parts,
        )

    def _size(self, first: Dim, second: Dim) -> Dim:
        if first != second and (first, second) not in self.sizes:
            names = {d.name if isinstance(d, Sym) else None for d in (first, second)}
            low = min(dims.lowest(first), dims.lowest(second))
            name = names.pop() if len(names) == 1 else None
            self.sizes[first, second] = dims.fresh(name, low)
        return self.sizes.get((first, second), first)


def _name(step: Step) -> str | None:
    given = (notes(value) for value in step.values if isinstance(value, fx.Node))
    return next((each.name for each in given if each.origin and each.name), None)


def _info(value: Any) -> Info:
    if isinstance(value, fx.Node):
        return info(value)
    return Info(torch.tensor(value, device="cpu").dtype, (), host=True)


def _copy(graph: fx.Graph, node: fx.Node, given: Iterable[fx.Node]) -> fx.Node:
    """`node` in another graph, with `given` for its `operands`."""
    rest = iter(given)
    arguments = node.args, sorted(node.kwargs.items())
    args, items = fx.map_arg(arguments, lambda _: next(rest))
    kwargs = {name: dict(items)[name] for name in node.kwargs}
    return create(graph, node.op, node.target, args, kwargs, notes(node).copy())
