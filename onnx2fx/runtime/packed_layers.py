"""The layers for `MatMulNBits` and `GatherBlockQuantized`."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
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
    kept: Mapping[tuple[int, int], tuple[Tensor, Tensor]] = {}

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
        """For a few tokens, a private CPU kernel is faster. It has no derivative."""
        if torch.compiler.is_compiling() or is_recording() or x.requires_grad:
            return False
        if torch.is_autocast_enabled("cpu") or unpack_dual(x).tangent is not None:
            return False
        if self.out_features % 2 or self.in_features % self.block_size:
            return False
        plain = x.is_cpu and x.dtype == torch.float32 and not self.weight.is_inference()
        return self.bits == 4 and plain and 0 < x.numel() <= 4 * x.shape[-1]

    def look_up(self, row: Tensor) -> Tensor:
        """Sum each block of the weight's columns as a bag of embeddings, in float32."""
        x = row.contiguous().view(self.in_features // self.block_size, self.block_size)
        bags = torch.arange(self.in_features, device=x.device).view_as(x)
        add_up = torch.ops.quantized.embedding_bag_4bit_rowwise_offsets
        sums: Tensor = add_up(self.columns(), bags, per_sample_weights=x)
        if self.zero_point is not None:
            zero = split_bytes(self.zero_point, 4).T[: len(x)].float() - 8
            sums -= zero * x.sum(dim=1, keepdim=True)
        return sums.mul_(self.scale.T).sum(dim=0)

    def columns(self) -> Tensor:
        """A transposed copy for that kernel, kept until the weight changes."""
        state = self.weight.data_ptr(), self.weight._version
        if state not in self.kept:
            codes = split_bytes(self.weight, 4).flatten(1)
            pairs = (codes[::2] | codes[1::2] << 4).T
            # Each row ends with a scale and a shift, which make a code into code - 8.
            ends = self.scale.new_tensor([[1, -8]] * len(pairs), dtype=torch.float16)
            table = torch.cat([pairs, ends.view(torch.uint8)], dim=1)
            self.kept = {state: (table, self.weight)}  # so its address isn't reused
        return self.kept[state][0]

    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__(), kept={})  # type: ignore[no-untyped-call]
