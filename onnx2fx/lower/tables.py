"""Tells from their values the tensors that a formula made, and training never would."""

import math
from dataclasses import replace

import torch

from onnx2fx.reader.stored import Stored

_MAX_INSPECTED_ITEMS = 2**22
_ROWS = 10  # that are enough to see a wave
_MIN_ITEMS = 8


def is_fixed_kernel(stored: Stored) -> bool:
    """Whether a layer's weight is a Fourier basis, a position table or bin numbers."""
    sizes = [size for size in stored.shape if size != 1]
    if len(sizes) == 1 and len(stored.shape) > 2 and _MIN_ITEMS <= sizes[0] <= 1024:
        return stored.read().flatten().tolist() == list(range(stored.numel))
    return _is_waves(stored)


def is_mask(stored: Stored) -> bool:
    """Whether this is a square table of two values."""
    *_, rows, columns = (0, 1, *stored.shape)
    if rows != columns or not _MIN_ITEMS < stored.numel <= _MAX_INSPECTED_ITEMS:
        return False
    values = stored.read()
    low, high = values.min(), values.max()
    return bool(low != high and ((values == low) | (values == high)).all())


def looks_computed(stored: Stored) -> bool:
    """Whether the values are a mask, a grid, prior boxes or waves."""
    if _is_waves(stored):
        return True
    if stored.numel > _MAX_INSPECTED_ITEMS:
        return False
    values = stored.read().double()
    if not values.isfinite().all() or values.min() <= -1e4:
        return True
    # An untrained bias or scale is all zeros or all ones.
    if len(stored.shape) == 1 and (values == values[0]).all():
        return False
    if torch.equal((values * 2).round(), values * 2):
        return True
    # Prior boxes are positive, and repeat a few coordinates many times.
    is_positive = len(stored.shape) > 1 and bool(values.min() >= 0)
    return is_positive and 1 < len(values.unique()) <= min(stored.numel // 8, 1024)


def _is_waves(stored: Stored) -> bool:
    count, *rest = [size for size in stored.shape if size != 1] or [1]
    width = math.prod(rest)
    if count < _ROWS or width < _MIN_ITEMS:
        return False
    head = _head(stored, _ROWS * width).reshape(_ROWS, width).float()
    noise = max(1e-4, 8 * torch.finfo(stored.dtype).eps)
    # A Fourier basis may scale its first row or column differently.
    return _are_sinusoids(head[1:], noise) or _are_sinusoids(head.T[1:_ROWS], noise)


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
    if stored.extent is None:
        return stored.read().flatten()[:count]
    length = count * stored.dtype.itemsize
    return replace(stored.extent, length=length).read().view(stored.dtype)
