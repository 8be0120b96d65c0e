"""Activation functions, Clip and the Softmax family."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import Error, InvalidModelError
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import Operand
from onnx2fx.ir.nodes import op_name, stored
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.broadcasting import aligned
from onnx2fx.ops.registry import op
from onnx2fx.ops.shapes import flatten
from onnx2fx.ops.unary import as_float
from onnx2fx.reader.model import Node
from onnx2fx.runtime.activations import hardmax

_SELU_ALPHA, _SELU_GAMMA = 1.6732632, 1.050701
_FLOAT_MAX = torch.finfo(torch.float32).max

BARE_SLOPES = (
    "against ONNX's rules, a PRelu's slope has an item for each channel but no "
    "trailing axes; every such slope is applied by channel"
)


class BareSlopesError(Error):
    """Asks to lower the model again with the warning `BARE_SLOPES` given.

    An earlier slope may have fitted both the channels and the width of its input.
    """


@op("Relu", "Softplus", "Softsign", "Mish", "HardSwish")
def same_name(x: Tensor, *, node: Node) -> Tensor:
    return call(getattr(F, node.op.lower()), x)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return call(F.leaky_relu, x) if alpha == 0.01 else call(F.leaky_relu, x, alpha)


@op("Elu", "Celu")
def elu(x: Tensor, *, alpha: float = 1.0, node: Node) -> Tensor:
    function = getattr(F, node.op.lower())
    return call(function, x) if alpha == 1 else call(function, x, alpha=alpha)


@op("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA
) -> Tensor:
    if _close(alpha, _SELU_ALPHA) and _close(gamma, _SELU_GAMMA):
        return call(F.selu, x)
    return call(F.elu, x, alpha=alpha) * gamma


@op("Selu")
def selu_rounded(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if _close(alpha, 1 / 6) and beta == 0.5:
        return call(F.hardsigmoid, x)
    return (x * alpha + beta).clamp(0, 1)


@op("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return call(torch.where, x > alpha, x, 0.0)


@op("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    y = as_float(x)
    if lambd >= 0 and bias in (0, lambd):
        function = F.softshrink if bias else F.hardshrink
        return call(function, y, lambd).like(y).to(x.dtype)
    above = call(torch.where, y > lambd, y - bias, 0.0)
    return call(torch.where, y < -lambd, y + bias, above).to(x.dtype)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return call(F.gelu, x)
    if approximate != "tanh":
        raise InvalidModelError(f"approximate can't be {approximate!r}")
    return call(F.gelu, x, approximate="tanh")


@op("GeGLU")
def geglu(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return gelu(gate, approximate=approximate) * x


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return call(F.silu, x) if alpha == 1 else x * call(torch.sigmoid, x * alpha)


@op("SwiGLU")
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """ONNX broadcasts the slope from the last axis; torch's is one per channel."""
    if x.shape and len(x.shape) > 2 and slope.shape == x.shape[1:2] != (1,):
        if BARE_SLOPES in active().warnings:
            return call(F.prelu, x, slope)
        if _cannot_mean_last_axis(x):
            raise BareSlopesError(BARE_SLOPES)
    if x.dtype.is_floating_point and _is_per_channel(slope, x):
        return call(F.prelu, x, _as_vector(slope))
    return call(torch.where, x < 0, x * slope, x).like(x)


def _cannot_mean_last_axis(x: Tensor) -> bool:
    """For a slope with one item for each of the channels of `x`."""
    channels, last = x.dim_at(1), x.dim_at(-1)
    if not isinstance(channels, int) or isinstance(last, int):
        return isinstance(channels, int) and last != channels
    # No fixed slope is meant for the free width of an image.
    return op_name(x.node).startswith(("conv", "batch_norm", "instance_norm"))


@op("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    if slope.rank == 1 and x.rank != 1:
        return call(F.prelu, x, slope)
    if slope.rank is None and x.rank != 1:
        slope = aligned(slope, x, 1)
    return prelu(x, slope)


def _is_per_channel(slope: Tensor, x: Tensor) -> bool:
    if slope.shape is None:
        return False
    channels = None if x.rank is None else 1 - x.rank
    sizes = enumerate(slope.shape, -len(slope.shape))
    return all(size == 1 or axis == channels for axis, size in sizes)


def _as_vector(slope: Tensor) -> Tensor:
    """The slope as torch holds it, which exporters reshape to fit their input."""
    node = slope.node
    while op_name(node) in ("reshape", "unsqueeze") or _only_adds_axes(node):
        node = node.args[0]  # type: ignore[assignment]
    if weight := stored(node):
        return constant(weight.flattened)
    return slope if slope.rank == 1 else slope.flatten()


def _only_adds_axes(node: Any) -> bool:
    key = node.args[1] if op_name(node) == "getitem" else None
    return isinstance(key, tuple) and all(k in (None, ..., slice(None)) for k in key)


@op("Clip", since=11)
def clip(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if isinstance(min, float) and min == -math.inf:
        min = None
    if isinstance(max, float) and max == math.inf:
        max = None
    # torch takes two numbers or two tensors, but not one of each.
    alike = isinstance(min, Tensor) == isinstance(max, Tensor)
    if min is not None and max is not None and alike:
        return x.clamp(min, max)
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@op("Clip")
def clip_by_attributes(
    x: Tensor, *, min: float = -_FLOAT_MAX, max: float = _FLOAT_MAX
) -> Tensor:
    """Exporters write the largest float, which is also the default, for "no bound"."""
    largest = torch.finfo(x.dtype).max if x.dtype.itemsize < 4 else _FLOAT_MAX
    return clip(x, None if min <= -largest else min, None if max >= largest else max)


@op("Softmax", "LogSoftmax", "Hardmax", since=13)
def softmax(x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    dim = -1 if x.axis(axis) + 1 == x.rank else axis
    if node.op == "Softmax":
        return x.softmax(dim=dim)
    if node.op == "LogSoftmax":
        return log_probabilities(x, dim)
    return call(hardmax, x, dim=dim).like(x)


def log_probabilities(x: Tensor, dim: int) -> Tensor:
    """In half precision, torch's kernel rounds a result near 0 to exactly 0."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.log_softmax(dim=dim).to(x.dtype)


@op("Softmax", "LogSoftmax", "Hardmax")
def softmax_flattened(x: Tensor, *, axis: int = 1, node: Node) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    if axis == -1 or (x.shape and all(s == 1 for s in x.shape[x.axis(axis) + 1 :])):
        return softmax(x, axis=axis, node=node)
    rows = flatten(x, axis=axis) if x.rank is None else x.flatten(axis)
    return softmax(rows, node=node).reshape_as(x).like(x)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)
