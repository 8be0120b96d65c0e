"""The experimental operators of opsets 1 to 9, which the standard has dropped."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.coerce import Ints, as_numbers, as_tensor, fixed, items_of
from onnx2fx.ir.values import Tensor, Value, call
from onnx2fx.ops.creation import filled
from onnx2fx.ops.normalization import mean_variance_norm
from onnx2fx.ops.registry import op
from onnx2fx.ops.slicing import index, slice_
from onnx2fx.ops.tables import per_item, weight
from onnx2fx.reader.dtypes import torch_dtype


@op("Scale")
def scaled(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return x if scale == 1 else x * scale


@op("Affine")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return scaled(x, scale=alpha) + beta if beta else scaled(x, scale=alpha)


@op("ScaledTanh")
def scaled_tanh(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return scaled(call(torch.tanh, scaled(x, scale=beta)), scale=alpha)


@op("ParametricSoftplus")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return scaled(call(F.softplus, scaled(x, scale=beta)), scale=alpha)


@op("ImageScaler")
def image_scaler(
    x: Tensor, *, scale: float = 1.0, bias: Sequence[float] = ()
) -> Tensor:
    _require_image(x)
    if not any(bias):
        return scaled(x, scale=scale)
    return scaled(x, scale=scale) + per_item("channel_bias", bias, x, axis=-3)


@op("Crop")
def crop(x: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """`scale` is the result's height and width, in place of the far borders."""
    _require_image(x)
    if len(border) != 4 or len(scale) not in (0, 2) or min(*border, *scale) < 0:
        raise InvalidModelError("it takes 4 borders and 0 or 2 sizes, none negative")
    left, top, right, bottom = border
    ends = (top + scale[0], left + scale[1]) if scale else (-bottom, -right)
    parts = {}
    for axis, start, end in zip((2, 3), (top, left), ends, strict=True):
        needed, size = end if scale else start - end, x.dim_at(axis)
        if isinstance(size, int) and needed > size:
            raise InvalidModelError(f"it needs {needed} pixels of an axis of {size}")
        parts[axis] = slice(start or None, end if scale else end or None)
    return index(x, parts)


def _require_image(x: Tensor) -> None:
    if x.rank not in (4, None):
        raise InvalidModelError(f"the input has rank {x.rank}, not 4")


@op("DynamicSlice")
def dynamic_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None
) -> Tensor:
    return slice_(x, starts, ends, axes)


@op("MeanVarianceNormalization")
def mean_variance_norm_by_flags(
    x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1
) -> Tensor:
    _require_image(x)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return mean_variance_norm(x, axes=axes)
    centred: Tensor = x - x.mean(dim=axes, keepdim=True)
    return centred.like(x)


@op("ConstantFill")
def constant_fill(
    like: Value | None = None,
    *,
    dtype: int = 1,
    value: float = 0.0,
    shape: Sequence[int] = (),
    input_as_shape: int = 0,
    extra_shape: Sequence[int] = (),
) -> Tensor:
    sizes = _fill_shape(like, shape, input_as_shape, extra_shape)
    wanted = torch_dtype(dtype)
    return filled(sizes, value if wanted.is_floating_point else int(value), wanted)


@op("GivenTensorFill", fold=False)
def given_tensor_fill(
    like: Value | None = None,
    *,
    values: Sequence[float],
    shape: Sequence[int] = (),
    input_as_shape: int = 0,
    extra_shape: Sequence[int] = (),
) -> Tensor:
    """Caffe2's way to store a weight."""
    sizes = _fill_shape(like, shape, input_as_shape, extra_shape)
    if (known := fixed(sizes)) is None:
        return weight("weight", values, (len(values),)).reshape(sizes)
    return weight("weight", values, known)


def _fill_shape(
    like: Value | None, shape: Sequence[int], is_shape: int, extra: Sequence[int]
) -> Ints:
    sizes: Ints = tuple(shape)
    if like is not None:
        sizes = as_numbers(like) if is_shape else as_tensor(like).sizes()
    if not extra:
        return sizes
    if (items := items_of(sizes)) is None:
        raise UnsupportedError("extra_shape needs a shape of known length")
    return (*items, *extra)


@op("GRUUnit")
def gru_unit(
    hidden: Tensor,
    gates: Tensor,
    lengths: Tensor,
    step: Tensor,
    *,
    drop_states: int = 0,
) -> Tensor:
    """The last part of a GRU's step: the reset gate has already been applied."""
    size = hidden.size(-1)
    update = call(torch.sigmoid, gates[..., size : 2 * size])
    candidate = call(torch.tanh, gates[..., 2 * size :])
    state = update * hidden + (1 - update) * candidate
    running = (step < lengths).unsqueeze(-1)
    ended = 0.0 if drop_states else hidden
    return call(torch.where, running, state, ended).like(hidden)
