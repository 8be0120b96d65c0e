"""Tiny fixed tensors are written into the code, not into the weights file."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.coerce import numbers_in
from onnx2fx.ir.nodes import DEVICE, stored
from onnx2fx.ir.notes import notes


def write_out(node: fx.Node) -> fx.Node:
    """Replace a `get_attr` node with a call that makes its tensor."""
    data = stored(node)
    assert data
    keywords: dict[str, Any] = {"dtype": data.dtype, "device": DEVICE}
    with node.graph.inserting_before(node):
        if data.numel == 0:
            call = node.graph.call_function(torch.zeros, (data.shape,), keywords)
        else:
            items = numbers_in(data)
            for size in reversed(data.shape):
                items = [items[i : i + size] for i in range(0, len(items), size)]
            if data.dtype in (torch.int64, torch.bool):
                del keywords["dtype"]
            call = node.graph.call_function(torch.tensor, (items[0],), keywords)
    call.meta["notes"] = notes(node).copy(member=None)
    node.replace_all_uses_with(call)
    node.graph.erase_node(node)
    return call
