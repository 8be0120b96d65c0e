"""Layer norms with the sum that comes before them fused in."""

import operator

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.normalization import layer_norm, normalize_layer, rms_norm
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node


# onnxruntime registers this one in the default domain.
@op("SimplifiedLayerNormalization", fold=False)
@op("SimplifiedLayerNormalization", domain=DOMAIN, fold=False)
def simplified_layer_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Tensor]:
    y = rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return [y, _inverse_rms(x, axis, epsilon)] if any(node.outputs[1:]) else [y]


@op("SkipLayerNormalization", domain=DOMAIN, fold=False)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Tensor | None]:
    total = _sum(x, skip, bias)
    if not any(node.outputs[1:3]):
        return [normalize_layer(total, gamma, beta, -1, epsilon), None, None, total]
    return [*layer_norm(total, gamma, beta, epsilon=epsilon, node=node), total]


@op("SkipSimplifiedLayerNormalization", domain=DOMAIN, fold=False)
def skip_simplified_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Tensor | None]:
    total = _sum(x, skip, bias)
    mean = inverse = None
    if any(node.outputs[1:3]):
        inverse = _inverse_rms(total, -1, epsilon)
        mean = call(torch.zeros_like, inverse).like(inverse)
    return [rms_norm(total, gamma, epsilon=epsilon), mean, inverse, total]


@op("EmbedLayerNormalization", domain=DOMAIN, fold=False)
def embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # says only whether the second output is used
) -> list[Tensor]:
    if (segment_ids is None) != (segments is None):
        raise InvalidModelError("segment ids and their table must be given together")
    batch, tokens = sizes_of(ids, 2)
    if position_ids is None:
        position_ids = call(torch.arange, ids.size(1), dtype=torch.int64, device=DEVICE)
        position_ids.typed(torch.int64, [tokens])
    total = call(F.embedding, ids, words) + call(F.embedding, position_ids, positions)
    if segments is not None:
        total = total + call(F.embedding, segment_ids, segments)
    total.typed(words.dtype, [batch, tokens, words.dim_at(1)])
    if mask is None:
        lengths = ids.new_zeros(ids.size(0))
    else:
        lengths = call(operator.eq, mask, 1).sum(dim=1, dtype=torch.int32)
    y = normalize_layer(total, gamma, beta, -1, epsilon)
    return [y, lengths.typed(torch.int32, [batch]), total]


def _sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    # The bias comes first, where it can join the linear layer that it was taken from.
    return ((x if bias is None else x + bias) + skip).like(x)


def _inverse_rms(x: Tensor, axis: int, epsilon: float) -> Tensor:
    if x.shape is None:
        raise UnsupportedError("the saved statistics need an input of known rank")
    axes = tuple(range(x.axis(axis), len(x.shape)))
    mean = x.to(torch.float32).square().mean(dim=axes, keepdim=True)
    mean.typed(torch.float32, [*x.shape[:axis], *[1] * len(axes)])
    return call(torch.rsqrt, mean + epsilon)
