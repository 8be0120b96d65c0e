"""Keeps arithmetic on positions and sizes in float32 when the model is halved.

bfloat16 can't count past 256. That would spoil whatever becomes an index, a size, a
mask or the phase of a wave.
"""

from dataclasses import replace

import torch
from torch import fx

from onnx2fx.graph.coerce import is_literal
from onnx2fx.graph.infer import ARITHMETIC, COMPARISONS
from onnx2fx.graph.nodes import bodies, info, op_name, stored
from onnx2fx.graph.notes import notes
from onnx2fx.passes.numerics.casts import (
    cast_after,
    cast_for,
    is_float,
    is_float32,
    takes_any_float,
)


def pin_positions(graph: fx.Graph) -> None:
    _pin(_needing_float32(graph))


def _needing_float32(graph: fx.Graph) -> list[fx.Node]:
    free: set[fx.Node] = set()  # the floats that no float input or weight affects
    counted: set[fx.Node] = set()  # whatever comes from an `arange`
    pending = []
    for node in graph.nodes:
        name, floats = op_name(node), list(filter(is_float, node.all_input_nodes))
        if not free.issuperset(floats):
            continue
        if name == "arange" or not counted.isdisjoint(floats or node.all_input_nodes):
            counted.add(node)
        if is_float32(node) and _is_plain(node):
            free.add(node)
            pending += [node] * (name in ("sin", "cos"))
        elif _makes_whole(node) or (name in COMPARISONS and node in counted):
            pending += floats
    found: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(is_float, node.all_input_nodes)
    return [node for node in graph.nodes if node in found]


def _pin(nodes: list[fx.Node]) -> None:
    # A buffer is halved with the model, whatever we do.
    buffers = [n for n in nodes if (data := stored(n)) and not is_literal(data)]
    inside = set(nodes) - set(buffers)
    for node in buffers:
        for user in list(node.users):
            if user in inside and not _promotes(user, inside):
                user.replace_input_with(node, cast_after(node, user, pinned=True))
    for node in filter(inside.__contains__, nodes):
        notes(node).type = replace(info(node), pinned=True)
        outside = [
            user
            for user in node.users
            if user not in inside and not takes_any_float(user)
        ]
        if outside:
            cast_for(outside, node)


def _promotes(node: fx.Node, inside: set[fx.Node]) -> bool:
    """Whether torch widens all operands by itself; a scalar tensor has no say."""
    operands = inside.intersection(node.all_input_nodes)
    return op_name(node) in ARITHMETIC and any(info(n).rank for n in operands)


def _makes_whole(node: fx.Node) -> bool:
    is_index = op_name(node) == "to" and info(node).dtype in (torch.int64, torch.int32)
    return is_index or op_name(node) in ("item", "tolist")


def _is_plain(node: fx.Node) -> bool:
    if data := stored(node):
        return not data.learned
    if notes(node).random or bodies(node):
        return False
    # Of a tuple or a list, we can't tell what it was made from.
    whole = all(info(n).is_tensor or info(n).host for n in node.all_input_nodes)
    return whole and bool(op_name(node))
