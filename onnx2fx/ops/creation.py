"""Operators that make a tensor from a shape, a range or a pattern."""

import math
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import (
    Float,
    Int,
    Ints,
    as_host,
    as_number,
    as_tensor,
    fixed,
    numbers_in,
)
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.scalars import (
    HostList,
    Scalar,
    host_call,
    maximum,
    minimum,
    value_of,
)
from onnx2fx.ir.values import Host, Tensor, Value, call, info_of
from onnx2fx.ops import microsoft
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import creation


@op("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Stored | None = None) -> Tensor:
    if value is None:
        return filled(shape, 0.0, torch.float32)
    if value.numel != 1:
        raise InvalidModelError(f"the value has {value.numel} elements, not 1")
    return filled(shape, numbers_in(value)[0], value.dtype).typed(narrow=value.narrow)


def filled(shape: Any, number: Any, dtype: torch.dtype) -> Tensor:
    """A tensor of one number. `shape` is a tuple of sizes, or a `HostList`."""
    if min(fixed(shape) or (0,)) < 0:
        raise InvalidModelError(f"the shape {list(shape)} has a negative size")
    listed = isinstance(shape, HostList)
    sizes = [shape] if listed or not shape else shape
    if number in (0, 1) and math.copysign(1, number) > 0:
        function = torch.ones if number else torch.zeros
        result = call(function, *sizes, dtype=dtype, device=DEVICE)
    else:
        result = call(torch.full, shape, number, dtype=dtype, device=DEVICE)
    if listed and shape.length is not None:
        return result.typed(dtype, [None] * shape.length)
    return result.typed(dtype)


@op("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Tensor:
    dtype = info_of(start).dtype or info_of(limit).dtype or torch.int64
    first, stop, step = (_exact_number(value) for value in (start, limit, delta))
    if not isinstance(step, Scalar) and step == 0:
        raise InvalidModelError("delta is 0")
    whole = all(value_of(number) is not None for number in (first, stop, step))
    if whole and isinstance(step, int):
        return _whole_range(first, stop, step, dtype)
    result = call(creation.stepped_range, first, stop, step, dtype, DEVICE)
    if fixed((first, stop, step)) is None:
        return result.typed(dtype, [None])
    return result.typed(dtype, [max(math.ceil((stop - first) / step), 0)])


def _exact_number(value: Value) -> Any:
    """A float with all its digits, since they decide the length; if whole, an int."""
    number = as_number(value)
    is_quotient = isinstance(value, Host) and value_of(number) is None
    if is_quotient and isinstance(number, Scalar):  # a double, which must be rounded
        return host_call("item", as_tensor(value), dtype=torch.float64)
    if not isinstance(number, float):
        return number
    number = torch.tensor(number, dtype=info_of(value).dtype, device="cpu").item()
    return int(number) if number % 1 == 0 and abs(number) < 2**53 else number


def _whole_range(start: Any, stop: Any, step: int, dtype: torch.dtype) -> Tensor:
    # torch refuses a step that leads away from the end, where ONNX gives nothing.
    stop = maximum(stop, start) if step > 0 else minimum(stop, start)
    bounds = (
        [start, stop, step] if step != 1 else [start, stop] if start != 0 else [stop]
    )
    # In half precision, torch would round each term before it adds them.
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    options = {} if wide == torch.int64 else {"dtype": wide}
    first, last = value_of(start), value_of(stop)
    assert first is not None and last is not None
    span = dims.sub(last, first) if step > 0 else dims.sub(first, last)
    count = dims.floordiv(dims.add(span, abs(step) - 1), abs(step))
    result = call(torch.arange, *bounds, **options, device=DEVICE)
    return result.typed(wide, [count]).to(dtype)


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank not in (2, None):
        raise InvalidModelError(f"the input has rank {x.rank}, not 2")
    wanted = x.dtype if dtype is None else torch_dtype(dtype)
    if k == 0 and wanted.is_signed:
        result = call(torch.eye, x.size(0), x.size(1), dtype=wanted, device=DEVICE)
    else:
        result = call(creation.eye_like, x, k, wanted)
    return result.typed(wanted, x.shape or [None, None])


@op("OneHot")
def one_hot(indices: Tensor, depth: Float, values: Tensor, *, axis: int = -1) -> Tensor:
    if value_of(depth) is None:
        depth = (
            host_call(int, depth, low=0) if isinstance(depth, Scalar) else int(depth)
        )
    indices = indices.to(torch.int64)
    shape: list[Any] | None = None
    if indices.shape is not None:
        shape, rank = list(indices.shape), len(indices.shape) + 1
        if not -rank <= axis < rank:
            raise InvalidModelError(f"axis {axis} is out of range for rank {rank}")
        shape.insert(axis % rank, depth)
    mask = call(creation.one_hot_mask, indices, depth, dim=axis)
    mask = mask.typed(torch.bool, shape)
    host = as_host(values)
    if host and fixed(tuple(host.items.flat)) == (0, 1):
        return mask.to(values.dtype)
    return call(torch.where, mask, values[1], values[0])


@op("Trilu")
@op("Trilu", domain=microsoft.DOMAIN)
def trilu(x: Tensor, k: Int = 0, *, upper: int = 1) -> Tensor:
    triangle = x.triu if upper else x.tril
    return triangle() if k == 0 else triangle(k)
