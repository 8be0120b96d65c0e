"""Makes floats that come from Python numbers alone follow the model's dtype."""

import torch
from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.edit import Editor, before, substitute, wrap
from onnx2fx.passes.numerics.casts import (
    cast_for,
    is_float,
    is_float32,
    takes_any_float,
)

_LOWEST = {torch.finfo(torch.float32).min / n for n in (1, 2)}


def cast_defaults(graph: fx.Graph) -> None:
    """`torch.where(mask, 0.0, -1e9)` has torch's default dtype, not the model's."""
    for node in list(graph.nodes):
        name, known = op_name(node), info(node)
        takes_numbers = name == "where" or has(node, Trait.ARITHMETIC)
        if takes_numbers and is_float32(node) and not known.pinned:
            users = [user for user in node.users if not takes_any_float(user)]
            if not users or any(map(is_float, node.all_input_nodes)):
                continue
            if name == "where" and not _LOWEST.isdisjoint(node.args[1:]):
                _fill_instead(node)
            else:
                cast_for(users, node, torch.float32)


def _fill_instead(node: fx.Node) -> None:
    """The lowest number follows the model, and float64's would overflow a `where`."""
    flags, chosen, other = node.args
    if 0 in (chosen, other):
        with Editor(node.graph).activate(), before(node):
            closed = ~wrap(flags) if chosen == 0 else wrap(flags)
            return substitute(node, (closed.to(torch.float32) * (chosen or other)).node)
    with node.graph.inserting_before(node):
        filled = node.graph.create_node(
            "call_function", torch.full_like, (flags, other), {"dtype": torch.float32}
        )
    notes(filled).type, notes(filled).origin = info(node), notes(node).origin
    node.op, node.target = "call_method", "masked_fill"
    node.args = filled, flags, chosen
