"""The arithmetic between a norm's tensors and the file's, in both directions.

They are written so that an untrained norm folds back to the file's own bits.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

EPS = 1e-5  # torch's default
SLOTS = ("weight", "bias", "running_mean", "running_var")


def unfolded(
    scale: Tensor | None,
    shift: Tensor,
    mean: Tensor | None = None,
    var: Tensor | None = None,
) -> dict[str, Tensor]:
    """The norm with these statistics that computes `x * scale + shift`."""
    dtype, shift = shift.dtype, shift.flatten()
    mean = torch.zeros_like(shift) if mean is None else mean.to(dtype)
    var = (
        torch.ones_like(shift)
        if var is None
        else var.clamp(max=torch.finfo(dtype).max).to(dtype)
    )
    gain = _gain(scale, shift)
    weight, bias = gain * (var.double() + EPS).sqrt(), shift + gain * mean
    return dict(zip(SLOTS, (weight.to(dtype), bias.to(dtype), mean, var), strict=True))


def folded(
    norm: Mapping[str, Tensor], scale: Tensor | None, shift: Tensor
) -> tuple[Tensor, Tensor]:
    """What `norm` multiplies by and adds, in float64. The file has the other two."""
    weight, bias, mean, var = (norm[slot] for slot in SLOTS)
    gain = weight.double() / (var.double() + EPS).sqrt()
    offset = bias - gain * mean
    if shift.numel() != len(bias):
        return gain, offset
    before = unfolded(scale, shift, mean, var)
    trained = (before["weight"] != weight) | (before["bias"] != bias)
    return (
        gain.where(trained, _gain(scale, shift)),
        offset.where(trained, shift.flatten().double()),
    )


def _gain(scale: Tensor | None, shift: Tensor) -> Tensor:
    return (torch.ones_like(shift) if scale is None else scale).flatten().double()
