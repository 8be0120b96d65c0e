"""Finds the declared facts about the inputs that the graph relies on silently.

A fact needs a check only if breaking it gives a wrong answer. If torch would raise
anyway, or the answer would be right, the caller is left alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

from torch import fx

from onnx2fx.ir.nodes import info, placeholders
from onnx2fx.ir.program import Program
from onnx2fx.ir.requirements import Between, Product, Remainder, Requirement, Sizes
from onnx2fx.ir.values import Tensor
from onnx2fx.reliance.dtypes import dtypes
from onnx2fx.reliance.history import History, is_elementwise
from onnx2fx.reliance.ledger import NOTHING, Ledger, Trace
from onnx2fx.reliance.numbers import Numbers
from onnx2fx.reliance.ranks import ranks, shared_names
from onnx2fx.reliance.sites import Labels, Site
from onnx2fx.reliance.sizes import follow


def requirements(program: Program) -> list[Requirement]:
    """For the finished graph: a fusion often does away with a written size."""
    nodes = enumerate(placeholders(program.graph))
    inputs = {index: node for index, node in nodes if info(node).is_tensor}
    history = History(program)
    ledger = _follow_sizes(history, inputs)
    sizes = list(_size_requirements(ledger, program, history))
    whole = {
        each.input
        for each in sizes
        if isinstance(each, Sizes) and len(each.shape) > 1 and None not in each.shape
    }
    found: list[Requirement] = [*dtypes(inputs)]
    found += [rank for rank in ranks(history, inputs) if rank.input not in whole]
    found += [*sizes, *shared_names(history, inputs)]
    return sorted(dict.fromkeys(found), key=lambda each: each.input)


def _follow_sizes(history: History, inputs: dict[int, fx.Node]) -> Ledger:
    declared = {
        (index, axis): size
        for index, node in inputs.items()
        for axis, size in enumerate(info(node).shape or ())
        if isinstance(size, int) and size
    }
    ledger = Ledger(declared)
    known: dict[fx.Node, Labels] = {
        node: [
            frozenset([Trace((index, axis))]) if (index, axis) in declared else NOTHING
            for axis in range(info(node).rank or 0)
        ]
        for index, node in inputs.items()
    }
    numbers = Numbers(history, ledger)
    for step in history.steps if declared else ():
        if not any(isinstance(x, Tensor) and x.node in known for x in step.inputs):
            if numbers.reach(step):
                numbers.compute(step)
            continue
        site = Site(step, history, ledger, known, numbers.reach(step))
        if step.node.op in ("Shape", "Size"):
            numbers.read(site)
            continue
        numbers.use(step)
        for output, labels in zip(step.outputs, follow(site), strict=True):
            if isinstance(output, Tensor):
                known.setdefault(output.node, labels)
    numbers.finish()
    return ledger


def _size_requirements(
    ledger: Ledger, program: Program, history: History
) -> Iterator[Requirement]:
    bounds = ledger.bounds()
    rank_of = [info(node).rank or 0 for node in placeholders(program.graph)]
    exact = {axis: low for axis, (low, high) in bounds.items() if low == high}
    for index in sorted({index for index, _ in exact}):
        shape = tuple(exact.get((index, axis)) for axis in range(rank_of[index]))
        name = program.model.graph.inputs[index].name
        reshaped = set(history.ends(name, is_elementwise)) == {"Reshape"}
        yield Sizes(index, shape, any_rank=reshaped)
    for merged in ledger.products():
        (index, start), (_, last) = merged[0], merged[-1]
        total = math.prod(ledger.declared[axis] for axis in merged)
        yield Product(index, rank_of[index], start, last + 1, total)
    # Strides count their axes from the end: a convolution also takes a lone image.
    for (index, axis), (low, high) in bounds.items():
        if low != high:
            yield Between(index, axis - rank_of[index] * bool(low), low, high)
    periodic = defaultdict(list)
    for (index, axis), divisor in ledger.divisors().items():
        if (index, axis) not in exact:
            remainder = ledger.declared[index, axis] % divisor
            periodic[index, divisor, remainder].append(axis - rank_of[index])
    for (index, divisor, remainder), axes in periodic.items():
        yield Remainder(index, tuple(axes), divisor, remainder)
