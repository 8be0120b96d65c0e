"""Nests the steps into groups, each of which can run as one call of a module.

A scope that can't be a call is dissolved: its steps join the parent, and its members
keep their paths. That is always valid.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import networkx
from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Path, Scope
from onnx2fx.recover.dataflow import Dataflow, weights

_MIN_STEPS = 5  # fewer, with no weights, read better in place than as a class


@dataclass(eq=False)
class Group:
    """The steps of one call of the module at `path`."""

    path: Path
    steps: list[fx.Node]  # all of them, nested ones too
    items: list[Item] = field(default_factory=list)  # in running order

    @property
    def own_steps(self) -> list[fx.Node]:
        return [item for item in self.items if isinstance(item, fx.Node)]

    def walk(self, scope: Scope = ()) -> Iterator[tuple[Group, Scope]]:
        yield self, scope
        for item in self.items:
            if isinstance(item, Group):
                yield from item.walk((*scope, item.path))


Item = fx.Node | Group


def group_steps(flow: Dataflow, path: Path, levels: dict[fx.Node, list[Path]]) -> Group:
    """`levels` has the scopes below `path` that each step should lie in."""
    root = Group(path, flow.steps)
    _Grouper(flow, levels).fill(root)
    return root


class _Grouper:
    def __init__(self, flow: Dataflow, levels: dict[fx.Node, list[Path]]) -> None:
        self.flow = flow
        self.levels = levels  # the scopes of each step that are not yet entered
        self.hoisted: set[fx.Node] = set()
        self.weights = {node: weights(node) for node in flow.steps}

    def fill(self, group: Group) -> None:
        while True:
            children = self._children(group)
            unfit = [child for child in children if not self._is_worth_a_class(child)]
            if not unfit:
                group.items, unfit = self._sort(group, children)
            for child in unfit or children:
                for node in child.steps:
                    del self.levels[node][0]
            if not unfit:
                break
        for child in children:
            self.fill(child)

    def _children(self, group: Group) -> list[Group]:
        groups: defaultdict[Path, list[fx.Node]] = defaultdict(list)
        for node in group.steps:
            if self.levels[node]:
                groups[self.levels[node][0]].append(node)
        homes: dict[fx.Node, Group | None] = {}
        for path, steps in groups.items():
            for part in self._split(steps):
                kept = self._hoist(part, set(part).__contains__)
                homes.update(dict.fromkeys(kept, Group(path, [])))
        children: dict[Group, None] = {}
        for node in group.steps:
            # A tuple is unpacked where it is made.
            if (
                op_name(node) == "getitem"
                and info(whole := node.all_input_nodes[0]).parts
            ):
                self.levels[node], homes[node] = [*self.levels[whole]], homes.get(whole)
            if child := homes.get(node):
                child.steps.append(node)
                children[child] = None
        return list(children)

    def _split(self, steps: list[fx.Node]) -> list[list[fx.Node]]:
        """A module whose weights are all used n times over was called n times."""
        weighted = [node for node in steps if self.weights[node]]
        used = [tuple(self.weights[node]) for node in weighted]
        count = math.gcd(*Counter(used).values())
        if count < 2 or used != used[: len(used) // count] * count:
            return [steps]
        period = len(used) // count
        # What the first call makes for all the others is part of none.
        second = self.flow.position[weighted[period]]
        inside = set(steps)
        steps = self._hoist(
            steps, lambda user: user in inside and self.flow.position[user] < second
        )
        marks = [i for i, node in enumerate(steps) if self.weights[node]]
        position = [self.flow.position[node] for node in steps]
        cuts, tail = [0], len(steps) - marks[-1]
        for last, first in zip(
            marks[period - 1 :: period], marks[period::period], strict=False
        ):
            between = range(last + 1, first + 1)
            gaps = [i for i in between if self._is_gap(position[i - 1], position[i])]
            cuts.append(gaps[0] if len(gaps) == 1 else min(last + tail, first))
        return [steps[a:b] for a, b in zip(cuts, [*cuts[1:], len(steps)], strict=True)]

    def _is_gap(self, before: int, after: int) -> bool:
        return not self.flow.learned.isdisjoint(self.flow.steps[before + 1 : after])

    def _hoist(
        self, steps: list[fx.Node], is_own: Callable[[fx.Node], bool]
    ) -> list[fx.Node]:
        """The steps, less those that other calls use too, such as a mask's."""
        inside, free = set(steps), set[fx.Node]()
        for node in steps:
            needs = [n for n in self.flow.needs[node] if n in inside]
            if not self.weights[node] and free.issuperset(needs):
                free.add(node)
        if len(free) == len(steps):
            return steps
        lifted: set[fx.Node] = set()
        for node in reversed(steps):
            users = self.flow.users(node) if node in free else []
            if node in lifted or len(set(map(is_own, users))) == 2:
                lifted.update([node], (n for n in self.flow.needs[node] if n in inside))
        for node in lifted:
            self.levels[node].clear()
        self.hoisted |= lifted
        return [node for node in steps if node not in lifted]

    def _is_worth_a_class(self, group: Group) -> bool:
        inside = set(group.steps)
        operands = (n for step in group.steps for n in step.all_input_nodes)
        if not any(
            n not in inside and n.op != "get_attr" and info(n).is_tensor
            for n in operands
        ):
            return False
        [first, *others] = group.steps
        if not others and op_name(first) == "linear" and len(weights(first)) == 1:
            return False  # a head that only borrows the embedding's table
        is_item = group.path[-1].isdigit() and any(
            n.op == "call_module" for n in inside
        )
        has_weights = any(self.weights[node] for node in group.steps)
        return is_item or has_weights or len(group.steps) >= _MIN_STEPS

    def _sort(
        self, group: Group, children: list[Group]
    ) -> tuple[list[Item], list[Group]]:
        """The items in running order, or else the children that stand in its way."""
        item_of: dict[fx.Node, Item] = {node: node for node in group.steps}
        item_of.update((node, child) for child in children for node in child.steps)
        rank: dict[Item, tuple[bool, int]] = {}
        users: defaultdict[Item, set[Item]] = defaultdict(set)
        for node, item in item_of.items():
            rank.setdefault(item, (item not in self.hoisted, self.flow.position[node]))
            for need in self.flow.needs[node]:
                if item_of.get(need, item) is not item:
                    users[item_of[need]].add(item)
        waiting = Counter(user for each in users.values() for user in each)
        ready = sorted((rank[item], item) for item in rank if not waiting[item])
        order = []
        while ready:
            _, item = heapq.heappop(ready)
            order.append(item)
            for user in users[item]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(ready, (rank[user], user))
        if len(order) == len(rank):
            return order, []
        return [], self._in_the_way([item for item in rank if waiting[item]], users)

    def _in_the_way(
        self, stuck: list[Item], users: Mapping[Item, set[Item]]
    ) -> list[Group]:
        """From each cycle of groups that need one another, the most scattered."""
        edges = [(item, user) for item in stuck for user in users[item]]
        cycles = networkx.strongly_connected_components(networkx.DiGraph(edges))
        return [
            max((item for item in cycle if isinstance(item, Group)), key=self._scatter)
            for cycle in cycles
            if len(cycle) > 1
        ]

    def _scatter(self, group: Group) -> tuple[int, int]:
        first, last = (self.flow.position[group.steps[end]] for end in (0, -1))
        return last - first - len(group.steps), first
