"""Reductions, and running totals."""

import math
from collections.abc import Callable
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.coerce import Int, Ints, fixed
from onnx2fx.ir.scalars import HostList
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.ops.unary import as_float
from onnx2fx.reader.model import Node
from onnx2fx.runtime import reductions


class Axes:
    """The axes that a node reduces. Calling this reduces a tensor along them."""

    def __init__(self, axes: Ints, keepdim: bool, empty_is_all: bool) -> None:
        self.axes, self.keepdim, self.empty_is_all = axes, keepdim, empty_is_all

    def __call__(self, method: str, x: Tensor, **options: Any) -> Tensor:
        known = self._known(x)
        if known == () and not self.empty_is_all and method != "norm":
            return x
        if (place := self._place(method, x)) is None:
            x_last, place = self.merged(x), {"dim": -1}
            if method in ("amax", "amin") and self._may_be_empty(x):
                neutral = _extreme(x.dtype, lowest=method == "amax")
                x_last = call(reductions.pad_if_empty, x_last, neutral).typed(x.dtype)
            return self.typed(call(method, x_last, **options, **place), x, method)
        return self.typed(call(method, x, **options, **place), x, method)

    def merged(self, x: Tensor) -> Tensor:
        """`x` with the reduced axes as one last axis."""
        options = {} if self.empty_is_all else {"empty_is_all": False}
        result = call(
            reductions.gather_axes, x, self.axes, keepdim=self.keepdim, **options
        )
        return result.typed(x.dtype)

    def typed(self, result: Tensor, x: Tensor, method: str) -> Tensor:
        promotes = method in ("sum", "prod") and not x.dtype.is_floating_point
        return result.typed(torch.int64 if promotes else x.dtype, self._shape(x))

    def _known(self, x: Tensor) -> tuple[int, ...] | None:
        axes = fixed(self.axes)
        if axes == () and self.empty_is_all:
            return None if x.rank is None else tuple(range(x.rank))
        # An axis that is named twice is reduced once.
        return axes and tuple({x.axis(axis): axis for axis in axes}.values())

    def _place(self, method: str, x: Tensor) -> dict[str, Any] | None:
        """The arguments for torch's own method; None if it can't do the job."""
        known, keep = self._known(x), {"keepdim": True} if self.keepdim else {}
        if method in ("amax", "amin") and self._may_be_empty(x):
            return None
        every = self.axes == () and self.empty_is_all
        every = every or (known is not None and len(known) == x.rank)
        if every and method != "logsumexp" and (not keep or x.rank == 0):
            return {}
        if known is None:
            axes = self.axes
            count = axes.length if isinstance(axes, HostList) else len(axes)
            return {"dim": axes, **keep} if count and method != "prod" else None
        if not known or (method == "prod" and len(known) > 1):
            return None
        return {"dim": known[0] if len(known) == 1 else known, **keep}

    def _may_be_empty(self, x: Tensor) -> bool:
        """A size that varies counts as positive, to keep the common case plain."""
        if (known := self._known(x)) is not None:
            return any(x.dim_at(axis) == 0 for axis in known)
        return self.axes != ()

    def _shape(self, x: Tensor) -> list[Any] | None:
        known = self._known(x)
        if x.shape is None:
            every = self.axes == () and self.empty_is_all
            return [] if every and not self.keepdim else None
        if known is not None:
            gone = {x.axis(axis) for axis in known}
            sizes = [(a, 1 if a in gone else size) for a, size in enumerate(x.shape)]
            return [size for a, size in sizes if self.keepdim or a not in gone]
        axes = self.axes
        count = axes.length if isinstance(axes, HostList) else len(axes)
        if self.keepdim:
            return [None] * len(x.shape)
        return None if count is None else [None] * (len(x.shape) - count)


def _extreme(dtype: torch.dtype, lowest: bool) -> float:
    if dtype.is_floating_point:
        return -math.inf if lowest else math.inf
    if dtype == torch.bool:
        return not lowest
    return torch.iinfo(dtype).min if lowest else torch.iinfo(dtype).max


def _mean(x: Tensor, along: Axes) -> Tensor:
    if x.dtype.is_floating_point:
        return along("mean", x)
    return along.typed(call(reductions.integer_mean, along.merged(x)), x, "sum")


def _summed(x: Tensor) -> Tensor:
    """`x` in a dtype whose sums don't overflow before the last step."""
    return x.to(torch.float32) if x.dtype == torch.float16 else as_float(x)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceSum": lambda x, along: along("sum", x),
    "ReduceProd": lambda x, along: along("prod", x),
    "ReduceMax": lambda x, along: along("amax", x),
    "ReduceMin": lambda x, along: along("amin", x),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, along: along("sum", x.abs()),
    "ReduceL2": lambda x, along: along("norm", as_float(x), p=2),
    "ReduceSumSquare": lambda x, along: along("sum", x.square()),
    "ReduceLogSum": lambda x, along: call(torch.log, along("sum", _summed(x))),
    "ReduceLogSumExp": lambda x, along: along("logsumexp", _summed(x)),
}


@op(*_REDUCTIONS)
def reduce(
    x: Tensor,
    axes: Ints = (),
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: Node,
) -> Tensor:
    along = Axes(axes, bool(keepdims), not noop_with_empty_axes)
    return _REDUCTIONS[node.op](x, along).to(x.dtype)


@op("ArgMax", "ArgMin")
def arg_extreme(
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
    node: Node,
) -> Tensor:
    if x.dim_at(axis) == 0:
        raise InvalidModelError(f"axis {axis} is empty")
    keep = {"keepdim": True} if keepdims else {}
    searched = x.flip(axis) if select_last_index else x
    found = call(node.op.lower(), searched, dim=axis, **keep)
    found = Axes((axis,), bool(keepdims), True).typed(found, x, "").typed(torch.int64)
    return (x.size(axis) - 1) - found if select_last_index else found


@op("CumSum", "CumProd")
def cumulative(
    x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0, node: Node
) -> Tensor:
    if isinstance(axis, int):
        x.axis(axis)
    y = x.flip(axis) if reverse else x
    if exclusive:
        y = call(reductions.shift_in, y, int(node.op == "CumProd"), dim=axis).like(x)
    # torch would widen small integers.
    keep = (
        {}
        if x.dtype.is_floating_point or x.dtype == torch.int64
        else {"dtype": x.dtype}
    )
    y = call(node.op.lower(), y, dim=axis, **keep).like(x)
    return y.flip(axis) if reverse else y


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    x.axis(axis)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return wide.logcumsumexp(dim=axis).like(wide).to(x.dtype)
