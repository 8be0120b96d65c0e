"""Shares common subexpressions, and gives each use of a stored tensor its own node."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.coerce import MAX_HOST_ITEMS
from onnx2fx.ir.nodes import bodies, info, op_name, stored
from onnx2fx.ir.notes import create, notes
from onnx2fx.passes.edit import substitute
from onnx2fx.passes.relays import spread_operands, swap_operands
from onnx2fx.reader.stored import Stored


def share_subexpressions(graph: fx.Graph) -> None:
    seen: dict[Hashable, fx.Node] = {}
    nodes = list(graph.nodes)
    with spread_operands(graph) as restore:
        for node in nodes:
            restore(node)
            if not op_name(node) or notes(node).random or bodies(node):
                continue
            if notes(node).unshared:
                continue
            key: Hashable = (
                node.target,
                _key(node.args),
                _key(tuple(node.kwargs.items())),
            )
            if op_name(node) == "size" and info(node).value is not None:
                key = info(node).value
            if (first := seen.setdefault(key, node)) is not node:
                substitute(node, first)


def _key(value: Any) -> Hashable:
    if isinstance(value, fx.Node):
        return _stored_key(data) if (data := stored(value)) else value
    if isinstance(value, slice):
        return slice, _key((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return isinstance(value, list), *map(_key, value)
    # Python takes 1, 1.0 and True for equal, and so 0.0 and -0.0.
    if isinstance(value, int | float):
        return repr(value)
    return value if isinstance(value, Hashable) else id(value)


def _stored_key(data: Stored) -> Hashable:
    """Exporters repeat a small Constant node wherever they need it."""
    if data.learned or data.initializer or not 0 < data.numel <= MAX_HOST_ITEMS:
        return data
    raw = data.read().flatten().clone(memory_format=torch.contiguous_format)
    return data.dtype, data.shape, bytes(raw.view(torch.uint8).tolist())


def separate_stored(graph: fx.Graph) -> None:
    """Put a `get_attr` of its own just before each user, and in the user's module."""
    nodes = list(filter(stored, graph.nodes))
    copies: dict[fx.Node, dict[fx.Node, fx.Node]] = {}
    for node in nodes:
        for user in node.users:
            noted = notes(node).copy(origin=notes(user).origin or notes(node).origin)
            own = copies[user] = copies.pop(user, {})
            with graph.inserting_before(user):
                own[node] = create(graph, "get_attr", node.target, noted=noted)
    for user, own in copies.items():
        swap_operands(user, own)
    for node in nodes:
        graph.erase_node(node)
