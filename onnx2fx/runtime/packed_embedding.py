"""The layer for `GatherBlockQuantized`."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx2fx.runtime.packing import unpack_weight


class PackedEmbedding(nn.Embedding):
    """Unpacks only the rows that are looked up. Those out of range are zero."""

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
        rows, blocks = self.num_embeddings, self.embedding_dim // block_size
        self.scale = nn.Buffer(self.weight.new_ones(rows, blocks))
        del self.weight
        packed = torch.zeros(rows, blocks, block_size * bits // 8, dtype=torch.uint8)
        self.weight = nn.Buffer(packed)
        zeros = packed.new_zeros(rows, -(-blocks * bits // 8))
        self.register_buffer("zero_point", None if symmetric else zeros)

    def forward(self, indices: Tensor) -> Tensor:
        count = self.num_embeddings
        picks = indices.flatten() % count
        rows = unpack_weight(
            self.weight[picks],
            self.scale[picks],
            None if self.zero_point is None else self.zero_point[picks],
            shape=(picks.shape[0], self.embedding_dim),
            bits=self.bits,
            block_size=self.block_size,
        )
        rows = rows.reshape(*indices.shape, self.embedding_dim)
        return rows.masked_fill(((indices < -count) | (indices >= count))[..., None], 0)
