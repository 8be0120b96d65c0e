"""Random operators. They draw from torch's generator, so `torch.manual_seed` rules."""

from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import nn

from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import Operand
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.values import Tensor, call, call_layer
from onnx2fx.ops.modes import uses_first_output_only
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.runtime.randomness import dropout_with_mask


def _ignore(seed: float | None) -> None:
    if seed is not None:
        active().warnings.append(
            "the seeds of random operators are ignored: use torch.manual_seed"
        )


def _draw(function: Callable[..., Any], shape: tuple[int, ...], dtype: int) -> Tensor:
    wanted = torch_dtype(dtype)
    result = call(function, *(shape or [()]), dtype=wanted, device=DEVICE)
    return result.typed(wanted, shape)


def _draw_like(function: Callable[..., Any], x: Tensor, dtype: int | None) -> Tensor:
    wanted = x.dtype if dtype is None else torch_dtype(dtype)
    options = {} if wanted == x.dtype else {"dtype": wanted}
    return call(function, x, **options).typed(wanted, x.shape)


def _scaled(x: Tensor, scale: float, shift: float) -> Tensor:
    x = x if scale == 1 else x * scale
    return x if shift == 0 else x + shift


@op("RandomNormal", random=True)
def normal(
    *,
    shape: tuple[int, ...],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    _ignore(seed)
    return _scaled(_draw(torch.randn, shape, dtype), scale, mean)


@op("RandomNormalLike", random=True)
def normal_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    _ignore(seed)
    return _scaled(_draw_like(torch.randn_like, x, dtype), scale, mean)


@op("RandomUniform", random=True)
def uniform(
    *,
    shape: tuple[int, ...],
    dtype: int = TensorProto.FLOAT,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    _ignore(seed)
    return _scaled(_draw(torch.rand, shape, dtype), high - low, low)


@op("RandomUniformLike", random=True)
def uniform_like(
    x: Tensor,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    _ignore(seed)
    return _scaled(_draw_like(torch.rand_like, x, dtype), high - low, low)


@op("Bernoulli", random=True)
def bernoulli(
    x: Tensor, *, dtype: int | None = None, seed: float | None = None
) -> Tensor:
    _ignore(seed)
    result = call(torch.bernoulli, x).like(x)
    return result if dtype is None else result.to(torch_dtype(dtype))


@op("Multinomial", random=True)
def multinomial(
    logits: Tensor,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Tensor:
    _ignore(seed)
    samples = logits.softmax(dim=-1).multinomial(sample_size, replacement=True)
    samples.typed(torch.int64, [logits.dim_at(0), sample_size])
    return samples.to(torch_dtype(dtype))


@op("Dropout", since=7, fold=False)
def dropout(
    x: Tensor,
    ratio: Operand = 0.5,
    training_mode: Operand = False,
    *,
    seed: int | None = None,
    node: Node,
) -> tuple[Tensor, Tensor | None]:
    mask_type = torch.bool if node.opset >= 10 else x.dtype
    fits_layer = isinstance(ratio, float) and 0 < ratio < 1
    if training_mode is False or ratio == 0:
        kept = call(torch.ones_like, x, dtype=mask_type).typed(mask_type, x.shape)
        if fits_layer and x.dtype.is_floating_point:
            # It does nothing in eval mode, and comes back to life with `train()`.
            return call_layer(Layer(nn.Dropout, {"p": ratio}), x).like(x), kept
        return x, kept
    _ignore(seed)
    active().notes = active().notes.copy(random=True)
    y, mask = call(dropout_with_mask, x, ratio, training_mode).unpack(2)
    if training_mode is True and fits_layer and uses_first_output_only(node):
        y = call_layer(Layer(nn.Dropout, {"p": ratio}, training=True), x)
    return y.like(x), mask.typed(torch.bool, x.shape).to(mask_type)


@op("Dropout", fold=False)
def dropout_unless_test(
    x: Tensor, *, ratio: float = 0.5, is_test: int = 0, node: Node
) -> tuple[Tensor, Tensor | None]:
    return dropout(x, ratio, not is_test, node=node)
