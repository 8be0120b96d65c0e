"""Normalisations."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.scalars import HostList, host_list
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.broadcasting import aligned
from onnx2fx.ops.modes import (
    is_training_norm,
    uses_first_output_only,
)
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import compact, settings
from onnx2fx.reader.dtypes import NATIVE
from onnx2fx.reader.model import Node
from onnx2fx.runtime import normalization

_TORCH_EPS = 1e-5


@op("BatchNormalization", fold=False)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> list[Tensor]:
    operands = [mean, var, scale, bias]
    if momentum == 1 and not is_training_norm(node):
        momentum = 0.9  # PyTorch's `momentum=None`; as given, it would never update
    options = settings(
        eps=(epsilon, _TORCH_EPS), momentum=(round(1 - momentum, 7), 0.1)
    )
    if not is_training_norm(node):
        if mean.stored and var.stored:
            return [_by_stored_statistics(x, operands, options, bool(spatial))]
        eps = settings(eps=(epsilon, _TORCH_EPS))
        return [call(normalization.normalize_channels, x, *operands, **eps).like(x)]
    parts = call(normalization.batch_norm_training, x, *operands, **options).unpack(5)
    kinds = (x, mean, var, mean, var)
    outputs = [y.like(kind) for y, kind in zip(parts, kinds, strict=True)]
    if uses_first_output_only(node) and _fit_a_layer(x, operands):
        outputs[0] = call(F.batch_norm, x, *operands, training=True, **options)
    return outputs


def _by_stored_statistics(
    x: Tensor, operands: list[Tensor], options: dict[str, Any], spatial: bool
) -> Tensor:
    rows = x.unsqueeze(1) if x.rank == 1 else x
    if not spatial and operands[2].rank != 1:
        rows, operands = x.flatten(1), [each.flatten() for each in operands]
    elif x.rank is None or x.rank > 5:  # cuDNN takes at most five axes
        rows = (x if x.rank else x.unsqueeze(-1)).flatten(2)
    if not _dtypes_fit(x, operands):
        wide = functools.reduce(torch.promote_types, (y.dtype for y in [x, *operands]))
        rows, operands = rows.to(wide), [each.to(wide) for each in operands]
    y: Tensor = call(F.batch_norm, rows, *operands, **options).to(x.dtype)
    return y if x.rank and y.shape == x.shape and spatial else y.reshape_as(x).like(x)


def _dtypes_fit(x: Tensor, operands: list[Tensor]) -> bool:
    """torch mixes types only for a half-precision input with float32 weights."""
    dtypes = {each.dtype for each in operands}
    return dtypes == {x.dtype} or (dtypes == {torch.float32} and x.dtype.itemsize == 2)


def _fit_a_layer(x: Tensor, operands: list[Tensor]) -> bool:
    vectors = all(each.stored and each.rank == 1 for each in operands)
    return vectors and x.rank in range(2, 6) and _dtypes_fit(x, operands)


@op("InstanceNormalization", fold=False)
def instance_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    if x.shape is not None and dims.product(x.shape[2:]) == 1:
        # Torch refuses a single element, which is its own mean.
        return call(operator.add, x * 0, aligned(bias, x, 1))
    options = settings(eps=(epsilon, _TORCH_EPS))
    return call(F.instance_norm, x, weight=scale, bias=bias, **options)


@op("GroupNormalization", since=18, fold=False)
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> Tensor:
    # Before opset 21, there is one scale and bias for each group.
    if node.opset < 21 and num_groups > 0 and x.dim_at(1) != num_groups:
        repeats = x.size(1) // num_groups
        scale, bias = (each.repeat_interleave(repeats) for each in (scale, bias))
    return normalize_groups(x, num_groups, scale, bias, epsilon)


def normalize_groups(
    x: Tensor, count: int, scale: Tensor, bias: Tensor, epsilon: float
) -> Tensor:
    channels = x.dim_at(1)
    if count < 1 or (isinstance(channels, int) and channels % count):
        raise InvalidModelError(f"the channels don't divide into {count} groups")
    options = settings(eps=(epsilon, _TORCH_EPS))
    return call(F.group_norm, x, count, scale, bias, **options)


@op("LayerNormalization", fold=False)
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> list[Tensor]:
    y = normalize_layer(x, scale, bias, axis, epsilon)
    if not any(node.outputs[1:]):
        return [y]
    stash, axes = NATIVE[stash_type], _axes_from(x, axis)
    wide = x.to(torch.promote_types(x.dtype, stash))
    var, mean = call(torch.var_mean, wide, dim=axes, correction=0, keepdim=True).unpack(
        2
    )
    shape = x.shape and (*x.shape[:axis], *[1] * len(x.shape[axis:]))
    mean, var = mean.typed(wide.dtype, shape), var.typed(wide.dtype, shape)
    return [y, mean.to(stash), call(torch.rsqrt, var + epsilon).to(stash)]


def normalize_layer(
    x: Tensor, scale: Tensor, bias: Tensor | None, axis: int, epsilon: float
) -> Tensor:
    """Layer normalisation over `axis` and all that follow it."""
    weights = [scale] if bias is None else [scale, bias]
    options = settings(eps=(epsilon, _TORCH_EPS))
    if shape := _shape_of_weights(x, axis, weights):
        return call(F.layer_norm, x, shape, *weights, **options)
    y: Tensor = call(F.layer_norm, x, _sizes_from(x, axis), **options) * scale
    return (y if bias is None else y + bias).like(x)


@op("RMSNormalization", since=23, fold=False)
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if shape := _shape_of_weights(x, axis, [scale]):
        return call(F.rms_norm, x, shape, scale, eps=epsilon)
    wide = x.to(torch.promote_types(x.dtype, scale.dtype))
    y = call(F.rms_norm, wide, _sizes_from(x, axis), eps=epsilon).to(scale.dtype)
    return call(operator.mul, y, scale).typed(scale.dtype, x.shape)


def _shape_of_weights(
    x: Tensor, axis: int, weights: Sequence[Tensor]
) -> tuple[int, ...] | None:
    """The normalised shape, if the weights provably have it. ONNX also broadcasts."""
    shape = dims.static(weights[0].shape)
    if not shape or any((w.shape, w.dtype) != (shape, x.dtype) for w in weights):
        return None
    if len(shape) != (x.rank or 0) - x.axis(axis):
        return None
    actual = [x.dim_at(i) for i in range(-len(shape), 0)]
    pairs = zip(shape, actual, strict=True)
    fits = all(a == b or (a != 1 and not isinstance(b, int)) for a, b in pairs)
    return shape if fits else None


def _sizes_from(x: Tensor, axis: int) -> tuple[Any, ...] | HostList:
    if x.rank is None:
        return host_list(operator.getitem, x.sizes(), slice(axis, None))
    return tuple(map(x.size, range(x.axis(axis), x.rank)))


def _axes_from(x: Tensor, axis: int) -> Any:
    if x.rank is None and axis >= 0:
        return host_list(normalization.axes_from, x, axis)
    return compact(range(x.axis(axis) - (x.rank or 0), 0))


@op("LpNormalization")
def lp_normalize(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise InvalidModelError(f"p must be 1 or 2, not {p}")
    x.axis(axis)
    # ONNX has no epsilon, so use about the least norm that the type can work out.
    least = {torch.float16: (6e-8, 6e-8), torch.float64: (1e-300, 1e-150)}
    eps = least.get(x.dtype, (1e-37, 1e-20))[p - 1]
    return call(F.normalize, x, **settings(p=(p, 2)), dim=axis, eps=eps)


@op("MeanVarianceNormalization", since=9)
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    along = {"dim": compact([x.axis(axis) for axis in axes])} if axes else {}
    std, mean = call(torch.std_mean, wide, **along, correction=0, keepdim=True).unpack(
        2
    )
    y: Tensor = (wide - mean) / (std + epsilon)
    return y.like(wide).to(x.dtype)


@op("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise InvalidModelError(f"size must be positive, not {size}")
    options = settings(alpha=(alpha, 1e-4), beta=(beta, 0.75), k=(bias, 1.0))
    native = size % 2 and x.rank != 2
    function = F.local_response_norm if native else normalization.local_response_norm
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # for the squares
    return call(function, wide, size, **options).like(wide).to(x.dtype)
