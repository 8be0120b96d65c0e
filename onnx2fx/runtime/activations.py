import torch
from torch import Tensor


def hardmax(x: Tensor, dim: int) -> Tensor:
    """1 at the first maximum along `dim`, and 0 elsewhere."""
    if x.numel() == 0:
        return x
    return torch.zeros_like(x).scatter(dim, x.argmax(dim, keepdim=True), 1)


def precise_log_softmax(x: Tensor, dim: int) -> Tensor:
    """`x.log_softmax(dim)`, which would round a result near 0 to exactly 0."""
    if x.numel() == 0:
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    top, index = wide.max(dim, keepdim=True)
    shifted = wide - top
    others = shifted.exp().scatter(dim, index, 0).sum(dim, keepdim=True)
    return (shifted - others.log1p()).to(x.dtype)
