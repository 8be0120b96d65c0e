"""Layers with 8-bit weights that need no calibration."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onnx2fx.runtime.quantization import dynamic_conv, with_gradient_of
from onnx2fx.runtime.quantized_layers import hold_integers, window_of
from onnx2fx.runtime.recording import is_recording

# Without these instructions, torch's private int8 product is slower than floats.
VNNI = torch.__version__ >= "2.13" and torch.cpu.get_capabilities().get("avx512_vnni")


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
        rows = x.detach().float().reshape(-1, self.in_features)
        # A last row of zeros puts zero in the range, and becomes the zero point.
        rows = torch.cat([rows, rows.new_zeros(1, self.in_features)])
        low, high = rows.aminmax()
        # By a tensor: CUDA divides by a number through its reciprocal, rounding twice.
        step = ((high - low) / low.new_full((), 255)).clamp_min_(2**-126)
        codes = rows.div_(step).round_().sub_(low.div(step).round_()).clamp_(0, 255)
        sums = self.multiply(codes)
        y = sums[:-1].sub_(sums[-1]).view(*x.shape[:-1], self.out_features)
        y = y.float().mul_(step * self.scale.float())
        if self.training and x.requires_grad:  # so that backward holds no floats
            y = with_gradient_of(checkpoint(self.smooth, x, use_reentrant=False), y)
        elif x.requires_grad:
            y = with_gradient_of(self.smooth(x), y)
        return y.to(x.dtype) if self.bias is None else y.to(x.dtype).add_(self.bias)

    def smooth(self, x: Tensor) -> Tensor:
        return x.float() @ ((self.weight.float() - self.zero_point) * self.scale)

    def multiply(self, codes: Tensor) -> Tensor:
        """The exact int32 product with the weight, less its zero point."""
        weight, zero = self.weight, self.zero_point
        if VNNI and codes.is_cpu and not is_recording():
            if weight.dtype == torch.uint8:
                weight, zero = (weight ^ 128).view(torch.int8), zero.int() - 128
            sums = torch._int_mm(codes.short().byte(), weight)  # faster through int16
            if not (torch.compiler.is_compiling() or zero.any()):
                return sums
        else:  # float32 is exact for 256 terms
            parts = zip(codes.split(256, dim=1), weight.split(256), strict=True)
            device = "cpu" if codes.is_meta else codes.device.type
            with torch.autocast(device, enabled=False):
                first, *others = ((a @ b.float()).int() for a, b in parts)
            sums = sum(others, start=first)
        return sums.addcmul_(codes.sum(dim=1, keepdim=True).int(), zero.int(), value=-1)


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
