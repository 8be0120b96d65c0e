"""Layers that carry a state of fixed size in attention's place, and their gates."""

from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.attention import recurrent_attention
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.convolution import causal_conv
from onnx2fx.ops.microsoft import DOMAIN, refuse
from onnx2fx.ops.microsoft.heads import unmerged
from onnx2fx.ops.normalization import rms_norm
from onnx2fx.ops.quantization import given
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import settings
from onnx2fx.runtime.delta_rule import gated_delta_rule

_GATES: dict[str, Any] = {"silu": F.silu, "swish": F.silu, "sigmoid": torch.sigmoid}


@op("CausalConvWithState", domain=DOMAIN, fold=False)
def conv_with_state(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    refuse(ndim=ndim != 1, state_window=state_window)
    sizes_of(w, 3)
    if not channels_last:
        sizes_of(x, 3)
        return causal_conv(x, w, b, past, activation, dilation, may_be_empty=False)
    if x.rank is None:
        raise UnsupportedError("channels_last needs an input of known rank")
    rows = x.flatten(2).transpose(1, 2)
    past = None if past is None else past.flatten(2).transpose(1, 2)
    y, state = causal_conv(rows, w, b, past, activation, dilation, may_be_empty=False)
    y, state = y.transpose(1, 2), state.transpose(1, 2)
    if x.rank == 3:
        return y, state
    channels = [x.size(axis) for axis in range(2, x.rank)]
    return y.unflatten(2, channels).like(x), state.unflatten(2, channels).typed(
        x.dtype, [state.dim_at(0), state.dim_at(1), *channels]
    )


@op("LinearAttention", domain=DOMAIN)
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
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # a hint that doesn't change the result
    state_window: int = 0,
) -> list[Tensor]:
    refuse(state_window=state_window)
    fewer, more = sorted((q_num_heads, kv_num_heads))
    if fewer < 1 or more % fewer:
        raise InvalidModelError("the numbers of heads don't fit each other")
    # Values may share a key head. A key is as large as a query.
    key_heads = key.size(-1) // (query.size(-1) // q_num_heads)
    counts = q_num_heads, key_heads, kv_num_heads
    if update_rule == "gated_delta" and decay is not None and beta is not None:
        fades_by_head = decay.dim_at(-1) == kv_num_heads
        if fades_by_head and _share_values(counts, query, key, value):
            return _delta_rule([query, key, value], counts, decay, beta, state, scale)
    operands = query, key, value, state, decay, beta
    return recurrent_attention(*operands, counts, update_rule, scale)[:2]


def _share_values(counts: tuple[int, Any, int], *tensors: Tensor) -> bool:
    """Whether all sizes are known, and each value head has one query and one key."""
    widths = dims.static(tuple(sizes_of(x, 3)[2] for x in tensors))
    if not widths or not all(isinstance(count, int) and count for count in counts):
        return False
    return not any(w % n or counts[2] % n for w, n in zip(widths, counts, strict=True))


def _delta_rule(
    tensors: list[Tensor],
    counts: tuple[int, ...],
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    scale: float,
) -> list[Tensor]:
    """The usual case, in chunks: a step for each token is slow, and large to train."""
    sizes = [x.size(-1) // count for x, count in zip(tensors, counts, strict=True)]
    q, k, v = (_by_head(*each) for each in zip(tensors, sizes, strict=True))
    q, k, v = q.named("q"), k.named("k"), v.named("v")
    options = settings(scale=(scale or sizes[0] ** -0.5, 1.0))
    result = call(gated_delta_rule, *given(q, k, v, decay, beta, state), **options)
    shape = sizes_of(v, 4)[0], counts[2], *sizes[1:]
    last = Info((v if state is None else state).dtype, shape)
    y, state = result.typed(parts=(Info(v.dtype, v.shape), last)).unpack(2)
    return [y.flatten(2), state.named("state")]


def _by_head(x: Tensor, size: Any) -> Tensor:
    """With the last axis split into heads of this size."""
    *others, width = x.shape or ()
    if not isinstance(size, int):
        return x.unflatten(-1, (-1, size)).typed(x.dtype, [*others, None, None])
    count = dims.floordiv(width, size)
    if (heads := unmerged(x, count)) is not None:
        return heads
    return x.unflatten(-1, (-1, size)).typed(x.dtype, [*others, count, size])


@op("LinearAttentionGate", domain=DOMAIN, fold=False)
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    decay = decay_scale * call(F.softplus, a.to(dt_bias.dtype) + dt_bias)
    decay = decay.to(a.dtype).named("decay")
    return [decay] if b is None else [decay, call(torch.sigmoid, b).named("beta")]


@op("GatedRMSNorm", domain=DOMAIN, fold=False)
def gated_rms_norm(
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    epsilon: float = 1e-5,
    activation: str = "silu",
) -> Tensor:
    if activation not in _GATES:
        raise InvalidModelError(f"activation can't be {activation!r}")
    if x.shape is None:
        raise UnsupportedError("it needs an input of known rank")
    if x.dim_at(-1) == scale.dim_at(0):
        y = rms_norm(x, scale, epsilon=epsilon)
    else:
        heads = _by_head(x, scale.size(0))
        y = rms_norm(heads, scale, epsilon=epsilon).flatten(-2).like(x)
    return y * call(_GATES[activation], gate)


@op("GatedAdd", domain=DOMAIN, fold=False)
def gated_add(
    x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None
) -> Tensor:
    if gate_weight is not None:
        gate = call(torch.sigmoid, gate @ gate_weight)
    return x + y * gate
