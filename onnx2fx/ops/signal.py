"""Fourier transforms, windows and mel filters. A complex number is a pair in ONNX."""

import operator
from collections.abc import Callable
from typing import Any

import onnx
import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.coerce import Float, Int
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.scalars import Scalar, compare, host_call
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.runtime import signal

_FLOAT = onnx.TensorProto.FLOAT


def _working(dtype: torch.dtype) -> torch.dtype:
    """The type to compute in: torch has few transforms in half precision."""
    return dtype if dtype == torch.float64 else torch.float32


def _numbers(x: Tensor) -> tuple[Tensor, bool]:
    """`x` without its axis of parts, and whether it is known to be real."""
    x, parts = x.to(_working(x.dtype)), x.dim_at(-1)
    if parts == 1:
        return x[..., 0], True
    if isinstance(parts, int) and parts != 2:
        raise InvalidModelError(f"a number has 1 or 2 parts, not {parts}")
    if parts == 2:
        result = call(torch.complex, x[..., 0], x[..., 1])
    else:
        result = call(signal.from_parts, x)
    return result.typed(shape=x.shape and x.shape[:-1]), False


@op("DFT", since=17)
def dft_from_first_axis(
    x: Tensor,
    length: Int | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@op("DFT", since=20)
def dft(
    x: Tensor,
    length: Int | None = None,
    axis: Int = -2,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    shape: list[Any] | None = None if x.shape is None else list(x.shape)
    if isinstance(axis, Scalar):
        dim: Any = axis % (x.rank or host_call("dim", x, low=2))
        shape = shape and [None] * len(shape)
    elif axis == -1 or x.axis(axis) + 1 == x.rank:
        raise InvalidModelError("the last axis holds the parts of each number")
    else:
        dim = -1 if x.axis(axis) + 2 == x.rank else axis + (axis < 0)
    if onesided and not inverse and x.dim_at(-1) == 2:
        raise InvalidModelError("a one-sided transform needs a real input")
    to_real = bool(onesided and inverse)
    if shape and isinstance(axis, int):
        shape[axis] = _transformed(shape[axis], length, inverse, onesided)
    if shape:
        shape[-1] = 1 if to_real else 2

    name = "i" * bool(inverse) + "r" * bool(onesided) + "fft"
    settings = {} if length is None else {"n": length}
    settings.update({} if dim == -1 else {"dim": dim})
    y = call(getattr(torch.fft, name), _numbers(x)[0], **settings)
    if name == "ifft" and x.dim_at(-1) != 2:
        y = y.resolve_conj()
    y = y.unsqueeze(-1) if to_real else call(torch.view_as_real, y)
    return y.typed(_working(x.dtype), shape).to(x.dtype)


def _transformed(size: dims.Dim, length: Any, inverse: int, onesided: int) -> Any:
    if isinstance(length, Scalar) or (onesided and not isinstance(length or size, int)):
        return None
    if length is None:
        length = dims.mul(dims.sub(size, 1), 2) if onesided and inverse else size
    return length // 2 + 1 if onesided and not inverse else length


@op("STFT", since=17)
def stft(
    x: Tensor,
    step: Int,
    window: Tensor | None = None,
    length: Int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    dtype, working = x.dtype, _working(x.dtype)
    if x.rank == 2:  # PyTorch exports a real signal so, and onnxruntime accepts it
        samples, real = x.to(working), True
    elif x.rank is None:
        batch, count = x.size(0), x.size(1)
        samples, real = _numbers(x.reshape(batch, count, -1))
    else:
        samples, real = _numbers(x)
    if length is None:
        length = samples.size(1) if window is None else window.size(0)
    if window is not None:
        spectrum = call(
            torch.stft,
            samples,
            n_fft=length,
            hop_length=step,
            window=window.to(working),
            center=False,
            **({} if onesided and real else {"onesided": False}),
            return_complex=True,
        ).transpose(1, 2)
    else:
        transform = torch.fft.rfft if onesided and real else torch.fft.fft
        pieces = samples.unfold(1, length, step).typed(samples.info.dtype)
        spectrum = call(transform, pieces)
    bins = length // 2 + 1 if onesided else length
    if onesided and not real:
        spectrum = spectrum[..., :bins]
    total, frames = samples.dim_at(1), None
    if isinstance(total, int) and isinstance(length, int) and isinstance(step, int):
        if not 0 < length <= total or step < 1:
            raise InvalidModelError(f"can't take frames of {length} every {step}")
        frames = (total - length) // step + 1
    shape = [samples.dim_at(0), frames, bins if isinstance(bins, int) else None, 2]
    return call(torch.view_as_real, spectrum).typed(working, shape).to(dtype)


_WINDOWS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "HannWindow": (torch.hann_window, (0.5, 0.5)),
    "HammingWindow": (torch.hamming_window, (0.54, 0.46)),
    "BlackmanWindow": (torch.blackman_window, (0.42, 0.5, 0.08)),
}


@op(*_WINDOWS, since=17)
def window(
    size: Int,
    *,
    periodic: int = 1,
    output_datatype: int = _FLOAT,
    alpha: float | None = None,
    beta: float | None = None,
    node: Node,
) -> Tensor:
    dtype = torch_dtype(output_datatype)
    function, weights = _WINDOWS[node.op]
    settings: dict[str, Any] = {} if periodic else {"periodic": False}
    options = {"dtype": _working(dtype), "device": DEVICE}
    coefficients = {}
    if node.op == "HammingWindow":
        usual = weights if node.opset >= 29 else (25 / 46, 21 / 46)
        given = {"alpha": alpha, "beta": beta}.items()
        chosen = {
            n: u if v is None else v for (n, v), u in zip(given, usual, strict=True)
        }
        if tuple(chosen.values()) != weights:
            # torch takes the coefficients only after an explicit `periodic`.
            coefficients = {"periodic": bool(periodic), **chosen}
            weights = tuple(chosen.values())
    # A window of one sample is 1 in torch, but the formula's value in ONNX.
    if compare(operator.gt, size, 1) is True:
        result = call(function, size, **{**settings, **coefficients}, **options)
    else:
        result = call(signal.cosine_window, size, weights, **settings, **options)
    return result.typed(_working(dtype), [size]).to(dtype)


@op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Int,
    length: Int,
    sample_rate: Int,
    low: Float,
    high: Float,
    *,
    output_datatype: int = _FLOAT,
) -> Tensor:
    dtype = torch_dtype(output_datatype)
    arguments = bands, length, sample_rate, low, high
    result = call(signal.mel_filters, *arguments, dtype=_working(dtype), device=DEVICE)
    bins = length // 2 + 1 if isinstance(length, int) else None
    return result.typed(_working(dtype), [bins, bands]).to(dtype)
