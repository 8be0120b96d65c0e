"""Operators on 8-bit values, each of which is a float operator between two scales."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import activations, pooling, quantization
from onnx2fx.ops.casts import elem_type
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.quantization import dequantize
from onnx2fx.ops.registry import op
from onnx2fx.ops.shapes import concat
from onnx2fx.reader.model import Node

op("QuantizeLinear", domain=DOMAIN, fold=False)(quantization.quantize_linear)
op("DequantizeLinear", domain=DOMAIN, fold=False)(dequantize)


@op("QLinearAdd", "QLinearMul", domain=DOMAIN, fold=False)
def binary(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    node: Node,
) -> Tensor:
    function = operator.add if node.op == "QLinearAdd" else operator.mul
    y = call(function, dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
    return _like(a, y, y_scale, y_zero)


@op("QLinearSigmoid", domain=DOMAIN, fold=False)
def sigmoid(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    return _like(x, call(torch.sigmoid, dequantize(x, scale, zero)), y_scale, y_zero)


@op("QLinearLeakyRelu", domain=DOMAIN, fold=False)
def leaky_relu(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    y = activations.leaky_relu(dequantize(x, scale, zero), alpha=alpha)
    return _like(x, y, y_scale, y_zero)


@op("QLinearSoftmax", domain=DOMAIN, fold=False)
def softmax(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
    node: Node,
) -> Tensor:
    lower = activations.softmax if opset >= 13 else activations.softmax_flattened
    y = lower(dequantize(x, scale, zero), axis=axis, node=replace(node, op="Softmax"))
    # onnxruntime divides the unit interval into a whole number of steps.
    return _like(x, y, 1 / call(torch.floor, 1 / y_scale), y_zero)


@op("QLinearAveragePool", domain=DOMAIN, fold=False)
def average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    pool = partial(
        pooling.average_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    y = _pooled(pool, dequantize(x, scale, zero), channels_last)
    return _like(x, y, y_scale, y_zero)


@op("QLinearGlobalAveragePool", domain=DOMAIN, fold=False)
def global_average_pool(
    x: Tensor,
    scale: Tensor,
    zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    y = _pooled(pooling.global_average_pool, dequantize(x, scale, zero), channels_last)
    return _like(x, y, y_scale, y_zero)


@op("QLinearConcat", domain=DOMAIN, fold=False)
def concatenate(y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    if not triples or len(triples) % 3:
        raise InvalidModelError("each tensor must come with a scale and a zero point")
    parts = map(dequantize, triples[::3], triples[1::3], triples[2::3])
    return _like(y_zero, concat(*parts, axis=axis), y_scale, y_zero)


@op("QLinearWhere", domain=DOMAIN, fold=False)
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    choices = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero)
    return _like(a, call(torch.where, condition, *choices), y_scale, y_zero)


def _like(x: Tensor, y: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """`y` quantised to the type of `x`."""
    return quantization.quantize(y, scale, zero_point, elem_type(x))


def _pooled(pool: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    if not channels_last:
        return pool(x)
    if x.rank is None:
        return pool(x.movedim(-1, 1).typed(x.dtype)).movedim(1, -1).typed(x.dtype)
    last = x.rank - 1
    return pool(x.permute(0, last, *range(1, last))).permute(0, *range(2, x.rank), 1)
