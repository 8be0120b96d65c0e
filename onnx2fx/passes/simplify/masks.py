"""Attention masks, as a person would build them from positions and padding."""

from typing import Any

from torch import fx

from onnx2fx.ir.dims import Dim
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import info
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import value_of
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.predicates import meet
from onnx2fx.passes.simplify.indexing import full_key

RULES = Rules()


@RULES.add(lambda x, key: x[key])
def cut_to_own_length(x: Tensor, root: Tensor) -> Tensor | None:
    """Each layer cuts the mask to its keys, whose number the inputs declare equal.

    Should they differ after all, the call that takes the mask raises.
    """
    *others, last = full_key(root.node) or [None]
    if not isinstance(last, slice) or last.start or last.step:
        return None
    length = value_of(last.stop)
    if any(item != ALL for item in others) or not meet(x.dim_at(-1), length):
        return None
    return x if any(_demands(u, root.node, length) for u in root.node.users) else None


def _demands(user: fx.Node, mask: fx.Node, length: Dim | None) -> bool:
    """Whether `user` lines the last axis of `mask` up with one of this length."""
    if has(user, Trait.ATTENTION) and user.kwargs.get("attn_mask") is mask:
        key: Any = user.args[1]
        return meet(Tensor(key).dim_at(-2), length)
    shapes = [info(n).shape for n in user.all_input_nodes if n is not mask]
    fits = any(shape and meet(shape[-1], length) for shape in shapes)
    return fits and has(user, Trait.BROADCASTS)
