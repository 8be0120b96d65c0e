"""Fused operators pass heads on merged, though each of them works on single heads."""

from typing import Any

from onnx2fx.ir import dims
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor
from onnx2fx.ops import attention_steps as steps


def unmerged(x: Tensor, count: Any) -> Tensor | None:
    """The (batch, tokens, count, size) tensor that `x` is a reshape of, if any."""
    if x.shape is None or x.rank != 3 or not has(x.node, Trait.RESHAPE):
        return None
    source = Tensor(x.node.all_input_nodes[0])
    if source.shape is None or source.rank != 4 or not dims.static(source.shape[2:]):
        return None
    return source if source.shape[:3] == (*x.shape[:2], count) else None


def split_heads(x: Tensor, count: Any) -> Tensor:
    """As in `attention_steps`, but it doesn't merge heads only to split them again."""
    heads = unmerged(x, count) if isinstance(count, int) else None
    return steps.split_heads(x, count) if heads is None else heads.transpose(1, 2)
