import torch
from torch import Tensor


def top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """`torch.topk`, but of equal values the one with the lower index comes first."""
    values, indices = x.sort(dim=dim, descending=largest, stable=True)
    return values.narrow(dim, 0, k), indices.narrow(dim, 0, k)


def unique_slices(
    x: Tensor, dim: int | None, sort: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct slices, where each first occurs, which one each slice is, counts."""
    if dim is None:
        x, dim = x.flatten(), 0
    keys = torch.view_as_real(x) if x.is_complex() else x
    along = dim % x.ndim if keys.ndim > 1 else None
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True, dim=along)
    positions = torch.arange(x.shape[dim], device=x.device)
    first = positions.new_zeros(counts.shape).scatter_reduce(
        0, inverse.long(), positions, "amin", include_self=False
    )
    if not sort:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(dim, first), first, inverse, counts
