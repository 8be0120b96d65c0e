"""Linear layers with a weight for each expert, of which a token takes a few.

`x` is (tokens, choices or 1, features), and `chosen` is (tokens, choices).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onnx2fx.runtime.packing import unpack_weight


def by_expert(
    x: Tensor, chosen: Tensor, count: int, apply: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """Give each of `count` experts the rows of `x` that chose it, all at once."""
    order = chosen.flatten().argsort()
    sizes = (chosen.reshape(-1, 1) == torch.arange(count, device=x.device)).sum(dim=0)
    groups = x.expand(*chosen.shape, -1).flatten(0, 1)[order].split(sizes.tolist())
    y = torch.cat([apply(rows, expert) for expert, rows in enumerate(groups)])
    return torch.unflatten(y[order.argsort()], 0, chosen.shape)


def expert_linear(
    x: Tensor, chosen: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    weights = weight.unbind()
    y = by_expert(x, chosen, len(weights), lambda rows, i: F.linear(rows, weights[i]))
    return y if bias is None else y + bias[chosen]


def packed_expert_linear(
    x: Tensor,
    chosen: Tensor,
    weight: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    bits: int,
) -> Tensor:
    """Only the experts in use are unpacked, one at a time."""
    shape = weight.shape[1], x.shape[-1]
    size = shape[0] * shape[1] // scale[0].numel()

    def apply(rows: Tensor, i: int) -> Tensor:
        if not torch.compiler.is_compiling() and not len(rows):
            return rows.new_zeros(0, shape[0])
        parts = weight[i], scale[i], None if zero_point is None else zero_point[i]
        floats = unpack_weight(*parts, shape=shape, bits=bits, block_size=size)
        return F.linear(rows, floats.to(rows.dtype))

    y = by_expert(x, chosen, len(weight), apply)
    return y if bias is None else y + bias[chosen]


class ExpertLinear(nn.Module):
    """A linear layer for each expert. A token takes those that are `chosen` for it."""

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        weight = torch.empty(num_experts, out_features, in_features, dtype=dtype)
        bound = in_features**-0.5
        self.weight = nn.Parameter(weight.uniform_(-bound, bound))
        self.bias = nn.Parameter(weight.new_zeros(weight.shape[:2])) if bias else None

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        return expert_linear(x, chosen, self.weight, self.bias)


class PackedExpertLinear(nn.Module):
    """A packed linear layer for each expert, with a scale for each block of a row."""

    zero_point: Tensor | None

    def __init__(
        self,
        num_experts: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        bits: int = 4,
        block_size: int = 32,
        symmetric: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.bits = bits
        rows, blocks = (num_experts, out_features), in_features // block_size
        packed = torch.zeros(*rows, in_features * bits // 8, dtype=torch.uint8)
        self.weight = nn.Buffer(packed)
        self.scale = nn.Buffer(torch.ones(*rows, blocks, dtype=dtype))
        zeros = packed.new_zeros(*rows, -(-blocks * bits // 8))
        self.register_buffer("zero_point", None if symmetric else zeros)
        self.bias = nn.Parameter(torch.zeros(rows, dtype=dtype)) if bias else None

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        parts = self.weight, self.scale, self.zero_point, self.bias
        return packed_expert_linear(x, chosen, *parts, bits=self.bits)
