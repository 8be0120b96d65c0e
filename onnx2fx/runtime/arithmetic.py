from torch import Tensor


def integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for integers, which only the CPU has a kernel for."""
    if a.is_cpu:
        return a @ b
    if b.ndim == 1:
        return (a * b).sum(dim=-1, dtype=a.dtype)
    columns = b if a.ndim == 1 else b[..., None, :, :]
    return (a[..., None] * columns).sum(dim=-2, dtype=a.dtype)
