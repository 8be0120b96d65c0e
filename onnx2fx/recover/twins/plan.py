"""Orders the nodes of two paired bodies, and gathers their differences into blocks."""

from __future__ import annotations

import heapq
import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from onnx2fx.ir.nodes import info, op_name, results
from onnx2fx.ir.notes import Path, notes
from onnx2fx.reader.model import Node
from onnx2fx.recover.dataflow import weights
from onnx2fx.recover.paths import common_prefix
from onnx2fx.recover.twins.pairs import Twins, operands, picks_result

_MAX_REPEATED = 2


@dataclass(eq=False)
class Step:
    """A call of one body or of both, or a choice between a value of each."""

    values: tuple[Any, Any]  # the then body's and the else body's; None if it has none
    is_choice: bool = False
    is_shared: bool = False  # it runs whatever the condition
    needs: list[Step] = field(default_factory=list)
    users: list[Step] = field(default_factory=list)
    home: Path = ()  # the module that it lies in
    rank: float = 0  # when it is first wanted

    @property
    def node(self) -> fx.Node:
        node: fx.Node = self.values[1] or self.values[0]
        return node


@dataclass
class Plan:
    blocks: list[list[Step]]  # in running order: a shared step, or the steps of an `if`
    steps: dict[fx.Node, Step]  # of each call
    choices: dict[Hashable, Step]  # by `choice_key`
    origins: dict[Path, Node]  # an ONNX node of each module


def choice_key(twins: Twins, pair: tuple[Any, ...]) -> Hashable:
    """None if the two values become one."""
    first, second = (
        twins.identity(value) if isinstance(value, fx.Node) else repr(value)
        for value in pair
    )
    return None if first == second else (first, second)


def plan(twins: Twins) -> Plan | None:
    """None if the bodies make their paired calls in orders that exclude each other."""
    steps, choices = _link(twins)
    every = list(dict.fromkeys([*steps.values(), *choices.values()]))
    order = _sorted(every)
    if len(order) < len(every):
        return None
    _share_sizes(twins, order)
    origins = _find_homes(order)
    blocks = _blocks(order)
    if between := _between_blocks(blocks):
        for step in between:
            for node in step.values:
                del twins.twin[node]
        return plan(twins)
    return Plan(blocks, steps, choices, origins)


def _between_blocks(blocks: list[list[Step]]) -> list[Step]:
    """A few shared calls between two blocks of a module, which read better as one."""
    after: dict[Step, tuple[Path, set[Step]]] = {}  # a block, and the calls since
    for block in blocks:
        first = block[0]
        needs = [need for step in block for need in step.needs if need in after]
        since = {s for n in needs if after[n][0] == first.home for s in after[n][1]}
        if not first.is_shared and 0 < len(since) <= _MAX_REPEATED:
            return list(since)
        if not first.is_shared:
            after.update((step, (step.home, set())) for step in block)
        elif needs and _may_repeat(first):
            after[first] = first.home, {first, *since}
    return []


def _may_repeat(step: Step) -> bool:
    is_plain = not picks_result(step.node) and info(step.node).parts is None
    return is_plain and all(step.values) and not weights(step.node)


def _link(twins: Twins) -> tuple[dict[fx.Node, Step], dict[Hashable, Step]]:
    steps: dict[fx.Node, Step] = {}
    choices: dict[Hashable, Step] = {}
    for rank, node in enumerate(twins.calls[1]):
        twin = twins.twin.get(node)
        steps[node] = Step((twin, node), is_shared=bool(twin), rank=rank)
    for node in twins.calls[0]:
        twin = twins.twin.get(node)
        steps[node] = steps[twin] if twin else Step((node, None), rank=len(steps))

    def connect(step: Step, needs: list[Step | None]) -> None:
        step.needs = list(dict.fromkeys(filter(None, needs)))
        for need in step.needs:
            need.users.append(step)

    def source(pair: tuple[Any, Any]) -> Step | None:
        key = choice_key(twins, pair)
        if key and key not in choices:
            choices[key] = Step(pair, is_choice=True, rank=len(steps))
            connect(choices[key], list(map(steps.get, pair)))
        return choices[key] if key else steps.get(pair[1])

    for step in dict.fromkeys(steps.values()):
        if step.is_shared:
            pairs = zip(*map(operands, step.values), strict=True)
            connect(step, list(map(source, pairs)))
        else:
            connect(step, list(map(steps.get, operands(step.node))))
    for pair in zip(*map(results, twins.bodies), strict=True):
        source(pair)
    return steps, choices


def _sorted(steps: list[Step]) -> list[Step]:
    """Each after what it needs. Those in a cycle are left out."""
    waiting = {step: len(step.needs) for step in steps}
    order = [step for step in steps if not step.needs]
    for step in order:
        for user in step.users:
            waiting[user] -= 1
            order += [user] * (not waiting[user])
    return order


def _share_sizes(twins: Twins, order: list[Step]) -> None:
    """What can't fail, and is the same on both paths, needs no `if`."""
    read = [
        {outer for inner, outer in twins.outer.items() if inner.graph is body}
        for body in twins.bodies
    ]
    for step in order:
        if step.is_shared or step.is_choice or not all(n.is_shared for n in step.needs):
            continue
        if op_name(step.node) == "size":
            [tensor] = operands(step.node)
            twin, shape = twins.twin.get(tensor), info(tensor).shape
            # An input that only one body reads may be a cache that is left out.
            is_input = all(twins.outer.get(tensor) in each for each in read)
            is_same = twin is not None and info(twin).shape == shape
            step.is_shared = shape is not None and (is_input or is_same)
        else:
            step.is_shared = picks_result(step.node)


def _find_homes(order: list[Step]) -> dict[Path, Node]:
    """A difference lies in its own module, or in the one around all that use it."""
    origins: dict[Path, Node] = {}
    weighted: set[Path] = set()
    calls = [step for step in order if not step.is_choice]
    for step in calls:
        if origin := notes(step.node).origin:
            step.home = tuple(filter(None, re.split("/|, ", origin.module)))
            origins.setdefault(step.home, origin)
            weighted.update([step.home] if weights(step.node) else [])
    layers = weighted - {path[:end] for path in origins for end in range(len(path))}
    is_named, learned = any(origins), set[Step]()
    for step in order:  # a size doesn't tie a step to the weights that it is read from
        ties = (need for need in step.needs if not (need.is_shared and _is_size(need)))
        if learned.intersection(ties) or (not step.is_choice and weights(step.node)):
            learned.add(step)
    for step in calls:
        step.home = step.home[:-1] if step.home in layers else step.home
    for step in reversed(order):
        homes = [user.home for user in step.users if user.users or not user.is_choice]
        if not step.is_shared:
            step.rank = min((user.rank for user in step.users), default=step.rank)
        if not is_named:  # then what leads up to one weight stands for a module
            is_last = not homes or (step.is_shared and weights(step.node))
            step.home = (str(step.rank),) if is_last else common_prefix(homes)
        elif homes and (step.is_choice or not step.home):
            step.home = common_prefix(homes)
        elif not (step.is_shared or step.is_choice or step in learned):
            step.home = common_prefix([step.home, *homes])
    for step in order:
        makers = [need for need in step.needs if not need.is_shared]
        if step.is_choice and (makers or not step.users) and step.needs:
            step.home = common_prefix(need.home for need in makers or step.needs)
        elif makers and picks_result(step.node):
            step.home = makers[0].home
    return origins


def _is_size(step: Step) -> bool:
    return info(step.node).host


def _blocks(order: list[Step]) -> list[list[Step]]:
    """Shared steps run as soon as they can, so that each `if` takes in the most."""
    waiting = {step: len(step.needs) for step in order}
    index = {step: number for number, step in enumerate(order)}
    shared: list[tuple[float, int]] = []
    apart = defaultdict[Path, list[Step]](list)

    def offer(step: Step) -> None:
        if step.is_shared:
            heapq.heappush(shared, (step.rank, index[step]))
        else:
            apart[step.home].append(step)

    for step in order:
        if not step.needs:
            offer(step)
    blocks = []
    while shared or apart:
        if shared:
            home, block = None, [order[heapq.heappop(shared)[1]]]
        else:
            home = min(apart, key=lambda path: min(s.rank for s in apart[path]))
            block = apart[home]  # it grows while it is read
        for step in block:
            for user in step.users:
                waiting[user] -= 1
                if not waiting[user]:
                    offer(user)
        blocks.append(block if home is None else apart.pop(home))
    return blocks
