"""Calibrated layers that hold integers, but take and give floats.

Each is a subclass of its float twin, so that tools such as LoRA's know it for one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Quantizer(nn.Module):
    """Rounds to the nearest value that an integer of `dtype` stands for."""

    def __init__(self, dtype: torch.dtype = torch.uint8) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.ones(()))
        self.zero_point = nn.Buffer(torch.zeros((), dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.from_steps(x.float() / self.scale.float())

    def from_steps(self, steps: Tensor) -> Tensor:
        """Works in place, since new memory costs more than the arithmetic."""
        zero, limits = self.zero_point.float(), torch.iinfo(self.zero_point.dtype)
        steps = steps.clamp_min_(limits.min - zero).clamp_max_(limits.max - zero)
        if steps.requires_grad:  # the gradient passes through
            steps = steps + (steps.round() - steps).detach()
        else:
            steps.round_()
        return steps.mul_(self.scale.float()).to(self.scale.dtype)


class QuantizedAffine(nn.Module):
    def __init__(
        self, channels: int, spatial_dims: int = 2, dtype: torch.dtype = torch.uint8
    ) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.ones(channels, *[1] * spatial_dims))
        self.bias = nn.Buffer(torch.zeros_like(self.weight))
        self.product, self.output = Quantizer(dtype), Quantizer(dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.product(x * self.weight) + self.bias)


def hold_integers(layer: Any, dtype: torch.dtype, scales: Sequence[int]) -> None:
    """Replace a layer's weight with integers, and give it scales of this shape."""
    weight = torch.zeros_like(layer.weight, dtype=dtype)
    del layer.weight
    layer.weight = nn.Buffer(weight)
    layer.scale = nn.Buffer(torch.ones(scales))
    layer.zero_point = nn.Buffer(torch.zeros(scales, dtype=dtype))


class QuantizedLayer(nn.Module):
    """Computes in floats from an integer weight, and rounds to `output_dtype`."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor
    axis = 0  # of the weight, along which the scales lie

    def __init__(
        self,
        *args: Any,
        weight_dtype: torch.dtype = torch.int8,
        output_dtype: torch.dtype | None = torch.uint8,
        train_bias: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        size, *others = self.weight.shape[self.axis :]
        hold_integers(self, weight_dtype, (size, *[1] * len(others)))
        if not train_bias and (bias := self._parameters["bias"]) is not None:
            del self.bias
            self.register_buffer("bias", bias.detach())
        self.output = Quantizer(output_dtype) if output_dtype else nn.Identity()

    def float_weight(self) -> Tensor:
        steps = self.weight.float().sub_(self.zero_point.float())
        return steps.mul_(self.scale.float()).to(self.scale.dtype)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.linear(x, self.float_weight(), self.bias))


class QuantizedDense(QuantizedLayer, nn.Linear):
    """A linear layer that rounds its product before it adds the bias."""

    output: Quantizer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.product = Quantizer(self.output.zero_point.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.product(F.linear(x, self.float_weight())) + self.bias)


class QuantizedMatMul(QuantizedLayer, nn.Linear):
    """A linear layer that rounds its product, but not the sum with its bias."""

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.output(F.linear(x, self.float_weight()))
        return y + self.bias


class QuantizedConv1d(QuantizedLayer, nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        return self.output(self._conv_forward(x, self.float_weight(), self.bias))


class QuantizedConv2d(QuantizedLayer, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return self.output(self._conv_forward(x, self.float_weight(), self.bias))


class QuantizedConv3d(QuantizedLayer, nn.Conv3d):
    def forward(self, x: Tensor) -> Tensor:
        return self.output(self._conv_forward(x, self.float_weight(), self.bias))


class QuantizedConvTranspose2d(QuantizedLayer, nn.ConvTranspose2d):
    axis = 1

    def forward(self, x: Tensor) -> Tensor:
        window = self.stride, self.padding, self.output_padding
        settings: Any = *window, self.groups, self.dilation
        y = F.conv_transpose2d(x, self.float_weight(), self.bias, *settings)
        return self.output(y)


def window_of(conv: Any) -> dict[str, Any]:
    settings = {name: getattr(conv, name) for name in ("stride", "dilation", "groups")}
    return {**settings, "padding": conv.padding[0]}
