import torch
from torch import Tensor, nn


class ChannelAffine(nn.Module):
    def __init__(
        self, channels: int, spatial_dims: int = 2, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        shape = (channels, *[1] * spatial_dims)
        self.weight = nn.Parameter(torch.ones(shape, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(shape, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias


class ScalarAffine(nn.Module):
    def __init__(self, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(1, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias
