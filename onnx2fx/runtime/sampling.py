import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor


def filter_weights(distance: Tensor, cubic_a: float | None = None) -> Tensor:
    """The weight of a neighbour in linear or, given `cubic_a`, cubic interpolation."""
    d = distance.abs()
    if cubic_a is None:
        return (1 - d).clamp(min=0)
    near = ((cubic_a + 2) * d - (cubic_a + 3)) * d * d + 1
    return torch.where(d <= 1, near, cubic_a * (d - 1) * (d - 2) ** 2) * (d < 2)


def weighted_taps(x: Tensor, taps: Sequence[Sequence[tuple[Tensor, Tensor]]]) -> Tensor:
    """Interpolate, given each spatial axis's neighbours as (index, weight) pairs.

    Those have shape (batch, points). A neighbour outside of `x` counts as zero.
    """
    flat, terms = x.flatten(2), []
    for corner in itertools.product(*taps):
        place, share = torch.zeros_like(corner[0][0]), torch.ones_like(corner[0][1])
        for (index, weight), size in zip(corner, x.shape[2:], strict=True):
            inside = index.clamp(0, size - 1)
            place, share = place * size + inside, share * weight * (inside == index)
        values = flat.gather(2, place[:, None].expand(-1, x.shape[1], -1))
        terms.append(values * share[:, None])
    return sum(terms[1:], terms[0])


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """`F.grid_sample` for any number of axes."""
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        length = size - 1 if align_corners else size
        at = (grid[..., -1 - axis].flatten(1) * length + (size - 1)) / 2
        base = at.round() if mode == "nearest" else at.floor()
        offsets = {"nearest": [0], "bilinear": [0, 1], "bicubic": [-1, 0, 1, 2]}[mode]
        neighbours = []
        for offset in offsets:
            index = base.long() + offset
            if padding_mode == "reflection":
                index = index % max(2 * length, 1)
                index = index.minimum(size - 1 + length - index)
            if padding_mode != "zeros":
                index = index.clamp(0, size - 1)
            distance = torch.zeros_like(at) if mode == "nearest" else base + offset - at
            weight = filter_weights(distance, -0.75 if mode == "bicubic" else None)
            neighbours.append((index, weight))
        taps.append(neighbours)
    return weighted_taps(x, taps).reshape(*x.shape[:2], *grid.shape[1:-1])


def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """Deformable convolution. Of the padding, only that at the start matters."""
    kernel, size = weight.shape[2:], offset.shape[2:]
    count, volume = len(kernel), math.prod(kernel)
    real = torch.promote_types(offset.dtype, torch.float32)
    offset = offset.to(real).unflatten(1, (offset_groups, volume, count)).flatten(0, 1)
    ranges = [torch.arange(n, device=x.device) for n in (*kernel, *size)]
    grids, taps = torch.meshgrid(ranges, indexing="ij"), []
    for i in range(count):
        within = grids[i] * (dilation[i] if dilation else 1)
        start = grids[count + i] * (stride[i] if stride else 1)
        shift = offset[:, :, i].flatten(1)
        low = (start + within).flatten() + shift.floor().long()
        low, part = low - (padding[i] if padding else 0), shift - shift.floor()
        taps.append([(low, 1 - part), (low + 1, part)])
    values = weighted_taps(x.unflatten(1, (offset_groups, -1)).flatten(0, 1), taps)
    if mask is not None:
        values = values * mask.reshape(values.shape[0], 1, values.shape[2])
    rows = weight.flatten(1).unflatten(0, (groups, -1))
    columns = values.reshape(x.shape[0], groups, rows.shape[2], math.prod(size))
    y = (rows @ columns.to(x.dtype)).flatten(1, 2)
    return torch.unflatten(y if bias is None else y + bias[:, None], 2, size)
