"""Layer norms with the sum that comes before them fused in."""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.normalization import layer_norm, normalize_layer, rms_norm
from onnx2fx.ops.quantization import dequantize, given
from onnx2fx.ops.registry import op
from onnx2fx.reader import requantize
from onnx2fx.reader.model import Node
from onnx2fx.runtime import quantization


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
    tables = [
        None if table is None else partial(_rows, table)
        for table in (words, positions, segments)
    ]
    total = _embedded(ids, position_ids, segment_ids, tables)
    total.typed(words.dtype, [*sizes_of(ids, 2), words.dim_at(1)])
    return [
        normalize_layer(total, gamma, beta, -1, epsilon),
        _lengths(ids, mask),
        total,
    ]


@op("QEmbedLayerNormalization", domain=DOMAIN, fold=False)
def quantized_embed_layer_norm(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *coding: Tensor | None,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """`coding` has a scale for each of the five weights, and then a zero point."""
    if len(coding) != 10:
        raise InvalidModelError("it takes 18 inputs")
    weights = words, positions, segments, gamma, beta
    parts: list[Any] = list(zip(weights, coding[:5], coding[5:], strict=True))
    if any(w is not None and scale is None for w, scale, _ in parts):
        raise InvalidModelError("each weight needs a scale")
    tables = [None if p[0] is None else partial(_real_rows, *p) for p in parts[:3]]
    total = _embedded(ids, None, segment_ids, tables)
    total.typed(torch.float32, [*sizes_of(ids, 2), words.dim_at(1)])
    gamma, beta = (_real_vector(*part) for part in parts[3:])
    return [normalize_layer(total, gamma, beta, -1, epsilon), _lengths(ids, mask)]


def _rows(table: Tensor, ids: Tensor) -> Tensor:
    return call(F.embedding, ids, table)


def _real_rows(table: Tensor, scale: Tensor, zero: Tensor, ids: Tensor) -> Tensor:
    return dequantize(table[ids], scale, zero)


def _real_vector(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Stored as the floats that it stands for, so that a float layer can hold it."""
    data, *others = (each.stored for each in given(codes, scale, zero))
    if not (data and all(others)):
        return dequantize(codes, scale, zero)
    floats = data.computed(
        "dequantised",
        quantization.dequantize,
        data.shape,
        scale.dtype,
        *others,
        inverse=partial(requantize.linear, axis=0),
    )
    floats.name, floats.learned = data.name.removesuffix("_quantized"), True
    return constant(floats)


def _embedded(
    ids: Tensor, position_ids: Tensor | None, segment_ids: Tensor | None, tables: Any
) -> Tensor:
    """`tables` look up words, positions and segments."""
    words, positions, segments = tables
    if (segment_ids is None) != (segments is None):
        raise InvalidModelError("segment ids and their table must be given together")
    if position_ids is None:
        position_ids = call(torch.arange, ids.size(1), dtype=torch.int64, device=DEVICE)
        position_ids.typed(torch.int64, sizes_of(ids, 2)[1:])
    total: Tensor = words(_uncast(ids)) + positions(position_ids)
    return total if segments is None else total + segments(_uncast(segment_ids))


def _uncast(x: Any) -> Any:
    """The operator takes int32 only, so the optimiser casts the model's inputs."""
    given = Tensor(x.node.args[0]) if op_name(x.node) == "to" else x
    return given if given.info.dtype == torch.int64 and given.info.is_tensor else x


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        lengths = ids.new_zeros(ids.size(0))
    else:
        lengths = call(operator.eq, _uncast(mask), 1).sum(dim=1, dtype=torch.int32)
    return lengths.typed(torch.int32, sizes_of(ids, 2)[:1]).named("lengths")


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
