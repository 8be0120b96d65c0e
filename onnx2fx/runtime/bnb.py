"""The 4-bit weights of bitsandbytes, as `MatMulBnb4` holds them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def bnb4_levels(quant_type: str) -> list[float]:
    """What each code stands for, as a share of its block's largest weight."""
    if quant_type == "fp4":
        sizes = [n / 12 for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
        return sizes + [-size for size in sizes]
    below = [1, 0.6961928, 0.52507305, 0.3949175, 0.28444138, 0.18477343, 0.091050036]
    above = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617]
    return [-size for size in below] + [0, *above, 0.72295684, 1]


def unpack_bnb4(
    packed: Tensor,
    absmax: Tensor,
    *,
    shape: tuple[int, int],
    block_size: int,
    quant_type: str,
) -> Tensor:
    """Two codes a byte, the high one first. Blocks run on from row to row."""
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()
    codes = F.pad(codes, (0, -len(codes) % block_size)).view(-1, block_size)
    weight = absmax.new_tensor(bnb4_levels(quant_type))[codes.int()] * absmax.view(
        -1, 1
    )
    return weight.flatten()[: shape[0] * shape[1]].view(shape)


class Bnb4Linear(nn.Linear):
    """Its weight stays packed, with the largest magnitude of each block."""

    def __init__(
        self, *args: Any, block_size: int = 64, quant_type: str = "nf4", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.block_size, self.quant_type = block_size, quant_type
        count = self.weight.numel()
        self.absmax = nn.Buffer(self.weight.new_ones(-(-count // block_size)))
        del self.weight
        self.weight = nn.Buffer(torch.zeros((count + 1) // 2, dtype=torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.requires_grad:  # so that backward holds no floats
            return checkpoint(self.multiply, x, use_reentrant=False)
        return self.multiply(x)

    def multiply(self, x: Tensor) -> Tensor:
        weight = unpack_bnb4(
            self.weight,
            self.absmax,
            shape=(self.out_features, self.in_features),
            block_size=self.block_size,
            quant_type=self.quant_type,
        )
        return F.linear(x, weight, self.bias)
