"""Ways to compare outputs. They share no code with `onnx2fx verify`, on purpose."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

Outputs = Sequence[np.ndarray]

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    measure: Callable[[Outputs, Outputs], float]  # of (got, wanted)
    limit: float = TOLERANCE
    remark: str = ""
    # The limit is loose, so `onnx2fx.verify` must also pass the printed file.
    node_by_node: bool = False


def largest_error(got: Outputs, wanted: Outputs) -> float:
    """The largest difference in any output, as a share of that output's scale."""
    if _kinds(got) != _kinds(wanted):
        return math.inf
    errors = [0.0]
    for a, b in zip(got, wanted, strict=True):
        if b.dtype.kind != "f":
            errors.append(0.0 if np.array_equal(a, b) else math.inf)
        elif b.size:
            errors.append(np.abs(a - b).max() / (np.abs(b).max() or 1))
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())


def largest_difference(got: Outputs, wanted: Outputs) -> float:
    """In any output, in that output's own units."""
    if _kinds(got) != _kinds(wanted):
        return math.inf
    errors = [np.abs(a - b).max() for a, b in zip(got, wanted, strict=True)]
    return float(np.nan_to_num(errors, nan=math.inf).max())


def error_in_any_order(got: Outputs, wanted: Outputs) -> float:
    """Pairs each row with its nearest. The outputs are columns of the same rows."""
    if _kinds(got) != _kinds(wanted):
        return math.inf
    count = wanted[0].shape[-2]
    scales = [np.abs(b).max() or 1 for b in wanted]

    def table(outputs: Outputs) -> torch.Tensor:
        parts = [x.reshape(count, -1) / s for x, s in zip(outputs, scales, strict=True)]
        return torch.from_numpy(np.hstack(parts))

    distances = torch.cdist(table(got), table(wanted), p=math.inf).nan_to_num(math.inf)
    return float(torch.cat([distances.amin(0), distances.amin(1)]).max())


def spectrogram_error(got: Outputs, wanted: Outputs) -> float:
    """The mean distance of two waveforms' log magnitudes, which ignores their phase.

    On a linear scale, a few spikes would decide it.
    """
    if _kinds(got) != _kinds(wanted):
        return math.inf
    window = torch.hann_window(1024)
    a, b = (
        torch.stft(torch.from_numpy(x[0]), 1024, window=window, return_complex=True)
        for x in (got, wanted)
    )
    ratios = (a.abs() + 1e-3) / (b.abs() + 1e-3)
    return float(ratios.log().abs().mean().nan_to_num(math.inf))


def rms_error(got: Outputs, wanted: Outputs) -> float:
    """Of the first output, as a share of its own root mean square."""
    if _kinds(got) != _kinds(wanted):
        return math.inf
    error = np.linalg.norm(got[0] - wanted[0]) / np.linalg.norm(wanted[0])
    return float(np.nan_to_num(error, nan=math.inf))


def length_error(got: Outputs, wanted: Outputs) -> float:
    return abs(got[0].size / wanted[0].size - 1)


def _kinds(outputs: Outputs) -> list[tuple[np.dtype, tuple[int, ...]]]:
    return [(x.dtype, x.shape) for x in outputs]


close = Comparison(largest_error)
rows_in_any_order = Comparison(error_in_any_order, remark="rows in any order")
