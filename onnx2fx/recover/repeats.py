"""Finds the repeated blocks of a graph that has no names.

The steps are laid out in a line. A block is a stretch of it from which only the last
value escapes, and stretches are compared by growing them backwards from their ends.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from torch import fx

from onnx2fx.ir.nodes import layer, op_name
from onnx2fx.ir.notes import Path
from onnx2fx.ir.program import Program, Record
from onnx2fx.recover import signature
from onnx2fx.recover.dataflow import Dataflow, depth_first, weights
from onnx2fx.recover.groups import Group
from onnx2fx.recover.roles import ends_block, is_norm

# What things cost in printed lines, roughly.
_CLASS, _CALL, _MEMBER, _STEP, _ARGUMENT = 9.0, 1.0, 1.0, 0.5, 0.5
_MAX_ARGUMENTS = 8
_MAX_KINDS = 64


@dataclass(eq=False)
class _Stretch:
    start: int
    stop: int
    parts: list[_Stretch] = field(default_factory=list)
    original: _Stretch | None = None  # which has the parts, if this is a repeat


def repeated_blocks(program: Program, flow: Dataflow) -> Iterator[Group]:
    if program.record is Record.NONE and flow.graph is program.graph:
        finder = _Finder(flow)
        for _ in range(_MAX_KINDS):
            if not finder.take_best():
                break
        yield from finder.groups(finder.whole, 0)


class _Finder:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        shared = [node for node in flow.steps if len(flow.users(node)) > 1]
        # Masks and tables go first, or they would lie inside the first block alone.
        shared.sort(key=lambda node: node in flow.learned)
        ends = [n for n in flow.steps if any(u.op == "output" for u in n.users)]
        self.line = depth_first([*shared, *ends, *flow.steps], flow.needs.__getitem__)
        self.index = {node: number for number, node in enumerate(self.line)}
        self.weights = [weights(node) for node in self.line]
        numbers: dict[Hashable, int] = {}
        self.kinds = [numbers.setdefault(_kind(n), len(numbers)) for n in self.line]
        self.wirings, self.reaches = [], []
        slots = {
            (operand, user): slot
            for user in flow.graph.nodes
            for slot, operand in enumerate(user.all_input_nodes)
        }
        for number, node in enumerate(self.line):
            uses = sorted(
                (self.index.get(user, len(self.line)) - number, slots[node, user])
                for user in flow.users(node)
            )
            self.wirings.append(
                numbers.setdefault((self.kinds[number], *uses), len(numbers))
            )
            self.reaches.append(number + (uses[-1][0] if uses else 0))
        self.whole = _Stretch(0, len(self.line))
        self.open = [self.whole]  # those whose insides are still searched

    def take_best(self) -> bool:
        floors: dict[int, tuple[int, _Stretch]] = {}
        for stretch in self.open:
            edges = [stretch.start]
            for part in sorted(stretch.parts, key=lambda part: part.start):
                edges += [part.start, part.stop]
            for start, stop in zip(
                edges[::2], [*edges[1::2], stretch.stop], strict=True
            ):
                floors.update(dict.fromkeys(range(start, stop), (start, stretch)))
        candidates = self._candidates(
            {end: floor for end, (floor, _) in floors.items()}
        )
        best = max(candidates, key=lambda candidate: candidate[0], default=None)
        if best is None:
            return False
        _, length, ends = best
        first, *others = [_Stretch(end + 1 - length, end + 1) for end in ends]
        self.open.append(first)
        for stretch in (first, *others):
            stretch.original = first
            floors[stretch.start][1].parts.append(stretch)
        return True

    def _candidates(
        self, floors: dict[int, int]
    ) -> Iterator[tuple[float, int, list[int]]]:
        """The lines that a block would save, its length, and where its copies end."""
        groups: defaultdict[int, list[int]] = defaultdict(list)
        for end in sorted(floors):
            groups[self.kinds[end]].append(end)
        pending = [(ends, 1, 0.0, frozenset[fx.Node](), -1) for ends in groups.values()]
        while pending:
            ends, length, cost, inputs, counted_for = pending.pop()
            if len(ends) < 2:
                continue
            fresh = length if counted_for != ends[0] else 1
            if fresh > 1:
                cost, inputs = 0.0, frozenset()
            for number in range(ends[0] - length + fresh, ends[0] - length, -1):
                cost += _STEP + _MEMBER * len(self.weights[number])
                inputs = (inputs - {self.line[number]}) | self._operands(number)
            overhead = _CALL + _ARGUMENT * (len(inputs) - 1)
            saved = (len(ends) - 1) * cost - len(ends) * overhead - _CLASS
            if saved > 0 and len(inputs) <= _MAX_ARGUMENTS and cost > _STEP * length:
                last = self.line[ends[0]]
                closes = is_norm(last) or ends_block(last)
                yield (
                    saved + 0.2 * closes + 0.1 * (op_name(last) != "add"),
                    length,
                    ends,
                )
            longer: defaultdict[int, list[int]] = defaultdict(list)
            for before, end in pairwise([-1, *ends]):
                start = end - length
                if (
                    start > before
                    and start >= floors[end]
                    and self.reaches[start] <= end
                ):
                    longer[self.wirings[start]].append(end)
            pending += [
                (each, length + 1, cost, inputs, ends[0]) for each in longer.values()
            ]

    def _operands(self, number: int) -> set[fx.Node]:
        operands = self.line[number].all_input_nodes
        return {n for n in operands if n in self.index or n.op == "placeholder"}

    def groups(self, stretch: _Stretch, shift: int) -> Iterator[Group]:
        """The blocks in the copy of `stretch` that lies `shift` steps after it."""
        runs: list[list[_Stretch]] = []
        for part in sorted(stretch.parts, key=lambda part: part.start):
            if runs and self._feeds(runs[-1][-1], part):
                runs[-1].append(part)
            else:
                runs.append([part])
        counts = Counter[str]()
        shared: dict[Hashable, Path] = {}  # a block that reuses weights is called again
        for run in runs:
            used = [self._weights_of(part, shift) for part in run]
            new = [each for each in dict.fromkeys(used) if each not in shared]
            stem = "blocks" if len(new) > 1 else "block"
            counts[stem] += 1
            name = stem if counts[stem] == 1 else f"{stem}{counts[stem]}"
            for number, each in enumerate(new):
                shared[each] = (name, str(number)) if len(new) > 1 else (name,)
            for part, each in zip(run, used, strict=True):
                start, stop = part.start + shift, part.stop + shift
                yield Group(shared[each], self.line[start:stop])
                assert part.original
                yield from self.groups(part.original, start - part.original.start)

    def _weights_of(self, part: _Stretch, shift: int) -> Hashable:
        used = self.weights[part.start + shift : part.stop + shift]
        return tuple(member for members in used for member in members)

    def _feeds(self, first: _Stretch, second: _Stretch) -> bool:
        users = self.flow.users(self.line[first.stop - 1])
        numbers = (self.index.get(user, -1) for user in users)
        return any(second.start <= number < second.stop for number in numbers)


def _kind(node: fx.Node) -> Hashable:
    """What a step does, whatever its sizes."""
    called = layer(node)
    settings = called.arguments.items() if called else ()
    return (
        signature.of_node(node, lambda operand: operand.op == "get_attr", True),
        called.cls.__name__ if called else None,
        tuple((k, repr(v)) for k, v in settings if type(v) not in (int, tuple)),
    )
