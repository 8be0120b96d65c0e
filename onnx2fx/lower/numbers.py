"""Tells the numbers that a person or a formula wrote from those that training left.

The lists are short, and shorter for half precision, so that chance seldom meets them.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import torch

_MEANS = (0.485, 0.456, 0.406), (0.48145466, 0.4578275, 0.40821073)  # ImageNet, CLIP
_DEVIATIONS = (0.229, 0.224, 0.225), (0.26862954, 0.26130258, 0.27577711)
_CAFFE_MEANS = 103.939, 116.779, 123.68, 102.9801, 115.9465, 122.7717
_GELU = 0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702
_SELU = 1.6732632423543772, 1.0507009873554805, 1.7580993408473766
_LATENT_SCALES = 0.18215, 0.13025
_CUT_SHORT = 1e-5  # people type 1.41421
_ROUNDING = 2e-7  # of a step or two in float32
_DIGITS = {torch.float32: 4, torch.float16: 2, torch.bfloat16: 1}
_LEAST, _MOST = 1e-6, 1e4  # beyond these lie only an eps and a mask's fill


def precision(values: torch.Tensor) -> torch.dtype:
    """The narrowest type that holds `values`, which may have been widened since."""
    if values.dtype in (torch.float16, torch.bfloat16):
        return values.dtype
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(values.to(dtype).to(values.dtype), values):
            return dtype
    return torch.float32


def is_famous(values: torch.Tensor) -> bool:
    """Whether all are constants such as pi, 1/sqrt(32) or ImageNet's statistics."""
    if values.dtype.itemsize > 2:
        return bool(_among(values, _famous(), _CUT_SHORT).all())
    known = _famous() if values.numel() > 2 else _commonest()
    return bool(_among(values, known, values.dtype).all())


def is_attention_scale(value: torch.Tensor) -> bool:
    """Whether it is the square root or fourth root of a head's size, or the inverse."""
    is_half = value.dtype.itemsize == 2
    tolerance = value.dtype if is_half else _CUT_SHORT
    sizes = range(4, 257, 4) if is_half else range(2, 513)
    roots = (size**power for size in sizes for power in (0.5, 0.25))
    return bool(_among(value, _with_inverses(roots), tolerance).all())


def is_round(values: torch.Tensor) -> bool:
    """Whether each has few digits, or is a simple fraction, root or multiple of pi."""
    sizes = values.double().abs().flatten()
    found = (sizes <= _LEAST) | ~(sizes < _MOST) | (sizes * 8 % 1 == 0)
    for dtype in {precision(values), torch.promote_types(values.dtype, torch.float16)}:
        dtype = dtype if dtype in _DIGITS else torch.float32
        unit = 10 ** (sizes.log10().floor() + 1 - _DIGITS[dtype])
        found |= ((sizes / unit).round() * unit).to(dtype) == sizes.to(dtype)
        if dtype == torch.float32:
            found |= _among(values, _derived(), _ROUNDING)
        else:
            found |= _among(values, _commonest(), dtype)
    return bool(found.all())


def _among(
    values: torch.Tensor, known: np.ndarray, tolerance: float | torch.dtype
) -> torch.Tensor:
    """Which are in the sorted list, but for sign, a relative error or rounding."""
    sizes = values.double().abs().flatten()
    after = np.searchsorted(known, sizes.numpy()).clip(1, len(known) - 1)
    nearest = torch.from_numpy(np.stack([known[after - 1], known[after]]))
    if isinstance(tolerance, torch.dtype):
        return (nearest.to(tolerance) == sizes.to(tolerance)).any(0)
    return ((nearest - sizes).abs() <= tolerance * nearest).any(0)


def _with_inverses(numbers: Iterable[float]) -> np.ndarray:
    listed = np.fromiter(numbers, float)
    return np.unique([listed, 1 / listed])


def _image_statistics() -> Iterator[float]:
    yield from _CAFFE_MEANS
    for means, deviations in zip(_MEANS, _DEVIATIONS, strict=True):
        for mean, deviation in zip(means, deviations, strict=True):
            yield from (mean, deviation, mean / deviation, mean * 255, deviation * 255)


@cache
def _commonest() -> np.ndarray:
    numbers = [*_GELU, math.sqrt(0.5), math.sqrt(2), math.sqrt(2 / math.pi), math.pi]
    return np.unique([*numbers, 2 * math.pi, 1 / 3, 1 / 6, 1 / 127.5, 1 / 255])


@cache
def _famous() -> np.ndarray:
    pi = math.pi
    heads = [2, 3, *range(8, 129, 8), 160, 192, 256, 384, 512, 768, 1024]
    roots = [size**power for size in heads for power in (0.5, 0.25)]
    return _with_inverses(
        [
            *(pi, 2 * pi, pi / 2, pi / 180, math.sqrt(pi / 2), math.sqrt(2 * pi)),
            *(math.sqrt(pi) / 2, math.e, math.log(2), math.log(10), math.log(10000)),
            *(root for root in roots if root % 1),
            *(*_GELU, *_SELU, *_LATENT_SCALES, *_image_statistics(), 127.5, 255),
        ]
    )


@cache
def _derived() -> np.ndarray:
    counts = [*range(1, 1025), *range(1024, 16385, 64)]
    fractions = {a / b for a in range(1, 21) for b in range(1, 21)}
    units = math.pi, math.log(2), math.log(10), math.sqrt(2)
    return _with_inverses(
        [
            *counts,
            *(2**bits - less for bits in range(10, 33) for less in (0, 1)),
            *(count**0.5 for count in counts),
            *(count**0.25 for count in range(1, 129)),
            *(count / math.log(10000) for count in range(1, 513)),
            *(math.log(count) for count in (*range(2, 33), 62.5, 100, 1000)),
            *(a / 100 for a in range(1, 100)),
            *fractions,
            *(
                unit * a / b
                for unit in units
                for a in range(1, 21)
                for b in range(1, 5)
            ),
            *_famous(),
        ]
    )
