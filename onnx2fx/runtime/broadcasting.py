import torch
from torch import Tensor


def align_at(x: Tensor, target: Tensor, axis: int) -> Tensor:
    """Give `x` trailing axes of size 1, so that it starts at `axis` of `target`."""
    missing = target.ndim - axis % target.ndim - x.ndim
    return x.reshape(*x.shape, *[1] * missing)


def broadcast_batches(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of `a @ b`, with the same sizes before their last two."""
    if a.ndim < 2 or b.ndim < 2:
        return a, b
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
