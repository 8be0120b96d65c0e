from collections.abc import Sequence

from torch import Tensor


def reshape_keeping(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape, where a size of 0 keeps the size that `x` has there."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def unsqueeze_all(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Insert axes of size 1 at these places of the result."""
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        x = x.unsqueeze(axis)
    return x


def squeeze_all(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Remove these axes or, if none are given, all that have size 1."""
    return x.squeeze(list(axes)) if axes else x.squeeze()


def as_matrix(x: Tensor, axis: int) -> Tensor:
    """Merge the axes before `axis` into rows, and the others into columns."""
    return x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel())


def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(list(reversed(range(x.ndim))))


def tile_along(x: Tensor, count: int, axis: int) -> Tensor:
    return x.repeat([count if a == axis % x.ndim else 1 for a in range(x.ndim)])
