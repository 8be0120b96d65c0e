"""Normalisations that exporters spell out. Scale and bias join in later steps."""

from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Pattern, either
from onnx2fx.passes.predicates import fill_of, is_float
from onnx2fx.passes.weights import per_feature

RULES = Rules()
# A layer norm ends like an RMS norm, so it must have been found by then.
LATER = Rules()


def _square(x: Pattern) -> Pattern:
    return either(x**2, x * x, x.square())


def _inverse_root(x: Pattern) -> Pattern:
    return either(x.rsqrt(), 1 / x.sqrt(), x.sqrt().reciprocal(), x**-0.5)


def _scaled(x: Pattern, axes: Pattern, eps: Pattern) -> Pattern:
    power = _square(x).mean(axes, True) + eps
    return either(x / either(power.sqrt(), power**0.5), x * _inverse_root(power))


def _last_sizes(x: Tensor, axes: Any) -> tuple[int, ...] | None:
    """The sizes along `axes`, if these are the last ones and fixed."""
    axes = [axes] if isinstance(axes, int) else axes
    if not x.shape or not isinstance(axes, tuple | list):
        return None
    if not axes or not all(isinstance(axis, int) for axis in axes):
        return None
    rank = len(x.shape)
    last = sorted(axis % rank for axis in axes) == list(range(rank - len(axes), rank))
    return dims.static(x.shape[-len(axes) :]) if last and is_float(x) else None


@RULES.add(
    lambda x, axes, eps: _scaled(x - x.mean(axes, True), axes, eps), anchor="mean"
)
def layer_norm(x: Tensor, axes: Any, eps: float) -> Tensor | None:
    shape = _last_sizes(x, axes)
    return None if shape is None else call(F.layer_norm, x, shape, eps=eps)


def _folded_moments(
    x: Pattern, axes: Pattern, eps: Pattern, w: Pattern, b: Pattern
) -> Any:
    mean = x.mean(axes, True)
    factor = _inverse_root(_square(x - mean).mean(axes, True) + eps) * w
    return x * factor + (b - mean * factor)


@RULES.add(_folded_moments, anchor="mean")
def keras_layer_norm(
    x: Tensor, axes: Any, eps: float, w: Tensor, b: Tensor
) -> Tensor | None:
    """TensorFlow scales the input and its mean separately."""
    normalised = layer_norm(x, axes, eps)
    return None if normalised is None else normalised * w + b


@LATER.add(_scaled, anchor="mean")
def rms_norm(x: Tensor, axes: Any, eps: float) -> Tensor | None:
    shape = _last_sizes(x, axes)
    return None if shape is None else call(F.rms_norm, x, shape, eps=eps)


@RULES.add(lambda y, sizes: y.reshape(sizes))
def group_norm(y: Tensor, root: Tensor) -> Tensor | None:
    """An instance norm over channels that were reshaped into groups."""
    if (found := _bare_instance_norm(y)) is None:
        return None
    grouped, eps = found
    if op_name(grouped.node) != "reshape" or not used_once(grouped):
        return None
    x = wrap(grouped.node.args[0])
    if (x.rank or 0) < 2 or x.shape != root.shape or (grouped.rank or 0) < 3:
        return None
    groups, channels = grouped.dim_at(1), x.dim_at(1)
    if not isinstance(groups, int) or not isinstance(channels, int) or not groups:
        return None
    if channels % groups or grouped.dim_at(0) != x.dim_at(0):
        return None
    return call(F.group_norm, x, groups, eps=eps)


@RULES.add(lambda y, w: y * w)
def one_channel_per_group(y: Tensor, w: Tensor) -> Tensor | None:
    """Then the reshapes around the instance norm change nothing, and are gone."""
    if (found := _bare_instance_norm(y)) is None:
        return None
    x, eps = found
    if x.rank is None or not isinstance(channels := x.dim_at(1), int):
        return None
    with before(next(iter(y.node.users)), y.node):
        return group_norm_affine(x, channels, eps, w)


def _bare_instance_norm(y: Tensor) -> tuple[Tensor, float] | None:
    """The input and eps, if `y` is an instance norm that neither scales nor shifts."""
    if op_name(y.node) != "instance_norm" or len(y.node.args) > 1 or not used_once(y):
        return None
    [x], settings = wrap(y.node.args), dict(wrap(dict(y.node.kwargs)))
    eps = settings.pop("eps", 1e-5)
    weight, bias = settings.pop("weight", None), settings.pop("bias", None)
    bare = not settings and _is_fixed_at(weight, 1) and _is_fixed_at(bias, 0)
    return (x, eps) if bare else None


def _is_fixed_at(x: Tensor | None, number: int) -> bool:
    """Whether `x` is filler for an operand that ONNX demands, and not a parameter."""
    if x is None:
        return True
    data = x.stored
    if data is None:
        return bool(fill_of(x) == number)
    is_parameter = data.name.endswith((".weight", ".bias"))
    return not is_parameter and bool((data.read() == number).all())


@RULES.add(
    lambda x, n, eps, w: x.layer_norm(n, None, None, eps) * w, anchor="layer_norm"
)
@RULES.add(
    lambda x, n, eps, w, b: x.layer_norm(n, w, None, eps) + b, anchor="layer_norm"
)
def layer_norm_affine(
    x: Tensor, n: tuple[int, ...], eps: float, w: Tensor, b: Tensor | None = None
) -> Tensor | None:
    tensors = _affine([w, b], n, 0, x.rank or len(n))
    return None if tensors is None else call(F.layer_norm, x, n, *tensors, eps=eps)


@RULES.add(lambda x, n, eps, w: x.rms_norm(n, None, eps) * w, anchor="rms_norm")
def rms_norm_affine(
    x: Tensor, n: tuple[int, ...], eps: float, w: Tensor
) -> Tensor | None:
    tensors = _affine([w], n, 0, x.rank or len(n))
    return None if tensors is None else call(F.rms_norm, x, n, *tensors, eps=eps)


@RULES.add(
    lambda x, n, eps, w: x.group_norm(n, None, None, eps) * w, anchor="group_norm"
)
@RULES.add(
    lambda x, n, eps, w, b: x.group_norm(n, w, None, eps) + b, anchor="group_norm"
)
def group_norm_affine(
    x: Tensor, n: int, eps: float, w: Tensor, b: Tensor | None = None
) -> Tensor | None:
    if x.rank is None or not isinstance(channels := x.dim_at(1), int):
        return None
    if b is None:
        tensors = _affine([w], [channels], x.rank - 2, x.rank)
    else:
        tensors = _affine([b], [channels], x.rank - 2, x.rank)
        tensors = tensors and [w, *tensors]
    return None if tensors is None else call(F.group_norm, x, n, *tensors, eps=eps)


def _affine(
    given: list[Tensor | None], shape: Any, after: int, rank: int
) -> list[Tensor] | None:
    found = [per_feature(x, shape, after, rank) for x in given if x is not None]
    tensors = [x for x in found if x is not None]
    return tensors if len(tensors) == len(found) else None


def _unit_length(x: Pattern, axis: Pattern, eps: Pattern, sizes: Pattern) -> Any:
    length = either(
        x.norm(2, axis, True),
        x.linalg_vector_norm(2, axis, True),
        _square(either(x, x.abs())).sum(axis, True).sqrt(),
        _square(either(x, x.abs())).sum(axis, True) ** 0.5,
    ).clamp(eps, None)
    return x / either(length, length.expand(sizes), length.expand_as(x))


@RULES.add(_unit_length)
def normalize(x: Tensor, axis: int, eps: float, root: Tensor) -> Tensor | None:
    if not is_float(x) or x.shape is None or x.shape != root.shape:
        return None
    # In half precision, torch's own default would round to zero as well.
    usual = eps == 1e-12 and x.dtype != torch.float16
    return call(F.normalize, x, dim=axis, **({} if usual else {"eps": eps}))
