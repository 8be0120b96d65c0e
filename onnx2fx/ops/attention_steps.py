"""The steps that every attention operator is built from.

Queries, keys and values have the shape (batch, heads, tokens, size) unless noted.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.values import Tensor, call
from onnx2fx.runtime import attention as runtime


def sizes_of(x: Tensor, rank: int) -> dims.Shape:
    """The shape of `x`, which must have this rank."""
    if x.rank not in (None, rank):
        raise InvalidModelError(f"expected an input of rank {rank}, but got {x.rank}")
    return x.shape or tuple(dims.fresh() for _ in range(rank))


def split_heads(x: Tensor, heads: Any) -> Tensor:
    """Split (batch, tokens, features) into heads, unless `x` is 4-D already."""
    if x.rank == 4:
        return x
    if x.rank is None:
        return call(runtime.as_heads, x, heads).typed(x.dtype, [None] * 4)
    batch, tokens, features = sizes_of(x, 3)
    if not isinstance(heads, int):
        shape = [batch, tokens, heads, None]
    elif heads < 1 or (isinstance(features, int) and features % heads):
        raise InvalidModelError(f"the features can't be split into {heads} heads")
    else:
        shape = [batch, tokens, heads, dims.floordiv(features, heads)]
    return x.unflatten(-1, (heads, -1)).typed(x.dtype, shape).transpose(1, 2)


def merge_heads(x: Tensor, like: Tensor | None = None) -> Tensor:
    """Undo `split_heads`, unless `like` was 4-D in the first place."""
    if like is None or like.rank == 3:
        return x.transpose(1, 2).flatten(2)
    return x if like.rank == 4 else call(runtime.heads_like, x, like).typed(x.dtype)


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    return new if past is None else call(torch.cat, [past, new], dim=2)


def visible_keys(query: Tensor, key: Tensor, offset: Any = 0, **limits: Any) -> Tensor:
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    start = () if isinstance(offset, int) and offset == 0 else (offset,)
    return call(runtime.visible_keys, query, key, *start, **limits).typed(torch.bool)


def masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Apply a boolean or an additive mask to scores, or to another mask."""
    if mask is None:
        return scores
    if scores.dtype == torch.bool:
        return scores & mask if mask.dtype == torch.bool else masked(mask, scores)
    if mask.dtype == torch.bool:
        return call(torch.where, mask, scores, -math.inf).typed(scores.dtype)
    return scores + mask


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = True,
) -> Tensor:
    """`grouped` says that the operator lets query heads share a key head."""
    settings: dict[str, Any] = {} if mask is None else {"attn_mask": mask}
    if causal:
        settings["is_causal"] = True
    if scale is not None and not _is_usual(scale, query):
        settings["scale"] = scale
    if grouped and _may_share(key, query):
        settings["enable_gqa"] = True
    value = value.to(query.dtype)
    y = call(F.scaled_dot_product_attention, query, key, value, **settings)
    return y.typed(query.dtype, (*sizes_of(query, 4)[:3], sizes_of(value, 4)[3]))


def scores_of(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    key = _repeated(key, query)
    settings = {} if scale is None or _is_usual(scale, query) else {"scale": scale}
    scores = call(runtime.attention_scores, query, key, **settings)
    return scores.typed(query.dtype, (*sizes_of(query, 4)[:3], sizes_of(key, 4)[2]))


def capped(scores: Tensor, softcap: float) -> Tensor:
    return call(torch.tanh, scores / softcap) * softcap if softcap > 0 else scores


def weighted(weights: Tensor, value: Tensor) -> Tensor:
    y = weights @ _repeated(value.to(weights.dtype), weights)
    return y.typed(weights.dtype, (*sizes_of(weights, 4)[:3], sizes_of(value, 4)[3]))


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    half = cos.dim_at(-1)
    if not interleaved and isinstance(half, int) and x.dim_at(-1) == 2 * half:
        return call(runtime.rotate_halves, x, cos, sin).like(x)
    settings = {"interleaved": True} if interleaved else {}
    return call(runtime.apply_rotary, x, cos, sin, **settings).like(x)


def check_rotary_width(cos: Tensor, width: dims.Dim | None) -> None:
    """The tables decide how many features are rotated, so they must agree."""
    half = cos.dim_at(-1)
    if isinstance(half, int) and isinstance(width, int) and 2 * half != width:
        raise InvalidModelError(f"tables of width {half} can't rotate {width} features")


def _is_usual(scale: float, query: Tensor) -> bool:
    size = query.dim_at(-1)
    return isinstance(size, int) and math.isclose(scale * size**0.5, 1, rel_tol=2e-7)


def _may_share(x: Tensor, query: Tensor) -> bool:
    return x.dim_at(1) is None or x.dim_at(1) != query.dim_at(1)


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    if not _may_share(x, query):
        return x
    batch, _, tokens, size = sizes_of(x, 4)
    result = call(runtime.repeat_heads, x, query)
    return result.typed(x.dtype, [batch, query.dim_at(1), tokens, size])
