"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.scalars import lowest, maximum, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.padding import constant_pad
from onnx2fx.ops.registry import op
from onnx2fx.ops.slicing import index
from onnx2fx.ops.windows import SAME, Window, compact, per_axis, settings
from onnx2fx.runtime.convolution import conv_nd, conv_transpose_nd

_CONV = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_CONV_TRANSPOSE = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


@op("Conv", fold=False)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    kernel = _kernel(x, w, kernel_shape, len(strides or dilations) or len(pads) // 2)
    if kernel is None:
        return _of_unknown_rank(x, w, b, group, auto_pad not in SAME, transposed=False)
    window = Window.over(x, kernel, strides, dilations, pads, auto_pad)
    _check_channels(x, w.dim_at(1), group)
    shape = (x.dim_at(0), w.dim_at(0), *window.positions)
    if window.count not in _CONV:
        y = call(conv_nd, window.pad(x), w, window.strides, window.dilations, group)
        return _add_bias(y.typed(x.info.dtype, shape), b, window.count)
    symmetric = not window.same and window.begins == window.ends
    options = settings(
        stride=(compact(window.strides), 1),
        padding=(compact(window.begins) if symmetric else 0, 0),
        dilation=(compact(window.dilations), 1),
        groups=(group, 1),
    )
    operands = (x if symmetric else window.pad(x), w, *([] if b is None else [b]))
    return call(_CONV[window.count], *operands, **options).typed(x.info.dtype, shape)


@op("ConvTranspose", fold=False)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    count = len(strides or dilations or output_padding) or len(pads) // 2
    kernel = _kernel(x, w, kernel_shape, count)
    if kernel is None:
        bare = auto_pad not in SAME and not output_shape
        return _of_unknown_rank(x, w, b, group, bare, transposed=True)
    window = Window.over(x, kernel, strides, dilations, pads, auto_pad)
    _check_channels(x, w.dim_at(0), 1)
    extras = per_axis("output_padding", output_padding, window.count, least=0)
    if len(output_shape) not in (0, window.count, window.count + 2):
        raise InvalidModelError(f"output_shape must have {window.count} sizes")
    wanted = output_shape[-window.count :]
    trims = [
        _trim(x, window, axis, extras[axis], wanted[axis] if wanted else None, auto_pad)
        for axis in range(window.count)
    ]
    y = _transposed(x, w, b, window, group, trims)
    return y.typed(shape=(*(y.shape or ())[:2], *wanted)) if wanted else y


def _trim(
    x: Tensor, window: Window, axis: int, extra: int, size: int | None, auto_pad: str
) -> tuple[Any, Any]:
    """How much to cut from each end of the full result; a negative amount adds."""
    span, step = window.spans[axis], window.strides[axis]
    if size is not None:
        total = (x.size(2 + axis) - 1) * step + (span + extra - size)
    elif auto_pad in SAME:
        # As in onnxruntime and shape inference, a short kernel gives a short result.
        total = maximum(span + extra - step, 0)
    else:
        return window.begins[axis], window.ends[axis] - extra
    begin = maximum(total if auto_pad == "SAME_UPPER" else total + 1, 0) // 2
    return begin, total - begin - extra


def _transposed(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    window: Window,
    group: int,
    trims: Sequence[tuple[Any, Any]],
) -> Tensor:
    """Torch cuts both ends alike, and gives back less than a stride at the far one."""
    inner = w.dim_at(1)
    leading = (x.dim_at(0), None if inner is None else dims.mul(inner, group))
    native = window.count in _CONV_TRANSPOSE and all(
        isinstance(begin, int) and isinstance(end, int) and end > -step
        for (begin, end), step in zip(trims, window.strides, strict=True)
    )
    inside = [(0, 0)] * window.count
    if native:
        inside = [
            (min(begin, end + step - 1), min(begin, end))
            for (begin, end), step in zip(trims, window.strides, strict=True)
        ]
    if window.count in _CONV_TRANSPOSE:
        options = settings(
            stride=(compact(window.strides), 1),
            padding=(compact([begin for begin, _ in inside]), 0),
            output_padding=(compact([begin - end for begin, end in inside]), 0),
            groups=(group, 1),
            dilation=(compact(window.dilations), 1),
        )
        bias = [b] if native and b is not None else []
        y = call(_CONV_TRANSPOSE[window.count], x, w, *bias, **options)
    else:
        y = call(conv_transpose_nd, x, w, window.strides, window.dilations, group)
    y.typed(x.info.dtype, (*leading, *_transposed_sizes(window, inside)))
    rest = {
        axis: (done[0] - trim[0], done[1] - trim[1])
        for axis, (trim, done) in enumerate(zip(trims, inside, strict=True), 2)
    }
    if native:
        y = index(y, {a: slice(-p or None, q or None) for a, (p, q) in rest.items()})
    else:
        y = _add_bias(constant_pad(y, rest), b, window.count)
    return y.typed(shape=(*leading, *_transposed_sizes(window, trims)))


def _transposed_sizes(window: Window, trims: Sequence[tuple[Any, Any]]) -> list[Any]:
    sizes: list[Any] = []
    for axis, (span, (begin, end)) in enumerate(zip(window.spans, trims, strict=True)):
        step = window.strides[axis]
        more = value_of(span - step - begin - end)
        assert more is not None
        size = dims.add(dims.mul(window.sizes[axis], step), more)
        if isinstance(size, int) and size < 0:
            raise InvalidModelError("the pads are longer than the result")
        sizes.append(size if dims.lowest(size) >= 0 else dims.opaque("size", size))
    return sizes


def _kernel(
    x: Tensor, w: Tensor, declared: Sequence[int], count: int
) -> Sequence[Any] | None:
    """The kernel's sizes; None if nothing tells how many there are."""
    actual = dims.static(w.shape and w.shape[2:])
    if declared and actual is not None and tuple(declared) != actual:
        raise InvalidModelError(
            f"kernel_shape is {list(declared)}, but the weight's is {list(actual)}"
        )
    rank = w.rank or x.rank or (count and count + 2)
    return declared or ([w.size(axis) for axis in range(2, rank)] if rank else None)


def _check_channels(x: Tensor, each: dims.Dim | None, group: int) -> None:
    have = x.dim_at(1)
    if isinstance(have, int) and isinstance(each, int) and have != each * group:
        raise InvalidModelError(
            f"the input has {have} channels, but the weight takes {each * group}"
        )


def _of_unknown_rank(
    x: Tensor, w: Tensor, b: Tensor | None, group: int, bare: bool, transposed: bool
) -> Tensor:
    if not bare:
        raise UnsupportedError("automatic padding needs a known rank or a kernel_shape")
    y = call(torch.convolution, x, w, b, [1], [0], [1], transposed, [0], group)
    return y.typed(x.info.dtype)


def _add_bias(y: Tensor, b: Tensor | None, count: int) -> Tensor:
    return y if b is None else (y + b.reshape(-1, *[1] * count)).like(y)


@op("CausalConvWithState", since=27, fold=False)
def conv_with_state(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    may_be_empty = lowest(x.size(2)) < 1
    return causal_conv(x, w, b, past, activation, dilation, may_be_empty)


def causal_conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None,
    past: Tensor | None,
    activation: str,
    dilation: int,
    may_be_empty: bool,
) -> tuple[Tensor, Tensor]:
    """A depthwise convolution that goes on from `past`, and its next state."""
    if activation not in ("none", "silu", "swish"):
        raise InvalidModelError(f"activation can't be {activation!r}")
    per_axis("dilation", (dilation,), 1, least=1)
    history = (w.size(2) - 1) * dilation
    if past is None:
        whole = constant_pad(x, {-1: (history, 0)})
    else:
        whole = call(torch.cat, [past, x], dim=2)
    start = -history if lowest(history) > 0 else x.size(2)
    state = whole[..., start:].typed(x.dtype, (x.dim_at(0), x.dim_at(1), history))
    # Torch refuses to convolve an empty chunk, so give it one sample to throw away.
    whole = constant_pad(whole, {-1: (0, int(may_be_empty))})
    options = settings(dilation=(dilation, 1), groups=(w.size(0), 1))
    y = call(F.conv1d, whole, w, *([] if b is None else [b]), **options)
    y = (y[..., :-1] if may_be_empty else y).like(x)
    return y if activation == "none" else call(F.silu, y), state
