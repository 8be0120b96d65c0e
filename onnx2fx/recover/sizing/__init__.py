"""Finds the few sizes that can change freely, and what follows from each.

They become `Model`'s keywords. One is offered only if the equations of `flow` show that
the model runs with any value of it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from torch import fx

from onnx2fx.ir.formulas import Formula, Named
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, remove_dead_code
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.recover.sizing import branches, doubts, kernels
from onnx2fx.recover.sizing.flow import Flow, Sizes
from onnx2fx.recover.sizing.roles import Candidate, candidates, residual_streams
from onnx2fx.recover.sizing.system import Growth, System, Unknown
from onnx2fx.recover.sizing.tidying import leave_size_out

__all__ = ["branches", "find_keywords", "kernels"]  # the modules register their rules


def find_keywords(program: Program) -> None:
    """Each size that follows from a keyword becomes `Named`, wherever it stands."""
    flow = Flow(program.graph)
    if not flow.kernels:
        return
    doubts.fix_checked_inputs(flow, program.required)
    doubts.fix_counted_axes(flow)
    flow.system.close()
    outputs = [port.name for port in program.model.graph.outputs]
    wanted = list(candidates(flow, outputs))
    growths = _choose(flow.system, wanted)
    program.sizes = {each.name: each.default for each in wanted if each.name in growths}
    program.is_transformer = bool(residual_streams(flow))
    if growths:
        _write(program, flow, _formulas(growths, program.sizes))


def _choose(system: System, wanted: list[Candidate]) -> dict[str, Growth]:
    """A keyword leaves the others alone if it can. If not, later ones follow it."""
    growths: dict[str, Growth] = {}
    grown, offered = set[Unknown](), set[Unknown]()
    for candidate in wanted:
        if not grown.isdisjoint(candidate.sizes):
            continue
        seeds = dict.fromkeys(candidate.sizes, Fraction(1))
        others = {size for each in wanted for size in each.sizes} - {*seeds}
        for held in (others, offered):
            growth = system.grow(seeds, held, grown)
            if growth and _suits_any_value(candidate, growth):
                growths[candidate.name] = growth
                grown.update(growth)
                offered.update(seeds)
                break
    return growths


def _suits_any_value(candidate: Candidate, growth: Growth) -> bool:
    """Only a width may have to be a multiple of something, and no size is negative."""
    whole = all(slope.denominator == 1 for slope in growth.values())
    lowest = min(s.value - slope * candidate.default for s, slope in growth.items())
    return lowest >= 0 and (whole or candidate.name in ("hidden_size", "mlp_size"))


def _formulas(
    growths: Mapping[str, Growth], defaults: Mapping[str, int]
) -> dict[Unknown, Named]:
    slopes = defaultdict[Unknown, dict[str, Fraction]](dict)
    for name, growth in growths.items():
        for size, slope in growth.items():
            slopes[size][name] = slope
    return {
        size: Named.of(Formula.linear(each, size.value, defaults))
        for size, each in slopes.items()
    }


def _write(program: Program, flow: Flow, named: Mapping[Unknown, Named]) -> None:
    def number(value: Any) -> Any:
        is_size = isinstance(value, Unknown)
        return named.get(value.root, value.value) if is_size else value

    def changes(values: Any) -> bool:
        return any(isinstance(number(value), Named) for value in values or ())

    def typed(known: Info, sizes: Sizes | None) -> Info:
        if not changes(sizes):
            return known
        pairs = zip(known.shape or (), sizes or (), strict=True)
        shape = (number(size) if isinstance(dim, int) else dim for dim, size in pairs)
        return replace(known, shape=tuple(shape))

    for node, shapes in flow.shapes.items():
        if parts := info(node).parts:
            notes(node).type = replace(info(node), parts=(*map(typed, parts, shapes),))
        else:
            notes(node).type = typed(info(node), shapes[0])
    for node, args in flow.calls.items():
        found: list[Any] = []
        fx.node.map_aggregate(args, found.append)
        if changes(found):
            node.args = tuple(fx.node.map_aggregate(args, number))
            leave_size_out(node)
    for user, settings in flow.settings.items():
        new = {name: number(size) for name, size in settings.items() if changes([size])}
        if isinstance(user, Layer):
            user.arguments.update(new)
        elif new:
            user.kwargs = {**user.kwargs, **new}
    for data, sizes in flow.tensors.items():
        if changes(sizes):
            program.shapes[data] = tuple(map(number, sizes))
    remove_dead_code(flow.graph)
