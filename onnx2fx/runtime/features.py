import torch
from torch import Tensor


def divide_by_max(x: Tensor) -> Tensor:
    """Each row over its largest element, unless that is 0."""
    largest = x.amax(dim=-1, keepdim=True)
    return x / largest.masked_fill(largest == 0, 1)


def require_category(one_hot: Tensor) -> Tensor:
    if not one_hot.any(dim=-1).all():
        raise ValueError("an input is in none of the model's categories")
    return one_hot


def look_up(x: Tensor, keys: Tensor, values: Tensor, default: float) -> Tensor:
    """The value for each element of `x`. The keys are sorted."""
    index = torch.searchsorted(keys, x.contiguous()).clamp(max=len(keys) - 1)
    return torch.where(keys[index] == x, values[index], default)
