import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_same(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    extra_first: bool = False,
    value: float = 0.0,
) -> Tensor:
    """Pad so that each axis holds ceil(size / stride) windows."""
    pads: list[int] = []
    for size, span, step in zip(x.shape[2:], kernel, stride, strict=True):
        total = max(span - 1 - (size - 1) % step, 0)
        before = (total + 1) // 2 if extra_first else total // 2
        pads = [before, total - before, *pads]
    return F.pad(x, pads, value=value)


def sliding_windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """Shape (batch, channels, *positions, elements of one window)."""
    for i, size in enumerate(kernel):
        span = (size - 1) * dilation[i] + 1
        x = x.unfold(2 + i, span, stride[i])[..., :: dilation[i]]
    return x.flatten(-len(kernel))


def sum_windows(
    columns: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """`F.fold` for any number of axes: add each window into its place in an image."""
    count = math.prod(size)
    places = torch.arange(count, device=columns.device).reshape(1, 1, *size)
    places = sliding_windows(places, kernel, stride, dilation).movedim(-1, 0)
    columns = columns.unflatten(1, (-1, math.prod(kernel))).flatten(2)
    image = columns.new_zeros(*columns.shape[:2], count)
    return torch.unflatten(image.index_add(2, places.flatten(), columns), 2, size)


def flat_indices(x: Tensor, column_major: bool = False) -> Tensor:
    """Where each element lies in the whole of `x`, batch and channels included."""
    order = [0, 1, *(range(x.ndim - 1, 1, -1) if column_major else range(2, x.ndim))]
    indices = torch.arange(x.numel(), device=x.device)
    return indices.reshape(x.permute(order).shape).permute(order)
