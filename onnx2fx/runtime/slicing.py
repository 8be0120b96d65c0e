from collections.abc import Sequence

from torch import Tensor


def strided_slice(
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Tensor:
    """`x[start:end:step]` along each axis, where a step may be negative."""
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = (axes[i] if axes else i) % x.ndim
        step, size = steps[i] if steps else 1, x.shape[axis]
        if step < 0:
            x = x.flip(axis)
            start, end, step = min(-1 - start, size - 1), -1 - end, -step
        x = x[(slice(None),) * axis + (slice(start, end, min(step, size + 1)),)]
    return x


def from_start(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end, which an embedding doesn't allow."""
    return indices.where(indices >= 0, indices + size)
