"""The casts between values that keep their precision and those in the model's dtype."""

from dataclasses import replace

import torch
from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.ops import Trait, has


def cast_for(users: list[fx.Node], node: fx.Node, dtype: torch.dtype) -> None:
    """Give `users` the value of `node` in `dtype`, which is the model's."""
    cast = _cast(node, node, dtype, pinned=False)
    if op_name(node) in ("sin", "cos"):
        notes(cast).role = op_name(node)
    notes(cast).name, notes(node).name = notes(node).name, None
    for user in users:
        user.replace_input_with(node, cast)


def pin_for(user: fx.Node, node: fx.Node, dtype: torch.dtype) -> None:
    """Give `user` the value of `node` at least as exact as `dtype`, in any model."""
    user.replace_input_with(node, _cast(node, user, dtype, pinned=True))


def _cast(node: fx.Node, beside: fx.Node, dtype: torch.dtype, pinned: bool) -> fx.Node:
    known = replace(info(node), dtype=dtype, pinned=pinned)
    noted = Notes(known, origin=notes(beside).origin)
    with node.graph.inserting_after(node):
        return create(node.graph, "call_method", "to", (node, dtype), noted=noted)


def takes_any_float(node: fx.Node) -> bool:
    return has(node, Trait.CAST | Trait.COMPARISON) or info(node).host


def is_float(node: fx.Node) -> bool:
    known = info(node)
    return not known.host and (known.dtype is None or known.dtype.is_floating_point)


def is_float32(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and known.dtype == torch.float32 and not known.narrow
