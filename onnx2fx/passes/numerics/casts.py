"""The casts between values that stay float32 and those in the model's dtype."""

from dataclasses import replace

import torch
from torch import fx

from onnx2fx.graph.infer import COMPARISONS
from onnx2fx.graph.nodes import info, op_name
from onnx2fx.graph.notes import notes


def cast_for(users: list[fx.Node], node: fx.Node) -> None:
    """Give `users` the value of `node` in the model's dtype."""
    cast = cast_after(node, node, pinned=False)
    if op_name(node) in ("sin", "cos"):
        notes(cast).role = op_name(node)
    notes(cast).name, notes(node).name = notes(node).name, None
    for user in users:
        user.replace_input_with(node, cast)


def cast_after(node: fx.Node, beside: fx.Node, pinned: bool) -> fx.Node:
    with node.graph.inserting_after(node):
        cast = node.graph.create_node(
            "call_method", "to", (node, torch.float32), {}, "v"
        )
    notes(cast).type = replace(info(node), pinned=pinned)
    notes(cast).origin = notes(beside).origin
    return cast


def takes_any_float(node: fx.Node) -> bool:
    name = op_name(node)
    return name == "to" or name in COMPARISONS or info(node).host


def is_float(node: fx.Node) -> bool:
    known = info(node)
    return not known.host and (known.dtype is None or known.dtype.is_floating_point)


def is_float32(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and known.dtype == torch.float32 and not known.narrow
