"""Attention and rotary embeddings, as the ONNX standard defines them."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.coerce import as_tensor
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import attention_steps as steps
from onnx2fx.ops.registry import Subgraph, op
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.runtime import attention as runtime

# Whether each of LinearAttention's rules takes `decay`, and `beta`.
_UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@op("Attention", since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    node: Node,
) -> list[Tensor]:
    if (past_key is None) != (past_value is None):
        raise InvalidModelError("past_key and past_value must be given together")
    if past_key is not None and lengths is not None:
        raise InvalidModelError("nonpad_kv_seqlen can't be combined with past_key")
    if qk_matmul_output_mode not in range(4):
        raise InvalidModelError("qk_matmul_output_mode must be 0, 1, 2 or 3")
    q = steps.split_heads(query, q_num_heads)
    k = steps.appended(past_key, steps.split_heads(key, kv_num_heads))
    v = steps.appended(past_value, steps.split_heads(value, kv_num_heads))
    if mask is not None:
        mask = _fitted(mask, q, k, may_be_short=node.opset >= 24)

    precision = torch_dtype(softmax_precision) if softmax_precision else q.dtype
    # torch's kernels take the softmax of half types in float32 anyway.
    plain = precision in (q.dtype, torch.promote_types(q.dtype, torch.float32))
    fused = plain and softcap <= 0 and not any(node.outputs[3:])
    before = None if left_window_size < 0 else left_window_size
    after = 0 if is_causal else None if right_window_size < 0 else right_window_size
    simple = all(each is None for each in (mask, past_key, lengths, before))
    causal = fused and simple and after == 0
    if not causal and any(each is not None for each in (before, after, lengths)):
        offset: Any = 0 if past_key is None else past_key.size(2)
        if lengths is not None:
            offset = lengths - q.size(2)
        limits = {"before": before, "after": after, "lengths": lengths}
        mask = steps.masked(steps.visible_keys(q, k, offset, **limits), mask)
    if fused:
        mask = None if mask is None else _widened(mask)
        y = steps.attend(
            _widened(q), _widened(k), v, mask, causal=causal, scale=scale
        ).to(q.dtype)
        return [steps.merge_heads(y, like=query), k, v]

    raw = steps.scores_of(q, k, scale)
    capped = steps.capped(raw, softcap)
    scores = steps.masked(capped, mask).like(raw)
    wide = scores.to(precision)
    weights = call(runtime.masked_softmax, wide).like(wide).to(q.dtype)
    y = steps.merge_heads(steps.weighted(weights, v), like=query)
    return [y, k, v, (raw, capped, scores, weights)[qk_matmul_output_mode]]


def _widened(x: Tensor) -> Tensor:
    """torch's float16 kernel rounds the weights, by more than the standard allows."""
    return x.to(torch.float32) if x.dtype == torch.float16 else x


def _fitted(mask: Tensor, query: Tensor, key: Tensor, may_be_short: bool) -> Tensor:
    """`mask` in a type and shape that torch takes."""
    mask = mask if mask.dtype == torch.bool else mask.to(query.dtype)
    if may_be_short and (mask.rank is None or mask.dim_at(-1) != key.dim_at(2)):
        return call(runtime.pad_mask, mask, key).typed(mask.dtype)
    if (mask.rank or 0) < 2:
        return call(torch.atleast_2d, mask).typed(mask.dtype)
    return mask


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    split = steps.split_heads(x, num_heads)
    steps.check_rotary_width(cos, rotary_embedding_dim or split.dim_at(3))
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    y = steps.rotated(split, cos, sin, interleaved)
    return steps.merge_heads(y, like=x).like(x)


@op("LinearAttention", since=27)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint that doesn't change the result
    node: Node,
) -> list[Tensor]:
    count = v_num_heads or kv_num_heads
    if (
        kv_num_heads < 1
        or max(q_num_heads, count) % kv_num_heads
        or (v_num_heads and (q_num_heads != kv_num_heads or count < kv_num_heads))
    ):
        raise InvalidModelError("the numbers of heads don't fit each other")
    operands = query, key, value, state, decay, beta
    heads, history = (q_num_heads, kv_num_heads, count), any(node.outputs[2:])
    return recurrent_attention(*operands, heads, update_rule, scale, history)


def recurrent_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    heads: tuple[int, Any, int],
    update_rule: str,
    scale: float,
    history: bool = False,
) -> list[Tensor]:
    """`heads` has the numbers of query, key and value heads."""
    if _UPDATE_RULES.get(update_rule) != (decay is not None, beta is not None):
        raise InvalidModelError(
            f"update_rule {update_rule!r} doesn't fit the decay and beta inputs given"
        )
    q, k, v = map(steps.split_heads, (query, key, value), heads)
    q_num_heads, _, count = heads
    given = {
        "state": state,
        "decay": None if decay is None else steps.split_heads(decay, count),
        "beta": beta,
        "scale": scale or None,
        "history": history or None,
    }
    settings = {name: each for name, each in given.items() if each is not None}
    result = call(runtime.linear_attention, q, k, v, **settings)
    batch, _, tokens, key_size = steps.sizes_of(q, 4)
    size, dtype = steps.sizes_of(v, 4)[3], q.dtype if state is None else state.dtype
    parts = (
        Info(q.dtype, (batch, max(q_num_heads, count), tokens, size)),
        Info(dtype, (batch, count, key_size, size)),
        Info(dtype, (batch, tokens if history else 0, count, key_size, size)),
    )
    y, *states = result.typed(parts=parts).unpack(3)
    return [steps.merge_heads(y), *states]


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    usual = torch.promote_types(query.dtype, torch.float32)
    precision = torch_dtype(softmax_precision) if softmax_precision else usual
    if score_mod is None and prob_mod is None and precision == usual:
        return steps.attend(query, key, value, scale=scale)
    scores = steps.scores_of(query.to(precision), key.to(precision), scale)
    weights = _modified(_modified(scores, score_mod).softmax(dim=-1), prob_mod)
    return steps.weighted(weights, value).to(query.dtype)


def _modified(x: Tensor, modifier: Subgraph | None) -> Tensor:
    if modifier is None:
        return x
    results = modifier(x)
    if len(results) != 1:
        raise InvalidModelError("a modifier graph must have exactly one output")
    return as_tensor(results[0]).like(x)
