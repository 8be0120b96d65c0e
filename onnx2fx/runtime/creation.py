import math

import torch
from torch import Tensor


def stepped_range(
    start: float, limit: float, step: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`torch.arange`, but empty if `step` leads away from `limit`."""
    if dtype.is_floating_point:
        count = math.ceil((limit - start) / step)
    else:
        count = int(-((start - limit) // step))
    wide = (
        torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else None
    )
    steps = torch.arange(max(count, 0), dtype=wide, device=device)
    return (start + steps * step).to(dtype)


def eye_like(x: Tensor, diagonal: int, dtype: torch.dtype) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == diagonal).to(dtype)


def one_hot_mask(indices: Tensor, depth: int, dim: int) -> Tensor:
    """True at each index, on a new axis. One that is out of range marks nothing."""
    indices = torch.where(indices < 0, indices + depth, indices)
    mask = indices[..., None] == torch.arange(depth, device=indices.device)
    return mask.movedim(-1, dim)
