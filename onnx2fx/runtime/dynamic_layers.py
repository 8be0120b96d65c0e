"""Layers with 8-bit weights that need no calibration."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx2fx.runtime.quantization import dynamic_conv, dynamic_linear
from onnx2fx.runtime.quantized_layers import hold_integers, window_of


class DynamicLinear(nn.Linear):
    """Quantises each input over its own range. The weight is (inputs, outputs)."""

    scale: Tensor
    zero_point: Tensor

    def __init__(
        self,
        *args: Any,
        weight_dtype: torch.dtype = torch.int8,
        per_channel: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        hold_integers(self, weight_dtype, [self.out_features] if per_channel else [])
        self.weight = self.weight.reshape(self.in_features, self.out_features)

    def forward(self, x: Tensor) -> Tensor:
        y = dynamic_linear(x, self.weight, self.scale, self.zero_point)
        return y if self.bias is None else y + self.bias


class DynamicConv(nn.Module):
    """Quantises each input over its own range, and with `round_bias` the bias too."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor
    bias: Tensor | None

    def __init__(
        self,
        *args: Any,
        weight_dtype: torch.dtype = torch.uint8,
        round_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        hold_integers(self, weight_dtype, [])
        self.round_bias = round_bias

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight, self.scale, self.zero_point
        if self.round_bias or self.bias is None:
            return dynamic_conv(x, *weight, self.bias, **window_of(self))
        y = dynamic_conv(x, *weight, **window_of(self))
        return y + self.bias.reshape(-1, *[1] * (x.ndim - 2))


class DynamicConv1d(DynamicConv, nn.Conv1d):
    pass


class DynamicConv2d(DynamicConv, nn.Conv2d):
    pass


class QuantizedEmbedding(nn.Embedding):
    scale: Tensor
    zero_point: Tensor

    def __init__(
        self, *args: Any, weight_dtype: torch.dtype = torch.uint8, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        hold_integers(self, weight_dtype, [])

    def forward(self, indices: Tensor) -> Tensor:
        steps = self.weight[indices].float() - self.zero_point.float()
        return (steps * self.scale.float()).to(self.scale.dtype)
