"""The arithmetic between a norm's tensors and the file's, in both directions.

They are written so that an untrained norm folds back to the file's own bits.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

EPS = 1e-5  # torch's default


def unfolded(scale: Tensor, shift: Tensor, mean: Tensor, var: Tensor) -> list[Tensor]:
    """The weight and bias of the norm that computes `x * scale + shift`."""
    scale, shift = scale.flatten().double(), shift.flatten().double()
    both = scale * (var.double() + EPS).sqrt(), shift + scale * mean.double()
    return [each.to(mean.dtype) for each in both]


def folded(norm: Mapping[str, Tensor], scale: Tensor, shift: Tensor) -> list[Tensor]:
    """What `norm` multiplies by and adds, in float64. The file has the other two."""
    weight, bias, mean, var = (
        norm[slot] for slot in ("weight", "bias", "running_mean", "running_var")
    )
    before = unfolded(scale, shift, mean, var)
    untrained = (before[0] == weight) & (before[1] == bias)
    gain = weight.double() / (var.double() + EPS).sqrt()
    return [
        torch.where(untrained, scale.flatten().double(), gain),
        torch.where(untrained, shift.flatten().double(), bias - gain * mean),
    ]
