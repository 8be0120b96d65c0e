"""Converts between the kinds of value. An op's annotations say which it wants."""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np
import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.scalars import HostList, Scalar, host_call, host_list
from onnx2fx.ir.values import Host, Tensor, Value, call, constant, info_of
from onnx2fx.reader.dtypes import shortest
from onnx2fx.reader.stored import Stored

MAX_HOST_ITEMS = 64
_MAX_LISTED_ITEMS = 2**16
MAX_LITERAL_ITEMS = 4
_WRITABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8),
}


def is_literal(data: Stored) -> bool:
    """Whether this is written into the code, and not into the weights file."""
    return data.foldable and data.numel <= MAX_LITERAL_ITEMS and data.dtype in _WRITABLE


def as_tensor(value: Value) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Stored):
        return constant(value)
    items, shape = value.items.tolist(), value.items.shape
    if not any(isinstance(item, Scalar) for item in value.items.flat):
        data = torch.tensor(items, dtype=value.dtype, device="cpu")
        return constant(data.reshape(shape))
    dtype = {} if value.dtype == torch.int64 else {"dtype": value.dtype}
    tensor = call(torch.tensor, items, **dtype, device=DEVICE).typed(value.dtype, shape)
    tensor.host = value
    return tensor


def as_host(value: Value) -> Host | None:
    """`value` as Python numbers, if that needs no look at a run-time tensor."""
    if isinstance(value, Tensor):
        return as_host(value.stored) if value.stored else value.host
    if isinstance(value, Host):
        return value
    if not value.foldable or value.numel > MAX_HOST_ITEMS or value.dtype.is_complex:
        return None
    items = np.empty(value.numel, dtype=object)
    items[:] = numbers_in(value)
    return Host(items.reshape(value.shape), value.dtype)


def numbers_in(stored: Stored) -> list[Any]:
    """The elements as literals that give the same bits back."""
    items = stored.read().reshape(-1).tolist()
    if stored.dtype.is_floating_point and stored.dtype != torch.float64:
        # The short form of the largest float is a little larger, which torch refuses.
        largest = torch.finfo(stored.dtype).max
        return [item if abs(item) == largest else shortest(item) for item in items]
    return items


def literal(value: Value) -> Any:
    """The number in a fixed or host value of one element; None for anything else."""
    shape = info_of(value).shape
    if shape is None or any(dim != 1 for dim in shape):
        return None
    host = as_host(value)
    return host.items.flat[0] if host else None


def as_number(value: Value) -> Any:
    _require_one_element(value)
    if (number := literal(value)) is not None:
        return number
    tensor = as_tensor(value)
    return host_call("item", tensor, dtype=_host_dtype(tensor.dtype))


def as_operand(value: Value) -> Any:
    _require_one_element(value)
    if (number := literal(value)) is not None:
        return number
    tensor = as_tensor(value)
    return tensor if tensor.rank == 0 else tensor.reshape(())


def as_numbers(value: Value) -> tuple[Any, ...] | HostList:
    if host := as_host(value):
        return tuple(host.items.flat)
    if isinstance(value, Stored):
        return tuple(numbers_in(value))
    tensor = as_tensor(value)
    if tensor.rank != 1:
        tensor = tensor.flatten()
    if tensor.dim_at(0) == 0:
        return ()
    dtype = _host_dtype(tensor.dtype)
    length = tensor.dim_at(0)
    if isinstance(length, int) and length > _MAX_LISTED_ITEMS:
        length = dims.fresh()  # lowerings do work for each item that they know of
    return host_list("tolist", tensor, length=length, dtype=dtype)


Coercion = Callable[[Value], Any]

# One number. That of a run-time tensor is fetched with `.item()`.
Int: TypeAlias = Annotated[int | Scalar, as_number]
Float: TypeAlias = Annotated[float | Scalar, as_number]
# One number for a call that also takes a tensor of rank 0, which spares the fetch.
Operand: TypeAlias = Annotated[float | Scalar | Tensor, as_operand]
# A tuple if the items are fixed or come from shapes, else the tensor's `.tolist()`.
Ints: TypeAlias = Annotated[tuple[Any, ...] | HostList, as_numbers]
Floats: TypeAlias = Annotated[tuple[Any, ...] | HostList, as_numbers]


def items_of(numbers: tuple[Any, ...] | HostList) -> tuple[Any, ...] | None:
    """The items one by one, if it is known how many there are."""
    if isinstance(numbers, tuple):
        return numbers
    length = numbers.length
    return None if length is None else tuple(map(numbers.item, range(length)))


def fixed(numbers: tuple[Any, ...] | HostList | None) -> tuple[Any, ...] | None:
    """The items, if all of them are known now."""
    if isinstance(numbers, tuple) and not any(isinstance(n, Scalar) for n in numbers):
        return numbers
    return None


def _require_one_element(value: Value) -> None:
    shape = dims.static(info_of(value).shape)
    if shape is not None and dims.product(shape) != 1:
        raise InvalidModelError(f"expected one number, but got shape {list(shape)}")


def _host_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.bool:
        return dtype
    return torch.float64 if dtype.is_floating_point else torch.int64
