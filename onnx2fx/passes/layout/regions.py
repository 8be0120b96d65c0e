"""Finds the regions of calls that work in any layout, as long as they share it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from torch import fx

from onnx2fx.ir.axes.turning import Turnable, turnable
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.passes.edit import module_of
from onnx2fx.passes.simplify.views import axis_order


@dataclass(frozen=True)
class Region:
    rank: int
    module: str
    nodes: list[fx.Node]


def regions(graph: fx.Graph) -> list[Region]:
    """Those that touch a permute. None crosses the edge of a PyTorch module."""
    permutes = list(filter(axis_order, graph.nodes))
    varying = _varying(graph) if permutes else set()
    described = cache(lambda node: _describe(node) if node in varying else None)

    def describe(value: fx.Node) -> Turnable | None:
        return described(value.all_input_nodes[0] if _is_item(value) else value)

    found: list[Region] = []
    taken: set[fx.Node] = set()
    for permute in permutes:
        for start in permute.all_input_nodes[0], permute:
            region = Region(info(permute).rank or 0, module_of(permute), [])
            pending, seen = [start], {start}
            while pending:
                value = pending.pop()
                makes = describe(value)
                around = [makes] if makes and len(makes.left) == makes.rank else []
                around += (
                    call
                    for call in map(describe, value.users)
                    if call and value in call.operands
                )
                for call in around:
                    fits = call.rank == region.rank and call.node not in taken
                    if fits and module_of(call.node) == region.module:
                        region.nodes.append(call.node)
                        taken.add(call.node)
                        fresh = [v for v in _values(call) if v not in seen]
                        seen.update(fresh)
                        pending += fresh
            found += [region] * bool(region.nodes)
    return found


def items_of(node: fx.Node) -> list[fx.Node]:
    """The tensors that a call gives: itself, or those taken from its tuple."""
    return [node] if info(node).parts is None else list(node.users)


def _varying(graph: fx.Graph) -> set[fx.Node]:
    """What depends on an input. Calls on weights alone are left for their layers."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op == "placeholder" or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _describe(node: fx.Node) -> Turnable | None:
    call = turnable(node)
    unpacked = info(node).parts is None or all(map(_is_item, node.users))
    return call if unpacked else None


def _is_item(node: fx.Node) -> bool:
    if op_name(node) != "getitem" or not isinstance(node.args[1], int):
        return False
    return info(node.all_input_nodes[0]).parts is not None


def _values(call: Turnable) -> Iterator[fx.Node]:
    """Its operands and results that have all the axes."""
    for value in (*call.operands, *items_of(call.node)):
        if info(value).rank == call.rank and not stored(value):
            yield value
