import torch
from torch import Tensor


def wrap_negative(indices: Tensor, size: int) -> Tensor:
    """Count negative indices from the end, which `gather` and `scatter` don't."""
    return torch.where(indices < 0, indices + size, indices)


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """Index `x` with each row of `indices`. Both start with the same batch axes."""
    batches = []
    for axis, size in enumerate(x.shape[:batch_dims]):
        positions = torch.arange(size, device=x.device)
        batches.append(positions.view(size, *[1] * (indices.ndim - 2 - axis)))
    return x[(*batches, *indices.unbind(-1))]


def scatter_mean(x: Tensor, dim: int, indices: Tensor, updates: Tensor) -> Tensor:
    """Average each element with its updates, in a dtype whose sum doesn't overflow."""
    wide = torch.promote_types(
        x.dtype, torch.float32 if x.is_floating_point() else torch.int64
    )
    return x.to(wide).scatter_reduce(dim, indices, updates.to(wide), "mean").to(x.dtype)


def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, reduce: str | None = None
) -> Tensor:
    """Update the slice of `x` that each row of `indices` points at."""
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for axis in range(depth):
        rows = rows * x.shape[axis] + wrap_negative(indices[..., axis], x.shape[axis])
    table = x.reshape(x.shape[:depth].numel(), x.shape[depth:].numel())
    updates = updates.reshape(rows.numel(), table.shape[1])
    rows = rows.reshape(-1, 1).expand_as(updates)
    if reduce is None:
        return table.scatter(0, rows, updates).reshape_as(x)
    if reduce == "mean":
        return scatter_mean(table, 0, rows, updates).reshape_as(x)
    return table.scatter_reduce(0, rows, updates, reduce).reshape_as(x)


def write_to_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None,
    dim: int,
    circular: bool = False,
) -> Tensor:
    """A copy of `cache` that holds `update` along `dim`, from each sample's start."""
    positions = torch.arange(update.shape[dim], device=cache.device)
    positions = positions.view(update.shape[dim], *[1] * len(cache.shape[dim:][1:]))
    if starts is not None:
        positions = positions + starts.view(starts.shape[0], *[1] * (cache.ndim - 1))
    if circular:
        positions = positions % cache.shape[dim]
    return cache.scatter(dim, positions.expand_as(update), update)


def reverse_prefixes(x: Tensor, lengths: Tensor, batch_first: bool) -> Tensor:
    """Reverse the first `lengths[i]` steps of each sequence `i`."""
    samples = torch.arange(lengths.shape[0], device=x.device)
    steps = torch.arange(x.shape[1 if batch_first else 0], device=x.device)[:, None]
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x[samples[:, None], sources.T] if batch_first else x[sources, samples]
