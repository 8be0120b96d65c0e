"""Halves the lowest float where it masks an attention.

CUDA's fused kernels multiply the scores by log2(e), which takes that number to minus
infinity. A fully masked row would then give zeros, where ONNX gives the values' mean.
"""

import torch
from torch import fx

from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import Editor, before, wrap
from onnx2fx.passes.fuse import masking
from onnx2fx.runtime.attention import limit_mask, nan_without_keys


def halve_lowest_masks(graph: fx.Graph) -> None:
    calls = [node for node in graph.nodes if has(node, Trait.ATTENTION)]
    for mask in dict.fromkeys(node.kwargs.get("attn_mask") for node in calls):
        if not isinstance(mask, fx.Node) or mask.graph is not graph:
            continue
        dtype = info(mask).dtype
        if dtype not in (torch.float32, torch.bfloat16):
            continue
        lowest, x = torch.finfo(dtype).min, Tensor(mask)
        low, _ = masking.value_range(x, {})
        # A mask that comes from outside is as likely to hold it as minus infinity.
        unknown = any(user.target is nan_without_keys for user in mask.users)
        holds_lowest = unknown or -torch.inf < low < lowest / 2
        if not holds_lowest or masking.leaves_rows_open(x, True):
            continue
        users = [user for user in mask.users if has(user, Trait.ATTENTION)]
        if len(users) < len(mask.users) or not _halve_literal(mask, lowest):
            with Editor(graph).activate(), before(mask.next, owner=mask):
                limited = call(limit_mask, x).like(x).node
            for user in users:
                user.update_kwarg("attn_mask", limited)


def _halve_literal(node: fx.Node, lowest: float) -> bool:
    """Change the number itself, if just one step brings it into the mask."""
    while has(node, Trait.RESHAPE | Trait.INDEX | Trait.EXPAND):
        node = node.all_input_nodes[0]
        if len(node.users) > 1:
            return False
    others = [arg for arg in node.args if arg != lowest]
    if op_name(node) not in ("mul", "where", "masked_fill") or (
        len(others) != len(node.args) - 1
        or any(masking.value_range(wrap(arg), {})[0] < -1 for arg in others)
    ):
        return False
    node.args = tuple(lowest / 2 if arg == lowest else arg for arg in node.args)
    return True
