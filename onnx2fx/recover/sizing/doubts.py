"""Fixes the sizes that the code depends on in ways that no shape shows."""

import math
from collections.abc import Iterable

from torch import fx

from onnx2fx.ir.nodes import info, op_name, placeholders
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.requirements import (
    Between,
    Product,
    Remainder,
    Requirement,
    Sizes,
)
from onnx2fx.recover.dataflow import depth_first
from onnx2fx.recover.sizing.flow import Flow
from onnx2fx.recover.sizing.system import Unknown, fix


def fix_checked_inputs(flow: Flow, required: Iterable[Requirement]) -> None:
    inputs = placeholders(flow.graph)
    for each in required:
        sizes = flow.shapes[inputs[each.input]][0] or []
        match each:
            case Sizes(_, shape):
                fix(*(a for a, b in zip(sizes, shape, strict=False) if b is not None))
            case Product(_, _, start, stop):
                fix(*sizes[start:stop])
            case Between(_, axis):
                fix(*sizes[axis:][:1])
            case Remainder(_, axes):
                fix(*(size for axis in axes for size in sizes[axis:][:1]))


def fix_counted_axes(flow: Flow) -> None:
    """A position may look up a table of labels, and a sum be divided by its length."""
    for node in flow.shapes:
        name = op_name(node)
        if name in ("argmax", "argmin") or (
            name in ("max", "min") and info(node).parts
        ):
            if node.graph is not flow.graph or not _is_only_returned(flow, node):
                fix(*_reduced(flow, node))
        elif name in ("sum", "norm", "linalg_vector_norm"):
            sizes = _reduced(flow, node)
            if any(_scales_by(user, sizes) for user in node.users):
                fix(*sizes)


def _reduced(flow: Flow, node: fx.Node) -> list[Unknown]:
    kept = {size.root for sizes in flow.shapes[node] for size in sizes or () if size}
    sizes = flow.shapes[node.all_input_nodes[0]][0] or ()
    return [size for size in sizes if size and size.root not in kept]


def _is_only_returned(flow: Flow, positions: fx.Node) -> bool:
    """Maybe as labels, or beside boxes."""

    def users(node: fx.Node) -> list[fx.Node]:
        is_float = (dtype := info(node).dtype) and dtype.is_floating_point
        ends = node in flow.labels or (is_float and not info(node).parts)
        return [] if ends else [*node.users]

    def is_harmless(node: fx.Node, user: fx.Node) -> bool:
        moves = has(user, Trait.SELECTS | Trait.CAST) and user.args[0] is node
        return (
            moves or user in flow.labels or user.op == "output" or has(user, Trait.JOIN)
        )

    nodes = depth_first([positions], users)
    return all(is_harmless(node, user) for node in nodes for user in users(node))


def _scales_by(node: fx.Node, sizes: list[Unknown]) -> bool:
    total = math.prod(size.value for size in sizes)
    numbers = [n for n in node.args if isinstance(n, int | float)]
    return has(node, Trait.ARITHMETIC) and any(
        math.isclose(number, total**power, rel_tol=1e-3)
        for number in numbers
        for power in (1, -1, 0.5, -0.5)
        if total
    )
