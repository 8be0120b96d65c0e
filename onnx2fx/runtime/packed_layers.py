"""The layer for `MatMulNBits`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onnx2fx.runtime.packing import unpack_weight


class PackedLinear(nn.Linear):
    """Its weight stays packed, with a scale for each block of a row."""

    zero_point: Tensor | None

    def __init__(
        self,
        *args: Any,
        bits: int = 4,
        block_size: int = 32,
        symmetric: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.bits, self.block_size = bits, block_size
        rows, blocks = self.out_features, -(-self.in_features // block_size)
        self.scale = nn.Buffer(self.weight.new_ones(rows, blocks))
        del self.weight
        packed = torch.zeros(rows, blocks, block_size * bits // 8, dtype=torch.uint8)
        self.weight = nn.Buffer(packed)
        zeros = packed.new_zeros(rows, -(-blocks * bits // 8))
        self.register_buffer("zero_point", None if symmetric else zeros)

    def forward(self, x: Tensor) -> Tensor:
        weight = unpack_weight(
            self.weight,
            self.scale,
            self.zero_point,
            shape=(self.out_features, self.in_features),
            bits=self.bits,
            block_size=self.block_size,
        )
        return F.linear(x, weight, self.bias)
