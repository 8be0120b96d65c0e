"""What onnxruntime's optimiser makes of a diffusion model. Channels come last."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.convolution import conv
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.normalization import normalize_groups
from onnx2fx.ops.registry import op


@op("NhwcConv", domain=DOMAIN, fold=False)
def channels_last_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """The weight has its channels last too, though the schema's text says otherwise."""
    if not (rank := w.rank or x.rank):
        raise UnsupportedError("it needs an input of known rank")
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "kernel_shape": kernel_shape}
    geometry |= {"dilations": dilations, "pads": pads, "strides": strides}
    y = conv(_to_first(x, rank), _to_first(w, rank), b, group=group, **geometry)
    return _to_last(y, rank)


@op("GroupNorm", domain=DOMAIN, fold=False)
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    x = _to_first(x, 4) if channels_last else x
    y = _normalised(x, gamma, beta, groups, activation, epsilon)
    return _to_last(y, 4) if channels_last else y


@op("SkipGroupNorm", domain=DOMAIN, fold=False)
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Tensor]:
    if skip.rank is None:
        raise UnsupportedError("it needs a skip of known rank")
    x = _to_first(x, 4) if channels_last else x
    if skip.rank == 2:
        skip = skip[:, :, None, None]
    elif channels_last:
        skip = _to_first(skip, 4)
    # The bias comes first, where it can join the convolution that it was taken from.
    total = ((x if bias is None else x + bias.reshape(-1, 1, 1)) + skip).like(x)
    results = [_normalised(total, gamma, beta, groups, activation, epsilon), total]
    return [_to_last(each, 4) for each in results] if channels_last else results


@op("BiasSplitGelu", domain=DOMAIN, fold=False)
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    *others, width = sizes_of(x, 3)
    half = Info(x.dtype, (*others, dims.floordiv(width, 2)))
    value, gate = (x + bias).chunk(2, dim=-1).typed(parts=(half, half)).unpack(2)
    return value * call(F.gelu, gate.named("gate"))


@op("BiasAdd", domain=DOMAIN, fold=False)
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


def _normalised(
    x: Tensor, gamma: Tensor, beta: Tensor, groups: int, activation: int, eps: float
) -> Tensor:
    if activation not in (0, 1):
        raise InvalidModelError(f"activation can't be {activation}")
    # The optimiser leaves the weights in float32 when it halves a model.
    wide = torch.promote_types(x.dtype, gamma.dtype)
    y = normalize_groups(x.to(wide), groups, gamma.to(wide), beta.to(wide), eps)
    return (call(F.silu, y) if activation else y).to(x.dtype)


def _to_first(x: Tensor, rank: int) -> Tensor:
    sizes_of(x, rank)
    return x.permute(0, rank - 1, *range(1, rank - 1))


def _to_last(x: Tensor, rank: int) -> Tensor:
    return x.permute(0, *range(2, rank), 1)
