"""Stored integers, and the scales and zero points that say what they stand for."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.layers import float_layer
from onnx2fx.runtime import quantization
from onnx2fx.runtime.quantized_layers import Quantizer

BYTES = (torch.uint8, torch.int8)
_CODES = (*BYTES, torch.uint16, torch.int16)
# Between these, a float32 multiple of the scale always gives its integer back.
_LEAST_SCALE, _GREATEST_SCALE = 1e-30, 1e30


@dataclass(frozen=True)
class Grid:
    """The floats that an integer type stands for, under one scale and zero point."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    @classmethod
    def of(
        cls, scale: Stored | None, zero: Stored | None, codes: fx.Node
    ) -> Grid | None:
        dtype = info(codes).dtype
        if dtype not in _CODES or info(codes).narrow:
            return None
        if not scale or scale.dtype != torch.float32 or scale.learned:
            return None
        if scale.numel != 1 or (zero and zero.numel != 1):
            return None
        step = scale.read().item()
        if not _LEAST_SCALE < step < _GREATEST_SCALE:
            return None
        return cls(step, int(zero.read().item()) if zero else 0, dtype)

    @classmethod
    def of_call(cls, node: fx.Node, codes: fx.Node) -> Grid | None:
        """That of a call of `quantize` or `dequantize`."""
        operands = stored_operands(node.args[1:], 2)
        if not operands or node.kwargs.keys() - {"dtype"}:
            return None
        return cls.of(operands[0], operands[1], codes)

    def tensors(self, prefix: str = "") -> dict[str, Stored]:
        """A `Quantizer`'s state dict."""
        scale = torch.tensor(self.scale, dtype=torch.float32, device="cpu")
        zero = torch.tensor(self.zero_point, dtype=self.dtype, device="cpu")
        return {
            f"{prefix}scale": Stored.of(scale),
            f"{prefix}zero_point": Stored.of(zero),
        }

    def quantizer(self) -> Layer:
        return Layer(Quantizer, {"dtype": self.dtype}, self.tensors())


@dataclass(frozen=True)
class Codes:
    """A stored tensor of integers, with one scale or one for each index of `axis`."""

    values: Stored
    scale: Stored
    zero_point: Stored | None
    axis: int = 0

    @classmethod
    def behind(cls, node: Any) -> Codes | None:
        """What `node` dequantises, if that is all stored."""
        if op_name(node) != "quantization.dequantize" or node.kwargs.keys() - {"axis"}:
            return None
        values, scale, zero = stored_operands(node.args, 3) or [None] * 3
        return cls.of(values, scale, zero, node.kwargs.get("axis", 1))

    @classmethod
    def of(
        cls, values: Stored | None, scale: Stored | None, zero: Stored | None, axis: int
    ) -> Codes | None:
        if not (values and scale and values.numel) or values.dtype.is_floating_point:
            return None
        if scale.dtype != torch.float32 or scale.learned or len(scale.shape) > 1:
            return None
        axis %= len(values.shape) or 1
        counts = {1, *values.shape[axis : axis + 1]}
        if scale.numel not in counts or (zero and zero.numel not in counts):
            return None
        if zero and (zero.dtype != values.dtype or len(zero.shape) > 1):
            return None
        return cls(values, scale, zero, axis)

    @property
    def per_channel(self) -> bool:
        return any(each and each.numel > 1 for each in (self.scale, self.zero_point))

    @property
    def transposed(self) -> Codes:
        return replace(self, values=self.values.transposed, axis=1 - self.axis)

    def floats(self) -> Stored:
        def dequantize(*tensors: torch.Tensor) -> torch.Tensor:
            return quantization.dequantize(*tensors, axis=self.axis)

        others = filter(None, (self.scale, self.zero_point))
        data = self.values.computed(
            "dequantised", dequantize, self.values.shape, torch.float32, *others
        )
        data.name, data.is_buffer = data.name.removesuffix("_quantized"), True
        return data

    def tensors(self, scales: tuple[int, ...]) -> dict[str, Stored]:
        """A layer's weight, and its own scale and zero point in the shape `scales`."""
        zero = torch.zeros((), dtype=self.values.dtype, device="cpu")
        return {
            "weight": self.values,
            "scale": own_copy(self.scale, scales),
            "zero_point": own_copy(self.zero_point or Stored.of(zero), scales),
        }


def own_copy(data: Stored, shape: tuple[int, ...]) -> Stored:
    """Files share equal scales among layers. One number is repeated to fill `shape`."""
    if data.numel != math.prod(shape):
        data = data.flattened.sliced(0, [0] * math.prod(shape))
    return data.with_recipe(data.reshaped(shape).recipe)


def stored_operands(args: tuple[Any, ...], count: int) -> list[Stored | None] | None:
    """With None for each that is left out. None if any is computed."""
    if len(args) > count or any(arg is not None and not stored(arg) for arg in args):
        return None
    return [*map(stored, args), *[None] * (count - len(args))]


def twin(
    classes: dict[type[nn.Module], type[nn.Module]],
    call: str,
    weight: Codes,
    bias: Stored | None,
    settings: dict[str, Any],
) -> Layer | None:
    """One of `classes`, with the arguments of the float layer that makes `call`."""
    layer = float_layer(
        call, weight.floats(), bias and bias.cast(torch.float32), settings
    )
    if not layer or layer.cls not in classes:
        return None
    arguments = {**layer.arguments, "weight_dtype": weight.values.dtype}
    return Layer(classes[layer.cls], arguments)
