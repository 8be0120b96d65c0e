import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx2fx.runtime.sampling import filter_weights


def interpolate_nearest(x: Tensor, size: Sequence[int]) -> Tensor:
    """Like `F.interpolate`, which rounds some positions the other way."""
    for axis, count in enumerate(size, 2):
        length = x.shape[axis]
        steps = torch.arange(count, dtype=torch.float32, device=x.device)
        source = steps / steps.new_full((), count / length)
        x = x.index_select(axis, source.long().clamp(max=length - 1))
    return x


def interpolate_smooth(x: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """`F.interpolate`, but an axis that shrinks to one element keeps its first."""
    for axis, count in enumerate(size, 2):
        if count == 1:
            x = x.narrow(axis, 0, 1)
    y: Tensor = F.interpolate(x, size=list(size), mode=mode)
    return y


def antialiased(x: Tensor, mode: str, **amount: Any) -> Tensor:
    """`F.interpolate`, as two products where that needs a gradient, which MPS lacks."""
    y: Tensor = F.interpolate(x.detach(), mode=mode, antialias=True, **amount)
    if not x.requires_grad and y.shape[3] > 1:  # torch is wrong for one column
        return y
    for count in (y.shape[3], y.shape[2]):
        eye = torch.eye(x.shape[3], dtype=x.dtype, device=x.device)[None, None]
        weights = F.interpolate(eye, (count, x.shape[3]), mode=mode, antialias=True)
        x = (F.linear(x, weights[0, 0])).mT
    return x


def round_to_float32(number: float) -> float:
    """ONNX works out sizes in float32, where 10 * 0.7 is 7."""
    if number == 0:
        return 0.0
    step: float = 2.0 ** (math.floor(math.log2(number)) - 23)
    return round(number / step) * step


def resize_targets(
    lengths: Sequence[int], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> list[tuple[int, float]]:
    """The new size and the scale of each axis, from either `scales` or `sizes`."""
    if scales:
        pairs = zip(lengths, map(round_to_float32, scales), strict=True)
        return [(int(round_to_float32(n * scale)), scale) for n, scale in pairs]
    scales = [size / max(n, 1) for n, size in zip(lengths, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, scales, strict=True))
    scale = round_to_float32(min(scales) if policy == "not_larger" else max(scales))
    return [(int(round_to_float32(n * scale) + 0.5), scale) for n in lengths]


def resize_positions(
    steps: Tensor, length: int, scale: float, rule: str, start: float, end: float
) -> Tensor:
    """Where in an axis of `length` elements the new elements 0, 1, ... lie."""
    size, last = len(steps), length - 1
    # Some devices divide by a Python number inexactly, which would move the ties.
    ratio, gaps = steps.new_full((), scale), steps.new_full((), max(size - 1, 1))
    if rule == "asymmetric":
        return steps / ratio
    if rule == "tf_half_pixel_for_nn":
        return (steps + 0.5) / ratio
    if rule == "align_corners" or (rule == "pytorch_half_pixel" and size == 1):
        return steps * last / gaps
    if rule == "tf_crop_and_resize":
        steps = steps if size > 1 else steps + 0.5
        return start * last + steps * (end - start) * last / gaps
    offset = (length - size / scale) / 2 if rule == "half_pixel_symmetric" else 0.0
    return (steps + 0.5) / ratio + offset - 0.5


def resize_nearest(x: Tensor, axis: int, positions: Tensor, rounding: str) -> Tensor:
    low = positions.floor()
    if rounding.startswith("round"):
        # What is within float32's noise of a tie counts as one.
        tie = 0.5 + (1e-6 if rounding == "round_prefer_floor" else -1e-6)
        positions = low + (positions - low > tie)
    else:
        positions = low if rounding == "floor" else positions.ceil()
    return x.index_select(axis, positions.long().clamp(0, x.shape[axis] - 1))


def resize_filtered(
    x: Tensor,
    axis: int,
    positions: Tensor,
    cubic_a: float | None,
    width: float,
    exclude_outside: bool,
) -> Tensor:
    """Weigh the neighbours of each position with a linear or a cubic filter."""
    reach = math.ceil(width if cubic_a is None else 2 * width)
    taps = torch.arange(1 - reach, reach + 1, device=x.device)
    taps = positions.floor().long()[:, None] + taps
    weights = filter_weights((taps - positions[:, None]) / width, cubic_a)
    inside = taps.clamp(0, x.shape[axis] - 1)
    if exclude_outside:
        weights = weights * (inside == taps)
    weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-9)
    weights = weights.reshape(*taps.shape, *[1] * (x.ndim - 1 - axis % x.ndim))
    y = x.index_select(axis, inside[:, 0]) * weights[:, 0]
    for tap in range(1, 2 * reach):
        y = y.addcmul(x.index_select(axis, inside[:, tap]), weights[:, tap])
    return y


def resize(
    x: Tensor,
    axes: Sequence[int] = (),
    scales: Sequence[float] = (),
    sizes: Sequence[int] = (),
    mode: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    policy: str = "stretch",
    cubic_a: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    roi: Sequence[float] = (),
    fill: float = 0.0,
) -> Tensor:
    """ONNX's Resize, one axis at a time. An empty `rounding` is that of opset 10."""
    axes, dtype = axes or range(x.ndim), x.dtype
    real = torch.float64 if dtype == torch.float64 else torch.float32
    targets = resize_targets([x.shape[axis] for axis in axes], scales, sizes, policy)
    for i, (axis, (size, scale)) in enumerate(zip(axes, targets, strict=True)):
        length = x.shape[axis]
        start, end = (roi[i], roi[len(axes) + i]) if roi else (0.0, 1.0)
        if scale == 1 and (start, end) == (0, 1):
            continue
        steps = torch.arange(size, dtype=real, device=x.device)
        positions = resize_positions(steps, length, scale, coordinates, start, end)
        if mode == "nearest":
            way = rounding or ("ceil" if scale < 1 else "floor")
            x = resize_nearest(x, axis, positions, way)
        else:
            width = 1 / scale if antialias and 0 < scale < 1 else 1.0
            a = cubic_a if mode == "cubic" else None
            x = resize_filtered(x, axis, positions, a, width, exclude_outside)
        if roi:
            outside = (positions < 0) | (positions > length - 1)
            x = x.movedim(axis, -1).masked_fill(outside, fill).movedim(-1, axis)
    if x.is_floating_point() and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        x = (x.round() if antialias else x).clamp(limits.min, limits.max)
    return x.to(dtype)
