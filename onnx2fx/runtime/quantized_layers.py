"""Layers that hold integers, but take and give floats.

Each is a subclass of its float twin, so that tools such as LoRA's know it for one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onnx2fx.runtime.packing import unpack_weight
from onnx2fx.runtime.quantization import (
    dynamic_conv,
    dynamic_linear,
    integer_conv,
    integer_matmul,
)


class Quantizer(nn.Module):
    """Rounds to the nearest value that an integer of `dtype` stands for."""

    def __init__(self, dtype: torch.dtype = torch.uint8) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.ones(()))
        self.zero_point = nn.Buffer(torch.zeros((), dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return self.from_steps(x.float() / self.scale.float())

    def from_steps(self, steps: Tensor) -> Tensor:
        zero, dtype = self.zero_point.float(), self.zero_point.dtype
        limits = torch.iinfo(dtype)
        codes = (steps.round() + zero).clamp(limits.min, limits.max).to(dtype)
        return ((codes.float() - zero) * self.scale.float()).to(self.scale.dtype)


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
        if self.bias is not None and not train_bias:
            self.register_buffer("bias", self._parameters.pop("bias").detach())
        self.output = Quantizer(output_dtype) if output_dtype else nn.Identity()

    def float_weight(self) -> Tensor:
        steps = self.weight.float() - self.zero_point.float()
        return (steps * self.scale.float()).to(self.scale.dtype)


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return self.output(F.linear(x, self.float_weight(), self.bias))


class QuantizedDense(QuantizedLayer, nn.Linear):
    """A linear layer that rounds its product before it adds the bias."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.product = Quantizer(self.output.zero_point.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.product(F.linear(x, self.float_weight())) + self.bias)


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
        settings = *window, self.groups, self.dilation
        y = F.conv_transpose2d(x, self.float_weight(), self.bias, *settings)
        return self.output(y)


class IntegerLayer(nn.Module):
    """Sums exactly, in integers. Its input is in whole steps of `input_scale`."""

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

    def steps(self, x: Tensor) -> Tensor:
        return (x.float() / self.input_scale.float()).round().short()

    def rescale(self, sums: Tensor, bias: Tensor | None, to: Quantizer) -> Tensor:
        factor = self.input_scale.float() * self.scale.float() / to.scale.float()
        return to.from_steps((sums if bias is None else sums + bias) * factor)


class IntegerLinear(IntegerLayer, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        sums = integer_matmul(self.steps(x), self.weight.T, None, self.zero_point)
        return self.rescale(sums, self.bias, self.output)


class IntegerDense(IntegerLayer, nn.Linear):
    """A linear layer that rounds its product before it adds the bias."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bias = self.bias.float()
        self.product = Quantizer(self.output.zero_point.dtype)

    def forward(self, x: Tensor) -> Tensor:
        sums = integer_matmul(self.steps(x), self.weight.T, None, self.zero_point)
        return self.output(self.rescale(sums, None, self.product) + self.bias)


def window_of(conv: Any) -> dict[str, Any]:
    settings = {name: getattr(conv, name) for name in ("stride", "dilation", "groups")}
    return {**settings, "padding": conv.padding[0]}


class IntegerConv1d(IntegerLayer, nn.Conv1d):
    def forward(self, x: Tensor) -> Tensor:
        zero = self.zero_point.flatten()
        sums = integer_conv(self.steps(x), self.weight, None, zero, **window_of(self))
        return self.rescale(sums, self.bias, self.output)


class IntegerConv2d(IntegerLayer, nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        zero = self.zero_point.flatten()
        sums = integer_conv(self.steps(x), self.weight, None, zero, **window_of(self))
        return self.rescale(sums, self.bias, self.output)


class DynamicLinear(nn.Linear):
    """Quantises each input over its own range. The weight is (inputs, outputs)."""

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
    def __init__(
        self, *args: Any, weight_dtype: torch.dtype = torch.uint8, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        hold_integers(self, weight_dtype, [])

    def forward(self, indices: Tensor) -> Tensor:
        steps = self.weight[indices].float() - self.zero_point.float()
        return (steps * self.scale.float()).to(self.scale.dtype)


class PackedLinear(nn.Linear):
    """Its weight stays packed, with a scale for each block of a row."""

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
