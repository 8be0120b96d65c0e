"""Finds a cell that an exporter wrote out once for each step, over the same weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from torch import fx

from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.recover.dataflow import Dataflow, weights
from onnx2fx.recover.groups import Group

_MIN_CALLS = 4


def unrolled_cells(program: Program, flow: Dataflow) -> Iterator[Group]:
    uses: defaultdict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in flow.steps:
        if used := weights(node):
            uses[notes(node).scope, *used].append(node)
    together: defaultdict[int, list[list[fx.Node]]] = defaultdict(list)
    for nodes in uses.values():
        together[len(nodes)].append(nodes)
    cells = (each for count, each in together.items() if count >= _MIN_CALLS)
    for number, columns in enumerate(cells, 1):
        name = "cell" if number == 1 else f"cell{number}"
        calls = _calls(flow, columns)
        if calls and not _is_a_module(flow, calls):
            yield from (Group((name,), steps) for steps in calls)


def _is_a_module(flow: Dataflow, calls: list[list[fx.Node]]) -> bool:
    """Whether the calls are all that a known module does."""
    scope, inside = notes(calls[0][0]).scope, {node for call in calls for node in call}
    others = (node for node in flow.steps if node not in inside)
    return bool(scope) and all(notes(n).scope[: len(scope)] != scope for n in others)


def _calls(flow: Dataflow, columns: list[list[fx.Node]]) -> list[list[fx.Node]]:
    """The steps from each use of the weights to the next; none unless all are alike."""
    starts = [
        min(row, key=flow.position.__getitem__) for row in zip(*columns, strict=True)
    ]
    bounds = [*map(flow.position.__getitem__, starts), len(flow.steps)]
    weighted, calls = {node for column in columns for node in column}, []
    for start, stop in pairwise(bounds):
        inside: dict[fx.Node, None] = {}
        for node in flow.steps[start:stop]:
            if node in weighted or not inside.keys().isdisjoint(flow.producers(node)):
                inside[node] = None
        calls.append(list(inside))
    calls[-1] = calls[-1][: len(calls[0])]  # what follows the last call is not its own
    kinds = {tuple((op_name(n), notes(n).scope, *weights(n)) for n in c) for c in calls}
    return calls if len(kinds) == 1 and len(calls[0]) > len(columns) else []
