"""Pools over sliding windows and over whole images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Ints
from onnx2fx.ir.scalars import host_list
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.padding import constant_pad
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import SAME, Window, compact, settings
from onnx2fx.reader.model import Node
from onnx2fx.runtime import pooling
from onnx2fx.runtime.windows import flat_indices, sliding_windows

Pools = dict[int, Callable[..., Any]]

_MAX: Pools = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE: Pools = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}
_LP: Pools = {1: F.lp_pool1d, 2: F.lp_pool2d, 3: F.lp_pool3d}
_GLOBAL_AVERAGE: Pools = {1: F.adaptive_avg_pool1d, 2: F.adaptive_avg_pool2d}


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    node: Node,
) -> list[Tensor]:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = window.rounded_up() if ceil_mode and auto_pad not in SAME else window
    dtype, shape = x.dtype, _pooled_shape(x, window)
    # Not every device pools integers, and float32 holds all that ONNX allows here.
    x = x if dtype.is_floating_point else x.to(torch.float32)
    if any(node.outputs[1:]):
        values = _windows(window.pad(x, -math.inf), window)
        y, picks = values.max(dim=-1, keepdim=True).unpack(2)
        order = {"column_major": True} if storage_order else {}
        places = call(flat_indices, x, **order).typed(torch.int64, x.shape)
        indices = _windows(window.pad(places), window).gather(-1, picks).squeeze(-1)
        y = y.squeeze(-1).typed(x.dtype, shape)
        return [y.to(dtype), indices.typed(torch.int64, shape)]
    if window.count not in _MAX:
        y = _windows(window.pad(x, -math.inf), window).amax(dim=-1)
    else:
        options = _native_padding(window, ceil_mode)
        x = window.pad(x, -math.inf) if options is None else x
        dilation = settings(dilation=(compact(window.dilations), 1))
        y = _pool(_MAX, x, window, **(options or {}), **dilation)
    return [y.typed(x.dtype, shape).to(dtype)]


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    given = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = given.rounded_up() if ceil_mode and auto_pad not in SAME else given
    window = given if window.positions == given.positions else window
    shape = _pooled_shape(x, window)
    options = _native_padding(window, ceil_mode) if _torch_averages(x, window) else None
    if options is not None and (given.begins == given.ends or not count_include_pad):
        if any(window.begins) and not count_include_pad:
            options["count_include_pad"] = False
        return _pool(_AVERAGE, x, window, **options).typed(x.dtype, shape)
    y = _mean(window.pad(x), window)
    if window != given or (given.is_padded and not count_include_pad):
        # The share of each window that counts. What overhangs the pads never does.
        ones = call(torch.ones_like, x[:1, :1]).typed(x.dtype)
        if count_include_pad:
            extra = zip(given.ends, window.ends, strict=True)
            amounts = [(0, reach - end) for end, reach in extra]
            ones = constant_pad(
                given.pad(ones, 1.0), dict(enumerate(amounts, -window.count))
            )
        else:
            ones = window.pad(ones)
        y = y / _mean(ones, window)
    return y.typed(x.dtype, shape)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: float = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = window.rounded_up() if ceil_mode and auto_pad not in SAME else window
    shape, padded = _pooled_shape(x, window), window.pad(x)
    # Powers overflow 16 bits early; vector_norm sums them in 32.
    if window.count in _LP and not window.is_dilated and x.dtype.itemsize > 2:
        y = _pool(_LP, padded.abs() if p % 2 else padded, window, p)
    else:
        y = call(torch.linalg.vector_norm, _windows(padded, window), p, dim=-1)
    return y.typed(x.dtype, shape)


def _window(
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    """Refuses a negative SAME padding, by which only some runtimes move the windows."""
    window = Window.over(x, kernel, strides, dilations, pads, auto_pad)
    if auto_pad not in SAME:
        return window
    for size, span, step in zip(
        window.sizes, window.spans, window.strides, strict=True
    ):
        spare = (size - 1) % step if isinstance(size, int) else step - 1
        if spare - (span - 1) > (1 if auto_pad == "SAME_UPPER" else 2):
            raise UnsupportedError(
                f"{auto_pad} with a stride of {step} and a window of {span} asks for a"
                " negative padding, which the standard doesn't define; give `pads`"
            )
    return window


def _native_padding(window: Window, asks_ceil: int) -> dict[str, Any] | None:
    """The settings with which torch's own pools place exactly these windows.

    Where either mode suits the declared size, the model's own suits other sizes too.
    """
    halves = zip(window.begins, window.kernel, strict=True)
    if window.same or any(begin > size // 2 for begin, size in halves):
        return None
    even = replace(window, ends=window.begins)
    modes = [(False, even), (True, even.rounded_up())]
    if asks_ceil and max(window.strides) > 1:
        modes.reverse()
    for ceil_mode, candidate in modes:
        if candidate.positions == window.positions:
            return settings(
                padding=(compact(window.begins), 0), ceil_mode=(ceil_mode, False)
            )
    return None


def _torch_averages(x: Tensor, window: Window) -> bool:
    if window.count not in _AVERAGE or window.is_dilated:
        return False
    # avg_pool3d lacks 16-bit kernels, and refuses an input smaller than its window.
    pairs = zip(window.sizes, window.kernel, strict=True)
    roomy = not window.is_padded or all(dims.lowest(n) >= k for n, k in pairs)
    return window.count < 3 or (roomy and x.dtype.itemsize > 2)


def _mean(padded: Tensor, window: Window) -> Tensor:
    zeros = (0,) * window.count
    if _torch_averages(padded, replace(window, begins=zeros, ends=zeros, same=None)):
        return _pool(_AVERAGE, padded, window)
    return _windows(padded, window).mean(dim=-1)


def _pool(
    pools: Pools, x: Tensor, window: Window, *args: Any, **options: Any
) -> Tensor:
    kernel = compact(window.kernel)
    stride = settings(stride=(compact(window.strides), kernel))
    return call(pools[window.count], x, *args, kernel, **stride, **options)


def _windows(x: Tensor, window: Window) -> Tensor:
    return call(sliding_windows, x, window.kernel, window.strides, window.dilations)


def _pooled_shape(x: Tensor, window: Window) -> tuple[Any, ...]:
    return (x.dim_at(0), x.dim_at(1), *window.positions)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    if pool := _GLOBAL_AVERAGE.get((x.rank or 0) - 2):
        return _as_global(call(pool, x, 1), x)
    return _reduce_space("mean", x)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _reduce_space("amax", x)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _reduce_space(torch.linalg.vector_norm, x, p)


def _reduce_space(reduction: Callable[..., Any] | str, x: Tensor, *args: Any) -> Tensor:
    if x.rank is not None and x.rank < 3:
        raise InvalidModelError(f"an input of rank {x.rank} has no axis to pool")
    axes = (
        host_list(pooling.spatial_axes, x)
        if x.rank is None
        else compact(range(2, x.rank))
    )
    return _as_global(call(reduction, x, *args, dim=axes, keepdim=True), x)


def _as_global(y: Tensor, x: Tensor) -> Tensor:
    return y.typed(x.info.dtype, x.shape and (*x.shape[:2], *[1] * len(x.shape[2:])))


@op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = Window.over(x, kernel_shape, strides, pads=pads)
    if output_shape is None:
        sizes = [
            x.size(2 + i) * step
            + (window.kernel[i] - step - window.begins[i] - window.ends[i])
            for i, step in enumerate(window.strides)
        ]
        output_shape = (x.size(0), x.size(1), *sizes)
    shape = output_shape if isinstance(output_shape, tuple) else None
    y = call(pooling.max_unpool, x, indices, output_shape)
    return y.typed(x.info.dtype, shape or [None] * (window.count + 2))
