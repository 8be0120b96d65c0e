"""Batch norms in inference mode that exporters spell out from their four tensors.

The rules must run first: simplifying would take an untrained norm's zeros away.
"""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.passes.edit import inputs_of, module_of, used_once
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse.statistics import Factor, factors, under_inverse_root, unshaped
from onnx2fx.passes.simplify.views import permuted
from onnx2fx.reader.stored import Stored

RULES = Rules()

_TORCH_EPS = 1e-5
_MAX_RANK = 5


@RULES.add(lambda y, bias: y + bias)
def centred_first(y: Tensor, bias: Tensor, root: Tensor) -> Tensor | None:
    """`(x - mean) * weight / sqrt(variance + eps) + bias`, as Flax has it."""
    found = factors(y) if _vector(bias) and used_once(y) else []
    for centred in found:
        args = inputs_of(centred.value, "sub")
        if args and centred.power == 1 and used_once(centred.value):
            gain = [factor for factor in found if factor is not centred]
            if _axis(root, args[1], bias, *(f.value for f in gain)) is not None:
                return _batch_norm(args[0], args[1], gain, bias, root)
    return None


@RULES.add(lambda x, gain, offset: x * gain + offset)
def scaled_first(x: Tensor, gain: Tensor, offset: Tensor, root: Tensor) -> Any:
    """`x * gain + (bias - mean * gain)`, as TensorFlow has it."""
    shift = inputs_of(unshaped(offset), "sub")
    product = shift and inputs_of(unshaped(shift[1]), "mul")
    if not shift or not product or _axis(root, gain, offset) is None:
        return None
    for mean, same in product, product[::-1]:
        if isinstance(same, Tensor) and unshaped(same).node is unshaped(gain).node:
            return _batch_norm(x, mean, [Factor(gain)], shift[0], root)
    return None


def _vector(value: Any) -> Stored | None:
    """The stored tensor with one long axis that `value` is, but for reshapes."""
    data = unshaped(value).stored if isinstance(value, Tensor) else None
    return data if data and 1 < data.numel in data.shape else None


def _axis(x: Tensor, *vectors: Any) -> int | None:
    """The one axis of `x`, other than the first, along which all of these lie."""
    found = set()
    for vector in vectors:
        shape = dims.static(vector.shape) if isinstance(vector, Tensor) else None
        long = [(a, n) for a, n in enumerate(shape or (), -len(shape or ())) if n != 1]
        if len(long) != 1 or not x.shape or len(x.shape) <= -long[0][0]:
            return None
        found.add(long[0])
    axis, size = found.pop()
    return x.axis(axis) if not found and x.dim_at(axis) == size else None


def _expanded(gain: list[Factor]) -> Iterator[Factor]:
    for value, power in gain:
        yield from factors(unshaped(value), power)


def _batch_norm(
    x: Any, mean: Any, gain: list[Factor], bias: Any, root: Tensor
) -> Tensor | None:
    if not isinstance(x, Tensor) or x.shape != root.shape or (x.rank or 0) > _MAX_RANK:
        return None
    axis, found = _axis(x, gain[0].value if gain else None), list(_expanded(gain))
    spreads = [spread for factor in found if (spread := under_inverse_root(factor))]
    weights = [f.value for f in found if f.power == 1 and _vector(f.value)]
    if axis is None or not (len(spreads) == len(weights) == 1 == len(found) - 1):
        return None
    [(variance, eps)] = spreads
    tensors = [data for v in (mean, variance, *weights, bias) if (data := _vector(v))]
    kinds = {(data.numel, data.dtype) for data in tensors}
    if len(set(tensors)) < 4 or kinds != {(x.dim_at(axis), x.info.dtype)} or eps <= 0:
        return None
    if not (tensors[2].learned and tensors[3].learned):
        return None
    # PyTorch exports a real batch norm whole, so one that it spells out is frozen.
    if module_of(root.node) or tensors[1].name.endswith("running_var"):
        return None
    for statistic in tensors[:2]:
        statistic.learned, statistic.is_buffer = False, True
    vectors = [constant(data.reshaped((data.numel,))) for data in tensors]
    order = [0, axis, *(a for a in range(1, x.rank or 0) if a != axis)]
    options = {} if eps == _TORCH_EPS else {"eps": eps}
    y = call(F.batch_norm, permuted(x, order), *vectors, **options)
    return permuted(y, [order.index(a) for a in range(len(order))])
