"""onnxruntime's fused attention operators."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Int
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import attention_steps as steps
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import settings
from onnx2fx.reader.model import Node
from onnx2fx.runtime import attention as runtime

_FILL = -10000.0


@op("Attention", domain=DOMAIN, fold=False)
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILL,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
) -> list[Tensor]:
    _refuse(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length is not None,
    )
    packed = x @ weight if bias is None else x @ weight + bias
    packed.typed(shape=[*steps.sizes_of(x, 3)[:2], weight.dim_at(1)])
    q, k, v = (
        steps.split_heads(p, num_heads) for p in _thirds(packed, qkv_hidden_sizes)
    )
    if past is not None:
        k, v = steps.appended(past[0], k), steps.appended(past[1], v)
    added = _additive(mask, attention_bias, k, mask_filter_value)
    y = _attend(q, k, v, added, unidirectional, scale)
    if not any(node.outputs[1:]):
        return [y]
    return [y, call(torch.stack, [k, v]).typed(k.dtype, [2, *steps.sizes_of(k, 4)])]


@op("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILL,
) -> list[Tensor]:
    _refuse(
        past_sequence_length=past_sequence_length is not None,
        cache_indirection=cache_indirection is not None,
    )
    if (past_key is None) != (past_value is None):
        raise InvalidModelError("past_key and past_value must be given together")
    if key is None:
        steps.sizes_of(query, 5)
        query, key, value = (query[:, :, :, i].flatten(2) for i in range(3))
    elif value is None:
        steps.sizes_of(key, 5)
        key, value = (key[:, :, :, i].flatten(2) for i in range(2))
    if bias is not None:
        if key.rank is None:
            raise UnsupportedError("a bias needs a key of known rank")
        size = query.size(-1)
        query = (query + bias[:size]).like(query)
        if key.rank == 3:  # keys that come as heads are from a cache, and have it
            key = (key + bias[size : 2 * size]).like(key)
            value = (value + bias[2 * size :]).like(value)
    q = steps.split_heads(query, num_heads)
    new_k = steps.split_heads(key, num_heads)
    k = steps.appended(past_key, new_k)
    v = steps.appended(past_value, steps.split_heads(value, num_heads))
    counts = dims.static(steps.sizes_of(q, 4)[2:3] + steps.sizes_of(new_k, 4)[2:3])
    if unidirectional and counts and counts[0] not in (1, counts[1]):
        # onnxruntime's own kernels disagree on where the diagonal is then.
        raise UnsupportedError("unidirectional needs as many new keys as queries")
    added = _additive(mask, attention_bias, k, mask_filter_value)
    return [_attend(q, k, v, added, unidirectional, scale), k, v]


@op("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total: Int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *more: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,  # has no effect without the inputs refused below
) -> list[Tensor]:
    names = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    extra = {*(n for n, v in zip(names, more, strict=False) if v is not None)}
    _refuse(
        **dict.fromkeys(sorted(extra), True),
        an_input_after_query_seqlens=len(more) > len(names),
        qk_output=qk_output,
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
    )
    q, k, v = _grouped_heads(query, key, value, num_heads, kv_num_heads)
    lengths = last_positions.flatten() + 1
    start = (lengths - q.size(2)).clamp(min=0)
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModelError("do_rotary needs cos_cache and sin_cache")
        if positions is not None:
            positions = call(runtime.step_positions, positions, q.size(2), total)
            positions.typed(torch.int64, [None, q.dim_at(2)])
        cos, sin = _tables(cos, sin, start if positions is None else positions, q)
        q = steps.rotated(q, cos, sin, rotary_interleaved)
        k = steps.rotated(k, cos, sin, rotary_interleaved)
    k, v = _cached(past_key, k, lengths, total), _cached(past_value, v, lengths, total)
    before = local_window_size - 1 if local_window_size >= 0 else None
    limits = {"before": before, "after": 0 if causal else None, "lengths": lengths}
    mask = steps.visible_keys(q, k, start, **limits)
    if attention_bias is not None:
        padded = call(runtime.pad_mask, attention_bias, k).typed(q.dtype)
        mask = steps.masked(padded, mask)
    sinks = head_sink is not None or smooth_softmax == 1
    if softcap <= 0 and not sinks:
        return [
            steps.merge_heads(steps.attend(q, k, v, mask, scale=scale or None)),
            k,
            v,
        ]
    raw = steps.scores_of(q, k, scale or None)
    scores = steps.masked(steps.capped(raw, softcap), mask)
    if sinks:
        weights = call(runtime.sink_softmax, scores, head_sink)
    else:
        weights = call(runtime.masked_softmax, scores)
    return [steps.merge_heads(steps.weighted(weights.like(raw), v)), k, v]


@op("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if x.rank != 4 and not num_heads:
        num_heads = x.size(-1) // (2 * cos.size(1))
    split = steps.split_heads(x, num_heads)
    steps.check_rotary_width(cos, rotary_embedding_dim or split.dim_at(3))
    y = steps.rotated(split, *_tables(cos, sin, positions, split), interleaved)
    return steps.merge_heads(y, like=x).like(x)


def _refuse(**features: int) -> None:
    for name, is_used in features.items():
        if is_used:
            raise UnsupportedError(f"{name} is not supported")


def _thirds(packed: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """Queries, keys and values from the features of one tensor."""
    batch, tokens, features = steps.sizes_of(packed, 3)
    if sizes and len(sizes) != 3:
        raise InvalidModelError("qkv_hidden_sizes must have three items")
    widths = sizes or (dims.floordiv(features, 3),) * 3
    parts = packed.split(list(sizes), dim=-1) if sizes else packed.chunk(3, dim=-1)
    infos = tuple(Info(packed.dtype, (batch, tokens, width)) for width in widths)
    return parts.typed(parts=infos).unpack(3)


def _grouped_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, count: int, shared: int
) -> list[Tensor]:
    counts = [count, shared, shared]
    if key is not None and value is not None:
        return list(map(steps.split_heads, (query, key, value), counts))
    if key is not None or value is not None:
        raise InvalidModelError("key and value must be given together")
    packed = steps.split_heads(query, sum(counts))
    batch, _, tokens, size = steps.sizes_of(packed, 4)
    infos = tuple(Info(query.dtype, (batch, n, tokens, size)) for n in counts)
    return packed.split(counts, dim=1).typed(parts=infos).unpack(3)


def _tables(
    cos: Tensor, sin: Tensor, start: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows for the tokens of `x`. `start` gives the first position, or all."""
    if start.rank != 2:
        start = call(runtime.token_positions, start, x.size(2))
        start.typed(torch.int64, [None, x.dim_at(2)])
    return cos[start], sin[start]


def _cached(past: Tensor | None, new: Tensor, lengths: Tensor, total: Any) -> Tensor:
    batch, count, _, size = steps.sizes_of(new, 4)
    cache = call(runtime.update_cache, past, new, lengths, total)
    return cache.typed(new.dtype, [batch, count, None, size])


def _additive(
    mask: Tensor | None, bias: Tensor | None, key: Tensor, fill: float
) -> Tensor | None:
    if mask is None:
        return bias
    _refuse(a_mask_of_rank_4=mask.rank == 4)
    padding = call(runtime.padding_bias, mask, key, **settings(fill=(fill, _FILL)))
    return steps.masked(padding.typed(key.dtype), bias)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    unidirectional: int,
    scale: float,
) -> Tensor:
    causal = bool(unidirectional) and mask is None and q.dim_at(2) == k.dim_at(2)
    if unidirectional and not causal:
        offset = k.size(2) - q.size(2)
        mask = steps.masked(steps.visible_keys(q, k, offset, after=0), mask)
    y = steps.attend(q, k, v, mask, causal=causal, scale=scale or None, grouped=False)
    return steps.merge_heads(y)
