"""Broadcasting, wherever ONNX's rule differs from torch's."""

from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Ints, literal
from onnx2fx.ir.scalars import HostList, host_list, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.runtime.broadcasting import align_at


def operands(
    a: Tensor, b: Tensor, broadcast: int = 0, axis: int | None = None
) -> tuple[Any, Any]:
    """Two operands that torch broadcasts as ONNX does; one may be a Python number.

    `broadcast` and `axis` are the attributes of opsets before 7.
    """
    if broadcast and axis is not None and literal(b) is None:
        b = aligned(b, a, axis)
    if (number := as_literal(b, beside=a)) is not None:
        return a, number
    if (number := as_literal(a, beside=b)) is not None:
        return number, b
    return a, b


def as_literal(x: Tensor, beside: Tensor) -> Any:
    """The number in `x`, if using it in place of `x` can't change the result's rank."""
    if x.rank is None or x.rank > (beside.rank or 0):
        return None
    return literal(x)


def aligned(x: Tensor, target: Tensor, axis: int) -> Tensor:
    """`x` with trailing axes of size 1, so that it starts at `axis` of `target`."""
    if x.rank is None or target.rank is None:
        return call(align_at, x, target, axis).typed(x.dtype)
    missing = target.rank - target.axis(axis) - x.rank
    if missing < 0:
        raise InvalidModelError(
            f"an operand of rank {x.rank} can't start at axis {axis}"
        )
    return x[(..., *[None] * missing)] if missing else x


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    """Unlike torch's, this broadcasts both ways: a 1 in `shape` keeps x's size."""
    if isinstance(shape, HostList) or x.shape is None:
        return _expand_at_run_time(x, shape)
    rank = max(len(shape), len(x.shape))
    wanted = (1,) * (rank - len(shape)) + shape
    present = (None,) * (rank - len(x.shape)) + x.shape
    sizes = []
    for size, dim in zip(wanted, present, strict=True):
        value = value_of(size)
        assert value is not None
        if isinstance(size, int) and isinstance(dim, int) and 1 != size != dim != 1:
            raise InvalidModelError(f"can't broadcast size {dim} to {size}")
        if dim is not None and dims.broadcast(dim, value) == dim:
            sizes.append(-1)
        elif dim is None or dims.broadcast(dim, value) == value:
            sizes.append(size)
        else:
            result = dims.broadcast_shapes([x.shape, _dims(shape)])
            return _expand_at_run_time(x, shape).typed(shape=result)
    return x if all(size == -1 for size in sizes) else x.expand(*sizes)


def _dims(sizes: tuple[Any, ...]) -> dims.Shape:
    return tuple(size if isinstance(size, int) else size.info.value for size in sizes)


def _expand_at_run_time(x: Tensor, shape: Ints) -> Tensor:
    result = x.expand(
        host_list(torch.broadcast_shapes, host_list(getattr, x, "shape"), shape)
    )
    length = shape.length if isinstance(shape, HostList) else len(shape)
    if x.shape is None or length is None:
        return result
    unknown = tuple(dims.fresh() for _ in range(length))
    return result.typed(shape=dims.broadcast_shapes([x.shape, unknown]))
