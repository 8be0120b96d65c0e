"""The layers for `MatMulNBits` and `GatherBlockQuantized`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onnx2fx.runtime.packing import split_bytes, unpack_blocks
from onnx2fx.runtime.recording import is_recording


class Packed(nn.Module):
    """Its weight stays packed, with a scale for each block of a row."""

    weight: Tensor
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
        rows, blocks = len(self.weight), -(-self.weight.shape[1] // block_size)
        self.scale = nn.Buffer(self.weight.new_ones(rows, blocks))
        del self.weight
        packed = torch.zeros(rows, blocks, block_size * bits // 8, dtype=torch.uint8)
        self.weight = nn.Buffer(packed)
        zeros = packed.new_zeros(rows, -(-blocks * bits // 8))
        self.register_buffer("zero_point", None if symmetric else zeros)


class PackedEmbedding(Packed, nn.Embedding):
    def forward(self, indices: Tensor) -> Tensor:
        count = self.num_embeddings
        picks = indices % count
        zeros = None if self.zero_point is None else self.zero_point[picks]
        rows = unpack_blocks(self.weight[picks], self.scale[picks], zeros, self.bits)
        return rows * ((indices >= -count) & (indices < count))[..., None]


class PackedLinear(Packed, nn.Linear):
    columns: tuple[Any, ...] = (None,)

    def forward(self, x: Tensor) -> Tensor:
        if self.can_look_up(x):
            y = torch.stack([self.look_up(row) for row in x.reshape(-1, x.shape[-1])])
            y = y.view(*x.shape[:-1], self.out_features)
            return y if self.bias is None else y + self.bias
        if self.training and x.requires_grad:  # so that backward holds no floats
            return checkpoint(self.multiply, x, use_reentrant=False)
        return self.multiply(x)

    def multiply(self, x: Tensor) -> Tensor:
        weight = unpack_blocks(self.weight, self.scale, self.zero_point, self.bits)
        return F.linear(x, weight[:, : self.in_features], self.bias)

    def can_look_up(self, x: Tensor) -> bool:
        """For a few tokens, a private CPU kernel is faster than unpacking."""
        if torch.compiler.is_compiling() or is_recording() or x.requires_grad:
            return False
        fits = self.out_features % 2 == self.in_features % self.block_size == 0
        plain = x.is_cpu and x.dtype == torch.float32 and not self.weight.is_inference()
        return self.bits == 4 and fits and plain and 0 < x.numel() <= 4 * x.shape[-1]

    def look_up(self, row: Tensor) -> Tensor:
        """Sum each block of the weight's columns as a bag of embeddings, in float32."""
        key = self.weight.data_ptr(), self.weight._version
        if self.columns[0] != key:  # a transposed copy, until the weight changes
            codes = split_bytes(self.weight, 4).flatten(1)
            pairs = (codes[::2] | codes[1::2] << 4).T
            scale_and_shift = row.new_tensor([[1, -8]] * len(row)).half()
            table = torch.cat([pairs, scale_and_shift.view(torch.uint8)], dim=1)
            self.columns = key, table, self.weight  # held, so its address isn't reused
        x = row.contiguous().view(self.in_features // self.block_size, self.block_size)
        bags = torch.arange(self.in_features, device=x.device).view_as(x)
        add_up = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
        sums: Tensor = add_up(self.columns[1], bags, per_sample_weights=x)
        if self.zero_point is not None:
            zero = split_bytes(self.zero_point, 4).T[: len(x)].float() - 8
            sums -= zero * x.sum(dim=1, keepdim=True)
        return sums.mul_(self.scale.T).sum(dim=0)
