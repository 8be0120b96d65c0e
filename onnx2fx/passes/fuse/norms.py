"""Normalisations that exporters spell out. Scale and bias join in later steps."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse.statistics import (
    Factor,
    Statistic,
    deviation_of,
    factors,
    mean_of,
    mean_square_of,
    under_inverse_root,
    variance_of,
)
from onnx2fx.passes.pattern import AnyCall, Call, Pattern, either
from onnx2fx.passes.predicates import fill_of, is_float
from onnx2fx.passes.simplify.views import is_reshape, permuted
from onnx2fx.passes.weights import per_feature

RULES = Rules()
# A layer norm ends like an RMS norm, so it must have been found by then.
LATER = Rules()


def _square(x: Pattern) -> Pattern:
    return either(x**2, x * x, x.square())


def _guarded_deviation(x: Pattern, dim: Pattern) -> Any:
    mean = x.mean(dim, True)
    level = Call("eq", (x.amin(dim, True), x.amax(dim, True)))
    return (x - mean).masked_fill(level & Call("eq", (mean - mean, 0)), 0)


@RULES.add(_guarded_deviation)
def level_rows(root: Tensor) -> Tensor:
    """jax2onnx guards against the rounding of a mean of equal numbers."""
    return Tensor(root.node.all_input_nodes[0])


@RULES.add(lambda: AnyCall(("mul", "truediv")))
def standardised(root: Tensor) -> Tensor | None:
    """`(x - mean) / sqrt(variance + eps)`, perhaps with more factors in any order."""
    found = factors(root)
    for spread, variance, eps in _spreads(found, variance_of):
        for centred in found:
            if centred.power == 1 and variance.is_same(deviation_of(centred.value)):
                rest = [f for f in found if f is not spread and f is not centred]
                return _fused(_standardise, variance, eps, root, spread, rest)
    return None


@RULES.add(lambda x, gain, offset: either(x * gain + offset, x * gain - offset))
def folded_moments(x: Tensor, gain: Tensor, offset: Tensor, root: Tensor) -> Any:
    """TensorFlow scales the input and its mean separately."""
    if len(gain.node.users) != 2:
        return None
    sign = 1 if op_name(root.node) == "add" else -1
    for scaled, inner, bias in _without_bias(offset):
        product = factors(scaled)
        others = [f for f in product if f.power != 1 or not _is(f.value, gain)]
        means = [f.value for f in others if f.power == 1 and f.value != -1]
        negated = sum(f.value == -1 for f in others)
        if len(means) != 1 or not len(product) - 1 == len(others) == 1 + negated:
            continue
        if sign * inner * (-1) ** negated != -1 or (bias is not None and sign != 1):
            continue
        mean, found = mean_of(means[0]), factors(gain)
        for spread, variance, eps in _spreads(found, variance_of):
            whole = variance.is_same(mean) and variance.lines_up(means[0])
            if whole and _is(x, variance.x):
                rest = [f for f in found if f is not spread]
                return _fused(_standardise, variance, eps, root, spread, rest, bias)
    return None


def _without_bias(x: Tensor) -> Iterator[tuple[Any, int, Any]]:
    """Each way to read `x` as `term * sign + bias`, where there may be no bias."""
    yield x, 1, None
    if args := inputs_of(x, "sub"):
        yield args[1], -1, args[0]
    elif args := inputs_of(x, "add"):
        yield from ((term, 1, bias) for term, bias in (args, args[::-1]))


@LATER.add(lambda: AnyCall(("mul", "truediv")))
def rms_norm(root: Tensor) -> Tensor | None:
    found = factors(root)
    for spread, power, eps in _spreads(found, mean_square_of):
        for plain in found:
            if plain.power == 1 and _is(plain.value, power.x):
                rest = [f for f in found if f is not spread and f is not plain]
                return _fused(_divide_by_rms, power, eps, root, spread, rest)
    return None


@RULES.add(lambda: AnyCall(("normalization.normalize_channels",)))
def by_batch_norm(root: Tensor) -> Tensor | None:
    """Keras 2 makes each row a channel, and gives a batch norm its statistics."""
    x, mean, var, weight, bias = wrap(root.node.args)
    rows = mean_of(mean)
    if not rows or not _is(x, rows.x) or not rows.is_same(variance_of(var)):
        return None
    if rows.axes != (0, *range(2, x.rank)) or x.dim_at(0) != 1:
        return None
    if (row := dims.static(x.shape[2:])) is None:
        return None
    source, width = x, dims.product(row)
    while is_reshape(source.node):
        source = wrap(source.node.args[0])
        if source.shape and source.dim_at(-1) == width:
            break
    else:
        return None
    if not (_is_fixed_at(weight, 1) and _is_fixed_at(bias, 0)):
        return None
    eps = root.node.kwargs.get("eps", 1e-5)
    return call(F.layer_norm, source, (width,), eps=eps).reshape(1, -1, *row)


def _is(value: Any, x: Tensor) -> bool:
    return isinstance(value, Tensor) and value.node is x.node


def _spreads(
    found: list[Factor], statistic_of: Callable[[Any], Statistic | None]
) -> Iterator[tuple[Factor, Statistic, float]]:
    """The factors that are `(statistic + eps) ** -0.5`."""
    for factor in found:
        if under := under_inverse_root(factor):
            statistic = statistic_of(under[0])
            if statistic and statistic.lines_up(factor.value):
                yield factor, statistic, under[1]


def _fused(
    normalise: Callable[[Statistic, float], Tensor | None],
    statistic: Statistic,
    eps: float,
    root: Tensor,
    spread: Factor,
    rest: list[Factor],
    bias: Any = None,
) -> Tensor | None:
    operands = [statistic.x, bias, *(factor.value for factor in rest)]
    if not _is_private(root, operands):
        return None
    with before(root.node, spread.value.node):
        y = normalise(statistic, eps)
    if y is None:
        return None
    for value, power in rest:
        y = y * value if power == 1 else y / value
    return y if bias is None else y + bias


def _is_private(root: Tensor, operands: list[Any]) -> bool:
    """Whether nothing else uses the steps that lead from `operands` to `root`."""
    ends = {x.node for x in operands if isinstance(x, Tensor)}
    steps, pending = {root.node}, [root.node]
    while pending:
        for node in pending.pop().all_input_nodes:
            if node not in ends and node not in steps and not info(node).host:
                steps.add(node)
                pending.append(node)
    return all(steps.issuperset(node.users) for node in steps - {root.node})


def _last_sizes(x: Tensor, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """The sizes along `axes`, if these are the last ones and fixed."""
    last = x.shape and axes[0] == len(x.shape) - len(axes)
    return dims.static(x.shape[axes[0] :]) if x.shape and last else None


def _standardise(variance: Statistic, eps: float) -> Tensor | None:
    shape = _last_sizes(*variance)
    if shape is None:
        return _channels_last(*variance, eps)
    return call(F.layer_norm, variance.x, shape, eps=eps)


def _channels_last(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor | None:
    """A group or instance norm of (batch, *space, groups[, channels of a group])."""
    if not x.shape or len(axes) < 2 or len(x.shape) - len(axes) != 2 or 0 in axes:
        return None
    place = next(axis for axis in range(1, len(x.shape)) if axis not in axes)
    sizes = dims.static(x.shape[place:])
    if not sizes or len(sizes) > 2 or not 1 < place < 5 or 0 in sizes:
        return None
    channels = math.prod(sizes)
    if dims.product(x.shape[axis] for axis in axes) == 1:  # which torch refuses
        return None
    joined = x
    if len(sizes) == 2:
        source = wrap(x.node.args[0]) if is_reshape(x.node) else x
        fits = source.shape == (*x.shape[:place], channels)
        joined = source if fits else x.flatten(place)
    first = permuted(joined, (0, place, *range(1, place)))
    if sizes[0] == channels:
        y = call(F.instance_norm, first, eps=eps)
    else:
        y = call(F.group_norm, first, sizes[0], eps=eps)
    y = permuted(y, (0, *range(2, place + 1), 1))
    return y if joined is x else y.reshape(*map(y.size, range(place)), *sizes)


def _divide_by_rms(power: Statistic, eps: float) -> Tensor | None:
    shape = _last_sizes(*power)
    return None if shape is None else call(F.rms_norm, power.x, shape, eps=eps)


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
        return bool(fill_of((inputs_of(x, "expand") or [x])[0]) == number)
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


@RULES.add(lambda x, axis, eps: x * _square(x).sum(axis, True).clamp(eps, None).rsqrt())
def normalize_by_squares(x: Tensor, axis: int, eps: float, root: Tensor) -> Any:
    """TensorFlow bounds the square of the length."""
    return normalize(x, axis, float(f"{eps**0.5:.8g}"), root) if eps > 0 else None
