import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def from_parts(x: Tensor) -> Tensor:
    """The real or complex numbers whose one or two parts lie along the last axis."""
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def detach_empty_bins(spectrum: Tensor) -> Tensor:
    """Stop the gradient where the real part is 0: that of the phase would be NaN."""
    return torch.where(spectrum[..., :1] == 0, spectrum.detach(), spectrum)


def cosine_window(
    size: int, weights: Sequence[float], periodic: bool = True, **options: Any
) -> Tensor:
    """A sum of cosines with alternating signs, such as a Hann or Hamming window."""
    angles = torch.arange(size, **options) * math.tau / (size if periodic else size - 1)
    terms = [(-1) ** k * w * torch.cos(k * angles) for k, w in enumerate(weights)]
    return torch.stack(terms).sum(0)


def mel_filters(
    bands: int, n_fft: int, sample_rate: int, low: float, high: float, **options: Any
) -> Tensor:
    """Triangular filters as [frequency, band], with corners at whole frequency bins."""
    first, last = (2595 * math.log10(1 + hertz / 700) for hertz in (low, high))
    mels = [first + (last - first) / (bands + 2) * i for i in range(bands + 2)]
    hertz = [700 * (10 ** (mel / 2595) - 1) for mel in mels]
    bins = [math.floor((n_fft + 1) * each / sample_rate) for each in hertz]
    corners = torch.tensor(bins, **options)
    start, peak, end = corners[:-2], corners[1:-1], corners[2:]
    offset = torch.arange(n_fft // 2 + 1, **options)[:, None] - peak
    width = torch.where(offset < 0, peak - start, end - peak).clamp(min=1)
    return ((width - offset.abs()) / width).clamp(min=0)
