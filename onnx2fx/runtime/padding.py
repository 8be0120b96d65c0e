from collections.abc import Sequence

import torch
from torch import Tensor


def pad_axes(
    x: Tensor,
    pads: Sequence[int],
    axes: Sequence[int] | None = None,
    mode: str = "constant",
    value: Tensor | float = 0,
) -> Tensor:
    """`pads` has all the starts, then all the ends. Negative ones crop."""
    count = len(pads) // 2
    for i, axis in enumerate(range(count) if axes is None else axes):
        before, after = pads[i], pads[count + i]
        if before == after == 0:
            continue
        if mode == "constant":
            fill = torch.as_tensor(value, dtype=x.dtype, device=x.device)
            shape = list(x.shape)
            shape[axis] = max(before, after, 0)
            border = fill.expand(shape)
            size = x.shape[axis] + before + after
            x = torch.cat([border, x, border], axis)
            x = x.narrow(axis, shape[axis] - before, size)
            continue
        size = x.shape[axis] + min(before, 0) + min(after, 0)
        source = torch.arange(-max(before, 0), size + max(after, 0), device=x.device)
        if mode == "wrap":
            source = source % size
        elif mode == "reflect" and size > 1:
            source = size - 1 - (source % (2 * size - 2) - (size - 1)).abs()
        else:
            source = source.clamp(0, size - 1)
        x = x.narrow(axis, max(-before, 0), size).index_select(axis, source)
    return x


def center_crop_pad(
    x: Tensor, shape: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    """Crop, or pad with zeros, evenly about the centre."""
    pads = [0] * (2 * x.ndim)
    for axis, size in zip(axes or range(x.ndim), shape, strict=True):
        more = size - x.shape[axis]
        before = more // 2 if more > 0 else -(-more // 2)
        at = 2 * (x.ndim - 1 - axis % x.ndim)
        pads[at], pads[at + 1] = before, more - before
    return torch.constant_pad_nd(x, pads)
