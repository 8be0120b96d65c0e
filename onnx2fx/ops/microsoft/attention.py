"""onnxruntime's fused attention operators."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import attention_steps as steps
from onnx2fx.ops.microsoft import DOMAIN, refuse
from onnx2fx.ops.microsoft.quantized import dynamic_matmul, matmul_to_float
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
    refuse(
        do_rotary=do_rotary,
        rotary_embedding_dim=rotary_embedding_dim,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length is not None,
    )
    packed = x @ weight if bias is None else x @ weight + bias
    packed.typed(shape=[*steps.sizes_of(x, 3)[:2], weight.dim_at(1)])
    q, k, v = _own_heads(_thirds(packed, qkv_hidden_sizes), num_heads, past)
    added = _additive(mask, attention_bias, k, mask_filter_value)
    return _with_present(_attend(q, k, v, added, unidirectional, scale), k, v, node)


@op("QAttention", domain=DOMAIN, fold=False)
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILL,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    node: Node,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    if (floats := _before_quantising(x, x_scale, x_zero)) is not None:
        packed = dynamic_matmul(floats, weight, weight_scale, weight_zero, bias)
    else:
        zeros = x_zero, weight_zero
        packed = matmul_to_float(x, weight, x_scale, weight_scale, *zeros, bias)
    packed.typed(shape=[*steps.sizes_of(x, 3)[:2], weight.dim_at(1)])
    q, k, v = _own_heads(_thirds(packed, ()), num_heads, past)
    added = _additive(mask, None, k, mask_filter_value)
    return _with_present(_attend(q, k, v, added, unidirectional, scale), k, v, node)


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
    refuse(
        past_sequence_length=past_sequence_length is not None,
        cache_indirection=cache_indirection is not None,
    )
    if (past_key is None) != (past_value is None):
        raise InvalidModelError("past_key and past_value must be given together")
    if key is None:
        query, key, value = _unpacked(query, 3, as_heads=bias is None)
    elif value is None:
        key, value = _unpacked(key, 2, as_heads=bias is None)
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


def _unpacked(packed: Tensor, count: int, as_heads: bool) -> list[Tensor]:
    """The parts of (batch, tokens, heads, count, size)."""
    steps.sizes_of(packed, 5)
    parts = (packed[:, :, :, i] for i in range(count))
    return [x.transpose(1, 2) if as_heads else x.flatten(2) for x in parts]


def _before_quantising(codes: Tensor, *coding: Tensor | None) -> Tensor | None:
    """The input of the DynamicQuantizeLinear whose three outputs these are."""
    source: Any = codes.node.args[0] if op_name(codes.node) == "getitem" else None
    if op_name(source) != "quantization.dynamic_quantize":
        return None
    found = [None if each is None else each.node.args for each in coding]
    floats = Tensor(source.args[0])
    fits = found == [(source, 1), (source, 2)] and floats.dtype == torch.float32
    return floats if fits else None


def _own_heads(parts: list[Tensor], count: int, past: Tensor | None) -> list[Tensor]:
    q, k, v = (steps.split_heads(part, count) for part in parts)
    if past is None:
        return [q, k, v]
    return [q, steps.appended(past[0], k), steps.appended(past[1], v)]


def _with_present(y: Tensor, k: Tensor, v: Tensor, node: Node) -> list[Tensor]:
    if not any(node.outputs[1:]):
        return [y]
    return [y, call(torch.stack, [k, v]).typed(k.dtype, [2, *steps.sizes_of(k, 4)])]


def _thirds(packed: Tensor, sizes: tuple[int, ...]) -> list[Tensor]:
    """Queries, keys and values from the features of one tensor."""
    batch, tokens, features = steps.sizes_of(packed, 3)
    if sizes and len(sizes) != 3:
        raise InvalidModelError("qkv_hidden_sizes must have three items")
    widths = sizes or (dims.floordiv(features, 3),) * 3
    parts = packed.split(list(sizes), dim=-1) if sizes else packed.chunk(3, dim=-1)
    infos = tuple(Info(packed.dtype, (batch, tokens, width)) for width in widths)
    return parts.typed(parts=infos).unpack(3)


def _additive(
    mask: Tensor | None, bias: Tensor | None, key: Tensor, fill: float
) -> Tensor | None:
    if mask is None:
        return bias
    refuse(a_mask_of_rank_4=mask.rank == 4)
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
