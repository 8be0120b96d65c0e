import torch
from torch import Tensor


def uint64_to_ordered(x: Tensor) -> Tensor:
    """`int64` values in the same order as these, which torch can't compare."""
    return x.view(torch.int64) ^ torch.iinfo(torch.int64).min


def ordered_to_uint64(x: Tensor) -> Tensor:
    return (x ^ torch.iinfo(torch.int64).min).view(torch.uint64)


def uint64_shift_right(x: Tensor, count: Tensor) -> Tensor:
    """`x >> count`, filled with zeros where `int64` would copy the top bit."""
    bits, count = x.view(torch.int64), count.view(torch.int64)
    halved = (bits >> 1) & torch.iinfo(torch.int64).max
    return torch.where(count == 0, bits, halved >> (count - 1)).view(torch.uint64)


def uint64_divide(a: Tensor, b: Tensor) -> Tensor:
    """`a // b`, by way of `int64`: divide half of `a`, double, and correct by one."""
    x, y, top = a.view(torch.int64), b.view(torch.int64), torch.iinfo(torch.int64).min
    quotient = torch.where(y < 0, 0, ((x >> 1) & ~top) // y * 2)
    short = ((x - quotient * y) ^ top) >= (y ^ top)
    return (quotient + short).view(torch.uint64)


def uint64_remainder(a: Tensor, b: Tensor) -> Tensor:
    product = uint64_divide(a, b).view(torch.int64) * b.view(torch.int64)
    return (a.view(torch.int64) - product).view(torch.uint64)
