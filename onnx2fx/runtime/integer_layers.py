"""Calibrated layers that sum in integers, as `QLinearConv` and its kin do."""

from typing import Any

import torch
from torch import Tensor, nn

from onnx2fx.runtime.quantization import (
    float_conv,
    integer_conv,
    integer_matmul,
    with_gradient_of,
)
from onnx2fx.runtime.quantized_layers import Quantizer, hold_integers, window_of


class IntegerLayer(nn.Module):
    """Sums exactly, in integers. Its input is in whole steps of `input_scale`."""

    weight: Tensor
    scale: Tensor
    zero_point: Tensor
    bias: Any

    def __init__(
        self,
        *args: Any,
        weight_dtype: torch.dtype = torch.int8,
        output_dtype: torch.dtype = torch.uint8,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        channels = (len(self.weight), *[1] * (self.weight.ndim - 2))
        hold_integers(self, weight_dtype, channels)
        if self.bias is not None:
            del self.bias
            self.bias = nn.Buffer(torch.zeros(channels, dtype=torch.int32))
        self.input_scale = nn.Buffer(torch.ones(()))
        self.output = Quantizer(output_dtype)

    def multiply(self, x: Tensor, bias: Tensor | None, to: Quantizer) -> Tensor:
        steps = x.float() / self.input_scale.float()
        whole, weight, zero = steps.round().short(), self.weight, self.zero_point
        if weight.ndim == 2:
            sums = integer_matmul(whole, weight.T, None, zero)
        else:
            sums = integer_conv(whole, weight, None, zero.flatten(), **window_of(self))
        sums = (sums if bias is None else sums + bias).float()
        if steps.requires_grad and weight.ndim == 2:
            sums = with_gradient_of(steps @ (weight.T.float() - zero), sums)
        elif steps.requires_grad:
            smooth = float_conv(steps, weight.float() - zero[:, None], window_of(self))
            sums = with_gradient_of(smooth, sums)
        factor = self.input_scale.float() * self.scale.float() / to.scale.float()
        return to.from_steps(sums * factor)

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.bias, self.output)


class IntegerLinear(IntegerLayer, nn.Linear):
    pass


class IntegerDense(IntegerLayer, nn.Linear):
    """A linear layer that rounds its product before it adds the bias."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bias = self.bias.float()
        self.product = Quantizer(self.output.zero_point.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.multiply(x, None, self.product) + self.bias)


class IntegerConv1d(IntegerLayer, nn.Conv1d):
    pass


class IntegerConv2d(IntegerLayer, nn.Conv2d):
    pass
