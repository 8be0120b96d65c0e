import torch
from torch import Tensor

from onnx2fx.runtime.recording import is_recording


def top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """`torch.topk`, but of equal values the one with the lower index comes first."""
    eager = not (torch.compiler.is_compiling() or is_recording())
    if eager and x.is_cpu and 0 < k < x.shape[dim] // 4:  # a full sort is slow there
        values, indices = x.topk(k + 1, dim, largest)
        values, following = values.narrow(dim, 0, k), values.narrow(dim, 1, k)
        apart = values > following if largest else values < following
        if apart.all():
            return values, indices.narrow(dim, 0, k)
        if apart.select(dim, -1).all():  # the right ones, perhaps in the wrong order
            indices = indices.narrow(dim, 0, k).sort(dim=dim).values
            values, order = top_k(x.gather(dim, indices), k, dim, largest)
            return values, indices.gather(dim, order)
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
