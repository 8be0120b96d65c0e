import torch
from torch import Tensor


def zero_counts(x: Tensor, width: int) -> Tensor:
    return x.new_zeros((*x.shape[:-1], width), dtype=torch.float32)


def count_ngrams(x: Tensor, pool: Tensor, max_skip: int) -> Tensor:
    """How often each row of `pool` occurs along the last axis, with even gaps."""
    length = pool.shape[1]
    counts = zero_counts(x, pool.shape[0])
    for stride in range(1, max_skip + 2 if length > 1 else 2):
        span = (length - 1) * stride + 1
        if span <= x.shape[-1]:
            windows = x.unfold(-1, span, 1)[..., None, ::stride]
            counts = counts + (windows == pool).all(dim=-1).sum(dim=-2)
    return counts
