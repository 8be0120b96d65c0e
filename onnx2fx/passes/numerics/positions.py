"""Keeps arithmetic on positions and sizes as exact as the file has it, in any dtype.

bfloat16 can't count past 256. That would spoil whatever becomes an index, a size, a
mask or the phase of a wave.
"""

import re
from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from onnx2fx.ir.coerce import is_literal
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import all_graphs, all_nodes, bodies, info, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.numerics.casts import (
    cast_for,
    is_float,
    pin_for,
    takes_any_float,
)
from onnx2fx.reader.recipes import Cast
from onnx2fx.reader.stored import Stored

_EXACT_IN_BFLOAT16 = 256
_ATTRIBUTE = re.compile(r"\w+(\.\w+)+")


def pin_positions(root: fx.Graph, dtype: torch.dtype) -> None:
    """`dtype` is the model's."""
    regions = [
        {node: info(node).dtype for node in _on_positions(graph, dtype)}
        for graph in all_graphs(root)
    ]
    _store_as_integers(root, {node for nodes in regions for node in nodes})
    for nodes in regions:
        _pin(nodes, dtype)


def _on_positions(graph: fx.Graph, dtype: torch.dtype) -> list[fx.Node]:
    free: set[fx.Node] = set()  # the floats that no float input or weight affects
    counted: set[fx.Node] = set()  # whatever comes from an `arange`
    pending = []
    for node in graph.nodes:
        name, floats = op_name(node), list(filter(is_float, node.all_input_nodes))
        if not free.issuperset(floats):
            continue
        if name == "arange" or not counted.isdisjoint(floats or node.all_input_nodes):
            counted.add(node)
        if info(node).dtype in (torch.float32, dtype) and _is_plain(node):
            free.add(node)
            pending += [node] * (name in ("sin", "cos"))
        elif _makes_whole(node) or (has(node, Trait.COMPARISON) and node in counted):
            pending += floats
    found: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(is_float, node.all_input_nodes)
    return [node for node in graph.nodes if node in found]


def _store_as_integers(root: fx.Graph, pinned: set[fx.Node]) -> None:
    """A table of positions stays exact as integers, which `.half()` leaves alone."""
    uses: defaultdict[Stored, list[fx.Node]] = defaultdict(list)
    for node in all_nodes(root):
        if data := stored(node):
            uses[data].append(node)
    for data, nodes in uses.items():
        if not (pinned.issuperset(nodes) and data.numel and _is_buffer(nodes[0])):
            continue
        table = data.read().float()
        if (table % 1 == 0).all() and _EXACT_IN_BFLOAT16 < table.abs().max() < 2**31:
            whole = data.with_recipe(Cast(torch.int32, data.shape, data.recipe))
            for node in nodes:
                notes(node).member, notes(node).type = whole, Info.of(whole)


def _pin(nodes: dict[fx.Node, torch.dtype | None], dtype: torch.dtype) -> None:
    """`nodes` has the dtype that the file gives each."""
    # A float buffer is halved with the model, whatever we do.
    inside = {node for node in nodes if not _is_buffer(node)}
    for node in filter(_is_buffer, nodes):
        for user in list(node.users):
            if user in inside and not _promotes(user, inside):
                pin_for(user, node, nodes[node] or dtype)
    for node in filter(inside.__contains__, nodes):
        notes(node).type = replace(info(node), pinned=True)
        outside = [
            user
            for user in node.users
            if user not in inside and not takes_any_float(user)
        ]
        if outside and info(node).dtype == dtype:
            cast_for(outside, node, dtype)


def _is_buffer(node: fx.Node) -> bool:
    """A tiny tensor is written into the code, unless it has an attribute's name."""
    data = stored(node)
    return bool(data and (not is_literal(data) or _ATTRIBUTE.fullmatch(data.name)))


def _promotes(node: fx.Node, inside: set[fx.Node]) -> bool:
    """Whether torch widens all operands by itself; a scalar tensor has no say."""
    operands = inside.intersection(node.all_input_nodes)
    return has(node, Trait.ARITHMETIC) and any(info(n).rank for n in operands)


def _makes_whole(node: fx.Node) -> bool:
    is_index = op_name(node) == "to" and info(node).dtype in (torch.int64, torch.int32)
    return is_index or op_name(node) in ("item", "tolist")


def _is_plain(node: fx.Node) -> bool:
    if not info(node).is_tensor or info(node).narrow:
        return False
    if data := stored(node):
        return not data.learned
    if notes(node).random or bodies(node) or op_name(node) == "casts.reinterpret":
        return False
    # Of a tuple or a list, we can't tell what it was made from.
    whole = all(info(n).is_tensor or info(n).host for n in node.all_input_nodes)
    return whole and bool(op_name(node))
