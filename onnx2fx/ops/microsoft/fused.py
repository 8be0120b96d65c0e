"""Activations, and products or convolutions that have one fused in."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops import activations, removed
from onnx2fx.ops.convolution import conv
from onnx2fx.ops.linear import gemm
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.registry import op
from onnx2fx.reader.model import Node

# Each activation, and how many settings it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "": (lambda x: x, 0),
    "Relu": (lambda x: call(F.relu, x), 0),
    "Tanh": (lambda x: call(torch.tanh, x), 0),
    "Sigmoid": (lambda x: call(torch.sigmoid, x), 0),
    "LeakyRelu": (lambda x, a: activations.leaky_relu(x, alpha=a), 1),
    "HardSigmoid": (lambda x, a, b: activations.hard_sigmoid(x, alpha=a, beta=b), 2),
    "Clip": (lambda x, a, b: activations.clip_by_attributes(x, min=a, max=b), 2),
    "Softplus": (lambda x: call(F.softplus, x), 0),
    "Softsign": (lambda x: call(F.softsign, x), 0),
    "HardSwish": (lambda x: call(F.hardswish, x), 0),
    "Elu": (lambda x, a: call(F.elu, x, alpha=a), 1),
    "Celu": (lambda x, a: call(F.celu, x, alpha=a), 1),
    "ThresholdedRelu": (lambda x, a: activations.thresholded_relu(x, alpha=a), 1),
    "Selu": (lambda x, a, b: activations.selu(x, alpha=a, gamma=b), 2),
    "ScaledTanh": (lambda x, a, b: removed.scaled_tanh(x, alpha=a, beta=b), 2),
    "ParametricSoftplus": (
        lambda x, a, b: removed.parametric_softplus(x, alpha=a, beta=b),
        2,
    ),
}


@op("Gelu", domain=DOMAIN)
def gelu(x: Tensor) -> Tensor:
    return call(F.gelu, x)


@op("BiasGelu", domain=DOMAIN)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return call(F.gelu, x + bias)


@op("FastGelu", domain=DOMAIN)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return call(F.gelu, x if bias is None else x + bias, approximate="tanh")


@op("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(x, alpha=alpha)


@op("FusedMatMul", domain=DOMAIN)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = _transposed(a, transA, transBatchA) @ _transposed(b, transB, transBatchB)
    return y if alpha == 1 else y * alpha


@op("FusedConv", domain=DOMAIN, fold=False)
def fused_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    geometry: dict[str, Any] = {"auto_pad": auto_pad, "kernel_shape": kernel_shape}
    geometry |= {"dilations": dilations, "pads": pads, "strides": strides}
    y = conv(x, w, b, group=group, **geometry)
    y = y if residual is None else y + residual
    return _activated(y, activation, activation_params)


@op("FusedGemm", domain=DOMAIN, fold=False)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    node: Node,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, node=node)
    given = activation_alpha, activation_beta, activation_gamma
    values = [value for value in given if value is not None]
    return _activated(y, activation, values)


def _activated(x: Tensor, name: str, values: Sequence[float]) -> Tensor:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"activation {name!r} is not supported")
    function, count = _ACTIVATIONS[name]
    if len(values) != count:
        raise InvalidModelError(f"{name!r} takes {count} settings, not {len(values)}")
    return function(x, *values)


def _transposed(x: Tensor, matrix: int, batch: int) -> Tensor:
    """With `batch`, the first axis belongs to the matrix. A vector stays as it is."""
    if not (matrix or batch) or x.rank == 1:
        return x
    if x.rank is None:
        raise UnsupportedError("an operand to transpose needs a known rank")
    order = list(range(x.rank))
    if batch:
        order.insert(-1, order.pop(0))
    if matrix:
        order[-2:] = order[-1], order[-2]
    return x.permute(*order)
