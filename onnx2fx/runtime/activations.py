import torch
from torch import Tensor


def hardmax(x: Tensor, dim: int) -> Tensor:
    """1 at the first maximum along `dim`, and 0 elsewhere."""
    if x.numel() == 0:
        return x
    return torch.zeros_like(x).scatter(dim, x.argmax(dim, keepdim=True), 1)
