import torch
from torch import Tensor


def matmul_of_integers(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for integers, which only the CPU has a kernel for."""
    if a.is_cpu:
        return a @ b
    if b.ndim == 1:
        return (a * b).sum(dim=-1, dtype=a.dtype)
    columns = b if a.ndim == 1 else b[..., None, :, :]
    return (a[..., None] * columns).sum(dim=-2, dtype=a.dtype)


def einsum_of_integers(equation: str, *operands: Tensor) -> Tensor:
    """`torch.einsum` for integers, which only the CPU has a kernel for."""
    result = torch.einsum(equation, *[operand.cpu() for operand in operands])
    return result.to(operands[0].device, operands[0].dtype)


def grouped_matmul(x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    """`x[m] @ weights[groups[m, s]]` for each row `m` and each of its choices `s`."""
    result = x.new_zeros(*groups.shape, weights.shape[-1])
    for group, weight in enumerate(weights.unbind()):
        rows, choices = (groups == group).nonzero().unbind(-1)
        result[rows, choices] = x[rows] @ weight
    return result


def swap_last_axes(x: Tensor) -> Tensor:
    return x.mT if x.ndim > 1 else x
