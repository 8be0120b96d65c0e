import math
from collections.abc import Sequence

from torch import Tensor


def spatial_axes(x: Tensor) -> list[int]:
    """All the axes after batch and channels."""
    return list(range(2, x.ndim))


def max_unpool(x: Tensor, indices: Tensor, shape: Sequence[int]) -> Tensor:
    """Zeros, with `x` at `indices`, which count through the whole result."""
    zeros = x.new_zeros(math.prod(shape))
    return zeros.scatter(0, indices.flatten(), x.flatten()).reshape(shape)
