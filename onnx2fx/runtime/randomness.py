import torch
from torch import Tensor


def dropout_with_mask(
    x: Tensor, ratio: Tensor | float, training: Tensor | bool
) -> tuple[Tensor, Tensor]:
    """Dropout, and the mask of the elements that it kept."""
    ratio = ratio * training
    mask = torch.rand_like(x, dtype=torch.float32) >= ratio
    return (x * mask / (1 - ratio)).to(x.dtype), mask
