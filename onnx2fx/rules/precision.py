"""Keeps arithmetic on positions and sizes in float32 when the model is halved.

bfloat16 can't count past 256. That would spoil whatever becomes an index, a size, a
mask or the phase of a wave. Fourier transforms stay float32 too: torch has few others.
"""

from dataclasses import replace

import torch
from torch import fx

from onnx2fx.graph.coerce import is_literal
from onnx2fx.graph.infer import ARITHMETIC, COMPARISONS
from onnx2fx.graph.nodes import all_graphs, all_nodes, bodies, info, op_name, stored
from onnx2fx.graph.notes import notes

_TRANSFORMS = ("stft", "fft_", "complex", "signal.from_parts")
_LOWEST = {torch.finfo(torch.float32).min / n for n in (1, 2)}


def pin_positions(root: fx.Graph) -> None:
    if any(map(_brings_float32, all_nodes(root))):
        for graph in all_graphs(root):
            _pin(_needing_float32(graph))
            _cast_defaults(graph)
            _widen_transforms(graph)


def _brings_float32(node: fx.Node) -> bool:
    """Whether this is an input or a weight that `.half()` would change."""
    data = stored(node)
    return _is_float32(node) and (data.learned if data else node.op == "placeholder")


def _needing_float32(graph: fx.Graph) -> list[fx.Node]:
    free: set[fx.Node] = set()  # the floats that no float input or weight affects
    counted: set[fx.Node] = set()  # whatever comes from an `arange`
    pending = []
    for node in graph.nodes:
        name, floats = op_name(node), list(filter(_is_float, node.all_input_nodes))
        if not free.issuperset(floats):
            continue
        if name == "arange" or not counted.isdisjoint(floats or node.all_input_nodes):
            counted.add(node)
        if _is_float32(node) and _is_plain(node):
            free.add(node)
            pending += [node] * (name in ("sin", "cos"))
        elif _makes_whole(node) or (name in COMPARISONS and node in counted):
            pending += floats
    found: set[fx.Node] = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(_is_float, node.all_input_nodes)
    return [node for node in graph.nodes if node in found]


def _pin(nodes: list[fx.Node]) -> None:
    # A buffer is halved with the model, whatever we do.
    buffers = [n for n in nodes if (data := stored(n)) and not is_literal(data)]
    inside = set(nodes) - set(buffers)
    for node in buffers:
        for user in list(node.users):
            if user in inside and not _promotes(user, inside):
                user.replace_input_with(node, _cast(node, user, pinned=True))
    for node in filter(inside.__contains__, nodes):
        notes(node).type = replace(info(node), pinned=True)
        outside = [
            user
            for user in node.users
            if user not in inside and not _takes_any_float(user)
        ]
        if outside:
            _cast_for(outside, node)


def _cast_defaults(graph: fx.Graph) -> None:
    """`torch.where(mask, 0.0, -1e9)` has torch's default dtype, not the model's."""
    for node in list(graph.nodes):
        name, known = op_name(node), info(node)
        takes_numbers = name == "where" or name in ARITHMETIC
        if takes_numbers and _is_float32(node) and not known.pinned:
            users = [user for user in node.users if not _takes_any_float(user)]
            if not users or any(map(_is_float, node.all_input_nodes)):
                continue
            if name == "where" and not _LOWEST.isdisjoint(node.args[1:]):
                _fill_instead(node)
            else:
                _cast_for(users, node)


def _fill_instead(node: fx.Node) -> None:
    """The lowest number follows the model, and float64's would overflow a `where`."""
    flags, chosen, other = node.args
    with node.graph.inserting_before(node):
        filled = node.graph.create_node(
            "call_function", torch.full_like, (flags, other), {"dtype": torch.float32}
        )
    notes(filled).type, notes(filled).origin = info(node), notes(node).origin
    node.op, node.target = "call_method", "masked_fill"
    node.args = filled, flags, chosen


def _widen_transforms(graph: fx.Graph) -> None:
    spectra: set[fx.Node] = set()
    for node in list(graph.nodes):
        if op_name(node).startswith(_TRANSFORMS):
            for operand in node.all_input_nodes:
                if _is_float32(operand) and not info(operand).pinned:
                    node.replace_input_with(operand, _cast(operand, node, pinned=True))
        elif info(node).host or spectra.isdisjoint(node.all_input_nodes):
            continue
        if _is_float32(node):
            notes(node).type = replace(info(node), pinned=True)
            if users := [user for user in node.users if not _takes_any_float(user)]:
                _cast_for(users, node)
        elif (dtype := info(node).dtype) is None or dtype.is_complex:
            spectra.add(node)


def _cast_for(users: list[fx.Node], node: fx.Node) -> None:
    """Give `users` the value of `node` in the model's dtype."""
    cast = _cast(node, node, pinned=False)
    if op_name(node) in ("sin", "cos"):
        notes(cast).role = op_name(node)
    notes(cast).name, notes(node).name = notes(node).name, None
    for user in users:
        user.replace_input_with(node, cast)


def _cast(node: fx.Node, beside: fx.Node, pinned: bool) -> fx.Node:
    with node.graph.inserting_after(node):
        cast = node.graph.create_node(
            "call_method", "to", (node, torch.float32), {}, "v"
        )
    notes(cast).type = replace(info(node), pinned=pinned)
    notes(cast).origin = notes(beside).origin
    return cast


def _promotes(node: fx.Node, inside: set[fx.Node]) -> bool:
    """Whether torch widens all operands by itself; a scalar tensor has no say."""
    operands = inside.intersection(node.all_input_nodes)
    return op_name(node) in ARITHMETIC and any(info(n).rank for n in operands)


def _takes_any_float(node: fx.Node) -> bool:
    name = op_name(node)
    return name == "to" or name in COMPARISONS or info(node).host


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


def _is_float(node: fx.Node) -> bool:
    known = info(node)
    return not known.host and (known.dtype is None or known.dtype.is_floating_point)


def _is_float32(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and known.dtype == torch.float32 and not known.narrow
