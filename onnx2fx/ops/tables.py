"""Tensors that an operator holds in its attributes, as lists of numbers."""

import math
from collections.abc import Sequence

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.values import Tensor, constant
from onnx2fx.reader.attributes import Floats
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.stored import Stored


def weight(name: str, values: Sequence[float], shape: tuple[int, ...]) -> Tensor:
    """A parameter."""
    if math.prod(shape) != len(values):
        raise InvalidModelError(f"{len(values)} numbers don't fill {list(shape)}")
    stored = _vector(name, values, torch.float32).reshaped(shape)
    stored.initializer = stored.learned = True
    return constant(stored)


def table(
    name: str, values: Sequence[float], dtype: torch.dtype, trailing: int = 0
) -> Tensor:
    """A buffer: a vector, with `trailing` more axes of size 1."""
    stored = _vector(name, values, dtype).reshaped([len(values), *[1] * trailing])
    stored.initializer = stored.is_buffer = True
    return constant(stored)


def _vector(name: str, values: Sequence[float], dtype: torch.dtype) -> Stored:
    data = torch.tensor(values, dtype=dtype, device="cpu")
    if not (isinstance(values, Floats) and dtype.is_floating_point):
        return Stored.of(data, name)
    source = Source(dtype, (len(values),), name, lambda: data, home=values.proto)
    return Stored(name, source)


def per_item(
    name: str, values: Sequence[float], x: Tensor, axis: int = -1
) -> Tensor | float:
    """An operand with one value for all of `x`, or one for each item along `axis`."""
    if len(values) == 1:
        return values[0]
    size = x.dim_at(axis)
    if not values or (isinstance(size, int) and size != len(values)):
        raise InvalidModelError(
            f"{len(values)} values of {name} don't fit an axis of size {size}"
        )
    return table(name, values, x.dtype, trailing=-1 - axis)
