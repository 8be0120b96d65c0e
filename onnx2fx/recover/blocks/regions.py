"""Nests the steps between each fork and its join, whether or not they repeat.

A join's region is what it post-dominates, back to the value at which its operands
part. Side inputs, such as a mask or a time embedding, may enter it anywhere.
"""

import heapq
import operator
from collections import defaultdict
from functools import reduce

from torch import fx

from onnx2fx.ir.nodes import bodies, info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.blocks.steps import Kernel
from onnx2fx.recover.dataflow import Dataflow

_MAX_PARTS = 1024  # that one search may visit
_MAX_HEIGHT = 12
_MAX_GATE = 4  # kernels
_MIN_HOURGLASS = 2  # kernels before the upsampling; a pooled branch has just one


def find_regions(flow: Dataflow) -> list[Part]:
    """The outermost parts of the stream, in running order."""
    finder = _Finder(flow)
    for node in finder.stream:
        finder.add(node)
    return [part for node, part in finder.parts.items() if node in flow.position]


def _following(flow: Dataflow, kernels: set[fx.Node]) -> set[fx.Node]:
    """The steps that follow a kernel, and the kernels."""
    found = set(kernels)
    for node in flow.steps:
        if not info(node).host and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _leading(
    flow: Dataflow, kernels: set[fx.Node], after: set[fx.Node]
) -> set[fx.Node]:
    """The inputs and steps on the way to the first kernels. A mask is not."""
    given: set[fx.Node] = set()
    for node in flow.graph.nodes:
        is_given = node.op == "placeholder" or not given.isdisjoint(
            node.all_input_nodes
        )
        if is_given and not info(node).host:
            given.add(node)
    found: set[fx.Node] = set()
    for node in reversed(flow.steps):
        if node in kernels or (node in found and node not in after):
            has_state = node in kernels and not bodies(node)  # as a recurrent layer has
            operands = node.all_input_nodes[: 1 if has_state else None]
            found.update(given.intersection(operands))
    return found


class _Finder:
    def __init__(self, flow: Dataflow) -> None:
        kernels = set(filter(steps.kernel_of, flow.steps))
        self.after = _following(flow, kernels)
        stream = self.after | _leading(flow, kernels, self.after)
        self.stream = [node for node in flow.graph.nodes if node in stream]
        self.total = len(kernels)
        self.position = {node: index for index, node in enumerate(self.stream)}
        # Each outermost part so far, and the parts that take it, by their last steps.
        self.parts: dict[fx.Node, Part] = {}
        self.users = {n: self.position.keys() & n.users.keys() for n in self.stream}
        # What leads to no kernel or sum, as a cache on its way out, may leave a region.
        sums = (node for node in self.after if op_name(node) == "add")
        self.live = kernels | {
            n for n in sums if len(stream & {*n.all_input_nodes}) > 1
        }
        for node in reversed(self.stream):
            if not self.live.isdisjoint(self.users[node]):
                self.live.add(node)
        self.barriers: set[fx.Node] = set()  # joins that no search need go behind

    def add(self, node: fx.Node) -> None:
        inputs = [each for each in node.all_input_nodes if each in self.parts]
        self.parts[node] = Part(Kind.STEP, node, inputs)
        if len(inputs) > 1 and (found := self._search(node)):
            self._contract(*found)

    def _search(self, join: fx.Node) -> tuple[fx.Node, list[fx.Node]] | None:
        """The fork, and the parts from there to the join."""
        operands = self.parts[join].inputs
        # Each part is marked with the join's operands that depend on it, as bits.
        marks = {node: {1 << index} for index, node in enumerate(operands)}
        heap = sorted(-self.position[node] for node in operands)
        inside, found = {join: None}, None
        while heap:
            node = self.stream[-heapq.heappop(heap)]
            part, mark = self.parts[node], reduce(operator.or_, marks[node])
            meets = mark not in marks[node]
            if meets and info(node).parts is None:
                found = node, len(inside)
                if mark == (1 << len(operands)) - 1:
                    break
            if node in self.barriers or len(inside) > _MAX_PARTS:
                self.barriers.add(join)
                break
            if node.op != "placeholder" and self._is_private(node, inside):
                inside[node] = None
                for each in filter(self.parts.__contains__, part.inputs):
                    if each not in marks:
                        heapq.heappush(heap, -self.position[each])
                    passed = marks[node] if info(node).parts else {mark}
                    marks.setdefault(each, set()).update(passed)
        if not found:
            return None
        fork, count = found
        reached = {fork: None}
        for node in reversed(list(inside)[:count]):
            if not reached.keys().isdisjoint(self.parts[node].inputs):
                reached[node] = None
        return fork, list(reached)[1:]

    def _is_private(self, node: fx.Node, inside: dict[fx.Node, None]) -> bool:
        outside = (user for user in self.users[node] if user not in inside)
        if next(iter(inside)) in self.live:
            return self.live.isdisjoint(outside)
        return not any(outside)

    def _contract(self, fork: fx.Node, between: list[fx.Node]) -> None:
        join = between[-1]
        inside = self._with_side_branches(fork, between)
        parts = [
            self.parts[node] for node in sorted(inside, key=self.position.__getitem__)
        ]
        region = Part.of(_kind(parts), parts)
        others = [n for n in region.inputs if n is not fork and n in self.parts]
        region.inputs, region.is_region = [fork, *others], True
        # A value that more parts share than the other inputs is a side input itself.
        sharers = {n: len(self.users[n] - inside) for n in region.inputs}
        if any(sharers[fork] > sharers[n] + 1 for n in others if n in self.live):
            return
        if region.kind is Kind.CONCAT and not self.after.isdisjoint(others):
            return  # it gathers the levels of a pyramid, and is no block
        hides = region.kind is Kind.RUN or len(region.kernels) == self.total
        if hides and any(part.is_block for part in parts):
            return
        if region.height > _MAX_HEIGHT or _is_hourglass(parts):
            return
        for node in inside:
            del self.parts[node]
        self.parts[join] = region
        for node in region.inputs:
            self.users[node] = (self.users[node] - inside) | {join}

    def _with_side_branches(
        self, fork: fx.Node, between: list[fx.Node]
    ) -> set[fx.Node]:
        """Adds the projection that a block makes of a side input for its own use."""
        inside = set(between)
        kernels = defaultdict[fx.Node, int](int)  # from each step on to the region
        pending = list(between)
        while pending:
            user = pending.pop()
            for node in self.parts[user].inputs:
                part = self.parts.get(node)
                if not part or node is fork or node in inside or part.is_block:
                    continue
                kernels[node] = kernels[user] + len(part.kernels)
                private = node.op != "placeholder" and self.users[node] <= inside
                if private and kernels[node] <= 1:
                    inside.add(node)
                    pending.append(node)
        return inside


def _kind(parts: list[Part]) -> Kind:
    join = parts[-1].last
    if set(kernels_in(parts)) <= {Kernel.LOOKUP}:
        return Kind.RUN
    if op_name(join) in ("add", "sub", "lerp"):
        return Kind.RESIDUAL
    if has(join, Trait.JOIN):
        return Kind.CONCAT
    made = {part.last for part in parts}
    is_bare = not made.issuperset(parts[-1].inputs)
    is_small = len(kernels_in(parts)) <= _MAX_GATE
    return Kind.GATE if op_name(join) == "mul" and is_bare and is_small else Kind.RUN


def _is_hourglass(parts: list[Part]) -> bool:
    """Whether it goes down and up again: its skip then links two blocks, as a U's."""
    depth: dict[fx.Node, int] = {}
    for part in parts:
        before = max((depth.get(node, 0) for node in part.inputs), default=0)
        if not part.parts and steps.upsamples(part.last) and before >= _MIN_HOURGLASS:
            return True
        depth[part.last] = before + len(part.kernels)
    return False
