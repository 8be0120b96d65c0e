"""Padding and cropping."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Ints, Operand, fixed
from onnx2fx.ir.scalars import Proxy, lowest, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.runtime import padding

# For each axis, counted from either end: the amounts before and after.
Amounts = Mapping[int, tuple[Any, Any]]

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_EXACT_IN_DOUBLE = 2**53


@op("Pad")
def pad_1(
    x: Tensor, *, paddings: tuple[int, ...], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad(x, paddings, value, mode=mode)


@op("Pad", since=2)
def pad(
    x: Tensor,
    pads: Ints,
    value: Operand = 0,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    if mode != "constant" and mode not in _TORCH_MODES:
        raise InvalidModelError(f"mode can't be {mode!r}")
    amounts = _amounts(x, pads, axes)
    if amounts is not None:
        if all(pair == (0, 0) for pair in amounts.values()):
            return x
        plain = mode == "constant" and not _crops_padding(x, amounts)
        if plain and not isinstance(value, Proxy):
            return constant_pad(x, amounts, value)
        if mode != "constant" and (flat := _mirrored_pads(x, amounts, mode)):
            y = call(F.pad, x, flat, mode=_TORCH_MODES[mode])
            return y.typed(x.dtype, _padded_shape(x, amounts))
    options: dict[str, Any] = {} if axes is None else {"axes": axes}
    if mode != "constant":
        options["mode"] = mode
    elif value != 0:
        options["value"] = value
    y = call(padding.pad_axes, x, pads, **options)
    if amounts is None:
        return y.typed(x.info.dtype, _unknown_along(x, fixed(axes)))
    return y.typed(x.info.dtype, _padded_shape(x, amounts))


def constant_pad(x: Tensor, amounts: Amounts, value: float = 0) -> Tensor:
    """`F.pad`. If the rank is unknown, the axes must count from the back."""
    flat = _last_axis_first(x, amounts)
    if not flat:
        return x
    if isinstance(value, int) and abs(value) > _EXACT_IN_DOUBLE:
        y = call(torch.constant_pad_nd, x, flat, value)
    else:
        y = call(F.pad, x, flat, **({"value": value} if value else {}))
    return y.typed(x.info.dtype, _padded_shape(x, amounts), narrow=x.info.narrow)


def _amounts(x: Tensor, pads: Ints, axes: Ints | None) -> Amounts | None:
    """The pads by axis, if those can be counted from the back."""
    along = fixed(axes)
    if not isinstance(pads, tuple) or (axes is not None and along is None):
        return None
    count = len(pads) // 2
    if along is None:
        along = tuple(range(-(count if x.rank is None else x.rank), 0))
    if len(pads) != 2 * len(along) or len(set(map(x.axis, along))) < len(along):
        raise InvalidModelError(f"{len(pads)} pads don't fit axes {list(along)}")
    if x.rank is None and max(along, default=-1) >= 0:
        return None
    return {axis: (pads[i], pads[count + i]) for i, axis in enumerate(along)}


def _crops_padding(x: Tensor, amounts: Amounts) -> bool:
    """Whether one end's crop may reach the other end's pad, which torch refuses."""
    for axis, pair in amounts.items():
        low, high = sorted(n if isinstance(n, int) else 0 for n in pair)
        if low < 0 < high and -low > dims.lowest(x.dim_at(axis) or 0):
            return True
    return False


def _last_axis_first(x: Tensor, amounts: Amounts) -> tuple[Any, ...]:
    pairs = {
        x.axis(axis) - (x.rank or 0): pair
        for axis, pair in amounts.items()
        if pair != (0, 0)
    }
    axes = range(-1, min(pairs, default=0) - 1, -1)
    return tuple(amount for axis in axes for amount in pairs.get(axis, (0, 0)))


def _mirrored_pads(x: Tensor, amounts: Amounts, mode: str) -> tuple[Any, ...] | None:
    """The argument of `F.pad` in a mode that copies elements, if it can do this."""
    if x.shape is None or not x.dtype.is_floating_point or x.dtype.itemsize < 2:
        return None
    for axis, pair in amounts.items():
        size = x.shape[axis]
        # ONNX crops first, which changes what is copied, but not which is the edge.
        if mode != "edge" and min(map(lowest, pair)) < 0:
            return None
        # Torch wraps round only once, and reflects only once, as onnxruntime does.
        if mode == "wrap" and not all(
            isinstance(n, int) and n <= max(dims.lowest(size), 1) for n in pair
        ):
            return None
        too_long = isinstance(size, int) and max(map(lowest, pair)) >= size
        if mode == "reflect" and too_long:
            return None
    flat = _last_axis_first(x, amounts)
    count = max(len(flat) // 2, len(x.shape) - 2)
    if count > 3 or count == len(x.shape):
        return None
    return flat + (0,) * (2 * count - len(flat))


def _padded_shape(x: Tensor, amounts: Amounts) -> list[dims.Dim] | None:
    if x.shape is None:
        return None
    shape = list(x.shape)
    for axis, pair in amounts.items():
        before, after = map(value_of, pair)
        assert before is not None and after is not None
        size = dims.add(shape[axis], dims.add(before, after))
        if isinstance(size, int) and size < 0:
            raise InvalidModelError(f"the pads remove more than axis {axis} has")
        shape[axis] = size if dims.lowest(size) >= 0 else dims.opaque("size", size)
    return shape


def _unknown_along(x: Tensor, axes: Sequence[int] | None) -> list[Any] | None:
    if x.shape is None:
        return None
    changed = range(len(x.shape)) if axes is None else set(map(x.axis, axes))
    return [None if axis in changed else dim for axis, dim in enumerate(x.shape)]


@op("CenterCropPad", since=18)
def center_crop_pad(
    x: Tensor, shape: Ints, *, axes: tuple[int, ...] | None = None
) -> Tensor:
    y = call(padding.center_crop_pad, x, shape, *([axes] if axes else []))
    sizes = _unknown_along(x, axes)
    if sizes is not None and isinstance(shape, tuple):
        along = axes or range(len(sizes))
        if len(along) != len(shape):
            raise InvalidModelError(f"{len(shape)} sizes don't fit {len(along)} axes")
        for axis, size in zip(along, shape, strict=True):
            sizes[axis] = size
    return y.typed(x.info.dtype, sizes)
