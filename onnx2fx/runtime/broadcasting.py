from torch import Tensor


def align_at(x: Tensor, target: Tensor, axis: int) -> Tensor:
    """Give `x` trailing axes of size 1, so that it starts at `axis` of `target`."""
    missing = target.ndim - axis % target.ndim - x.ndim
    return x.reshape(*x.shape, *[1] * missing)
