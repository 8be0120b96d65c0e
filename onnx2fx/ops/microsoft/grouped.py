"""GroupQueryAttention, which also keeps a cache, and rotates and normalises."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.coerce import Int
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import attention_steps as steps
from onnx2fx.ops.microsoft import DOMAIN, refuse
from onnx2fx.ops.microsoft.heads import split_heads
from onnx2fx.ops.microsoft.rotary import rows_at
from onnx2fx.ops.normalization import rms_norm
from onnx2fx.ops.registry import op
from onnx2fx.runtime import attention as runtime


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
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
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
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Tensor]:
    refuse(
        k_scale=k_scale is not None,
        v_scale=v_scale is not None,
        query_seqlens=query_seqlens is not None,
        qk_output=qk_output,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width,
    )
    window = local_window_size
    if window >= 0 and not causal:
        raise InvalidModelError("local_window_size needs causal attention")
    if sliding_window_cache and window < 1:
        raise InvalidModelError("sliding_window_cache needs a local_window_size")
    if (q_norm_weight is None) != (k_norm_weight is None):
        raise InvalidModelError("q_norm_weight and k_norm_weight go together")
    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_norm(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = rms_norm(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    lengths = (last_positions.flatten() + 1).named("lengths")
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModelError("do_rotary needs cos_cache and sin_cache")
        cos, sin = rows_at(_positions(positions, q, lengths, total), cos, sin)
        q = steps.rotated(q, cos, sin, rotary_interleaved)
        k = steps.rotated(k, cos, sin, rotary_interleaved)
    if sliding_window_cache:
        refuse(attention_bias_with_a_sliding_cache=attention_bias is not None)
        k, present_key = _slid(past_key, k.named("k"), lengths, total, window)
        v, present_value = _slid(past_value, v.named("v"), lengths, total, window)
        present_key.named("present_key")
        present_value.named("present_value")
    else:
        k = present_key = _cached(past_key, k, lengths, total)
        v = present_value = _cached(past_value, v, lengths, total)
    mask = _mask(q, k, lengths, causal, window, sliding_window_cache)
    if attention_bias is not None:
        padded = call(runtime.pad_mask, attention_bias, k).typed(q.dtype)
        mask = steps.masked(padded, mask)
    sinks = head_sink is not None or smooth_softmax == 1
    if softcap <= 0 and not sinks:
        y = steps.attend(q, k, v, mask, scale=scale or None)
    else:
        raw = steps.scores_of(q.named("q"), k.named("k"), scale or None)
        scores = steps.masked(steps.capped(raw, softcap), mask.named("mask"))
        if sinks:
            weights = call(runtime.sink_softmax, scores, head_sink)
        else:
            weights = call(runtime.masked_softmax, scores)
        y = steps.weighted(weights.like(raw).named("weights"), v.named("v"))
    return [steps.merge_heads(y), present_key, present_value]


def _heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, count: int, shared: int
) -> list[Tensor]:
    counts = [count, shared, shared]
    if key is not None and value is not None:
        _name_piece(query, "q")
        _name_piece(key, "k")
        return list(map(split_heads, (query, key, value), counts))
    if key is not None or value is not None:
        raise InvalidModelError("key and value must be given together")
    packed = steps.split_heads(query, sum(counts))
    batch, _, tokens, size = steps.sizes_of(packed, 4)
    infos = tuple(Info(query.dtype, (batch, n, tokens, size)) for n in counts)
    return packed.split(counts, dim=1).typed(parts=infos).unpack(3)


def _name_piece(x: Tensor, name: str) -> None:
    """Name the piece of a joint projection that `x` is, but for a norm of each head."""
    node = x.node
    while op_name(node) in ("reshape", "rms_norm"):
        node = node.all_input_nodes[0]
    if op_name(node) == "getitem":
        Tensor(node).named(name)


def _positions(given: Tensor | None, q: Tensor, lengths: Tensor, total: Any) -> Tensor:
    if given is None:
        positions = call(runtime.last_positions, lengths, q.size(2))
    else:
        positions = call(runtime.step_positions, given, q.size(2), total)
    batch = lengths.dim_at(0) if given is None else None
    return positions.typed(torch.int64, [batch, q.dim_at(2)]).named("positions")


def _mask(
    q: Tensor, k: Tensor, lengths: Tensor, causal: int, window: int, slides: int
) -> Tensor:
    if not causal:
        return steps.visible_keys(q, k, lengths=lengths)
    shape = [lengths.dim_at(0), 1, q.dim_at(2), k.dim_at(2)]
    if slides:
        mask = call(runtime.sliding_mask, q, k, lengths, window=window)
        return mask.typed(torch.bool, shape)
    mask = call(runtime.causal_mask, q, k, lengths).typed(torch.bool, shape)
    if window < 0:
        return mask
    return call(runtime.within_window, mask, lengths, window).like(mask)


def _cached(past: Tensor | None, new: Tensor, lengths: Tensor, total: Any) -> Tensor:
    return _with_rows(call(runtime.update_cache, past, new, lengths, total), new)


def _slid(
    past: Tensor | None, new: Tensor, lengths: Tensor, total: Any, window: int
) -> list[Tensor]:
    parts = call(runtime.slide_cache, past, new, lengths, total, window=window).unpack(
        2
    )
    return [_with_rows(part, new) for part in parts]


def _with_rows(cache: Tensor, new: Tensor) -> Tensor:
    batch, count, _, size = steps.sizes_of(new, 4)
    return cache.typed(new.dtype, [batch, count, None, size])
