"""Tells from their values the tensors that a formula made, and training never would."""

import math
from dataclasses import replace

import torch

from onnx2fx.lower import numbers
from onnx2fx.reader.recipes import Opaque
from onnx2fx.reader.stored import Stored

_MAX_INSPECTED_ITEMS = 2**22
_ROWS = 10  # that are enough to see a wave
_MIN_ITEMS = 8
_MAX_TYPED_ITEMS = 16
_MAX_LAG = 9  # the anchors of one cell
_SAMPLE = 256


def is_fixed_kernel(stored: Stored) -> bool:
    """Whether a layer's weight is a Fourier basis, a position table or bin numbers."""
    sizes = [size for size in stored.shape if size != 1]
    if len(sizes) == 1 and len(stored.shape) > 2 and _MIN_ITEMS <= sizes[0] <= 1024:
        return stored.read().flatten().tolist() == list(range(stored.numel))
    return _is_waves(stored)


def is_mask(stored: Stored) -> bool:
    """Whether it shuts positions out, or is a square table of two values."""
    if not 0 < stored.numel <= _MAX_INSPECTED_ITEMS:
        return False
    values = stored.read()
    low, high = values.min(), values.max()
    if not values.isfinite().all() or (low <= -1e4 and high <= 1):
        return True
    *_, rows, columns = (0, 1, *stored.shape)
    if rows != columns or stored.numel <= _MIN_ITEMS:
        return False
    return bool(low != high and ((values == low) | (values == high)).all())


def is_uniform(stored: Stored) -> bool:
    return _core(stored).numel() == 1


def is_coarse(stored: Stored) -> bool:
    """Whether it has only whole numbers and halves."""
    return bool((_core(stored).double() * 2 % 1 == 0).all())


def is_round(stored: Stored) -> bool:
    """Whether it holds a few round numbers, however often."""
    distinct = _core(stored).unique()
    if len(distinct) <= _MAX_TYPED_ITEMS:
        return numbers.is_round(distinct)
    return is_coarse(stored)


def is_regular(stored: Stored) -> bool:
    """Whether it is a range, a grid, prior boxes, a window, waves or famous numbers."""
    core = _core(stored)
    if core.numel() <= _MIN_ITEMS and numbers.is_famous(core):
        return True
    if core.numel() < 3:
        return False
    eps = torch.finfo(numbers.precision(core)).eps
    values = core.double()
    if values.dim() == 1 and _is_curve(values, eps):
        return True
    # Prior boxes are positive, and repeat a few coordinates many times.
    is_positive = values.dim() > 1 and bool(values.min() >= 0) and eps < 1e-6
    if is_positive and len(values.unique()) <= min(values.numel() // 8, 1024):
        return True
    tables = (values.movedim(axis, 0) for axis in range(values.dim()))
    return any(
        _has_ramps(rows, eps) or _has_waves(rows, eps)
        for rows in (table.reshape(len(table), -1) for table in tables)
    )


def _core(stored: Stored) -> torch.Tensor:
    """The values, less the axes along which they are only repeated."""
    if stored.numel > _MAX_INSPECTED_ITEMS:
        row = min(stored.shape[-1], _MAX_INSPECTED_ITEMS)
        values = _head(stored, _MAX_INSPECTED_ITEMS // row * row).reshape(-1, row)
    else:
        values = stored.read()
    for axis in reversed(range(values.dim())):
        if (values == values.narrow(axis, 0, 1)).all():
            values = values.select(axis, 0)
    return values


def _is_curve(values: torch.Tensor, eps: float) -> bool:
    """Whether a vector is a window, or rises or falls as frequencies do."""
    steps, noise = values.diff(), 8 * eps * values.abs().max()
    is_monotonic = bool((steps > 0).all() or (steps < 0).all())
    if len(values) <= _MIN_ITEMS:
        # Chance would sort so few numbers, but not space them evenly.
        even = (steps, values.abs().log().diff() * values.abs().max())
        exact = len(values) > 3 and any(s.diff().abs().max() <= noise for s in even)
        return is_monotonic and exact
    noise = min(noise, 1e-2 * (values.max() - values.min()))
    return is_monotonic or any(
        (part - part.flip(0)).abs().max() <= noise and part.max() > part.min()
        for part in (values, values[1:])
    )


def _has_ramps(rows: torch.Tensor, eps: float) -> bool:
    """Whether most columns go up in even steps, perhaps several lists interleaved."""
    rows = rows[:, :: max(1, rows.shape[1] // _SAMPLE)][: _SAMPLE * 4]
    # The spread keeps a scale that has barely left its start from counting as level.
    noise = min(4 * eps * rows.abs().max(), 1e-2 * rows.std())
    for lag in range(1, min(_MAX_LAG, len(rows) // 4) + 1):
        before, middle, after = rows[: -2 * lag], rows[lag:-lag], rows[2 * lag :]
        # Dead channels and pruned weights are level too.
        alive = (before.abs() + middle.abs() + after.abs()) > 100 * noise
        straight = ((before + after - 2 * middle).abs() <= noise)[alive]
        if len(straight) >= _MIN_ITEMS and straight.double().mean() >= 0.7:
            return True
    return False


def _has_waves(rows: torch.Tensor, eps: float) -> bool:
    """A few rows only, since a table of positions in an image soon starts over."""
    head = rows[1:6] if rows.shape[1] >= _MIN_ITEMS else rows[1:_SAMPLE]
    enough = (len(head) - 3) * head.shape[1] >= _MIN_ITEMS
    return enough and _are_sinusoids(head, _wave_noise(eps))


def _wave_noise(eps: float) -> float:
    return max(1e-4, 8 * eps)


def _is_waves(stored: Stored) -> bool:
    count, *rest = [size for size in stored.shape if size != 1] or [1]
    width = math.prod(rest)
    if count < _ROWS or width < _MIN_ITEMS:
        return False
    head = _head(stored, _ROWS * width).reshape(_ROWS, width)
    noise, head = _wave_noise(torch.finfo(numbers.precision(head)).eps), head.float()
    # A Fourier basis may scale its first row or column differently, and a table of
    # positions may have zeros in its second, for padding.
    rows = head[1:] if head[1].any() else head[2:]
    return _are_sinusoids(rows, noise) or _are_sinusoids(head.T[1:_ROWS], noise)


def _are_sinusoids(rows: torch.Tensor, noise: float) -> bool:
    """In each column, the sum of a sample's neighbours is a fixed multiple of it."""
    middle, around, scale = rows[1:-1], rows[:-2] + rows[2:], rows.abs().max()
    misfit = (around[:-1] * middle[1:] - around[1:] * middle[:-1]).abs().max()
    # Constants and ramps fit too, but don't bend.
    bend = (around - 2 * middle).abs().max()
    # So does a lone sample among a trained layer's dead channels.
    faintest = rows.abs().amax(dim=1).min()
    return bool(misfit <= noise * scale * bend and min(bend, faintest) > 1e-2 * scale)


def _head(stored: Stored, count: int) -> torch.Tensor:
    """The first items, without reading the others from the file."""
    if isinstance(recipe := stored.recipe, Opaque) and recipe.packed:
        height, width = recipe.shape
        rows = (each.read().reshape(height, -1) for each in recipe.operands)
        first = recipe.function(*(each[: -(-count // width)] for each in rows))
        return first.flatten()[:count]
    if stored.extent is None:
        return stored.read().flatten()[:count]
    length = count * stored.dtype.itemsize
    return replace(stored.extent, length=length).read().view(stored.dtype)
