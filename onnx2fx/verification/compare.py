"""Measures how far a value is from onnxruntime's."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from onnx2fx.verification.report import Output

NOT_FINITE = "NaN or infinity in other places"

# Values at or below this are mask fills. As the scale, they would hide any error.
_MASK_FILL = -1e4


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float

    def judge(self, name: str, got: Any, wanted: Any) -> Output:
        """Compare two tensors, sequences or absent optionals."""
        if isinstance(wanted, list) and isinstance(got, list | tuple):
            if len(got) != len(wanted):
                problem = f"{len(got)} items, expected {len(wanted)}"
                return Output(name, math.inf, False, problem)
            items = [self.judge(name, *pair) for pair in zip(got, wanted, strict=True)]
            empty = Output(name, 0.0, True)
            return max(items, key=lambda o: (not o.ok, o.error), default=empty)
        if describe(got) != describe(wanted):
            problem = f"{describe(got)}, expected {describe(wanted)}"
            return Output(name, math.inf, False, problem)
        if wanted is None or wanted.numel() == 0:
            return Output(name, 0.0, True)
        got, scale = got.detach().cpu(), scale_of(wanted)
        error = float(relative_errors(got, wanted, scale).max())
        if not is_inexact(wanted):
            return Output(name, error, torch.equal(got, wanted))
        if math.isinf(error):
            return Output(name, error, False, NOT_FINITE)
        return Output(name, error, error <= self.limit(scale))

    def limit(self, scale: Any) -> Any:
        """The largest relative error that passes."""
        return self.rtol + self.atol / scale


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def scale_of(tensor: torch.Tensor) -> float:
    """The largest magnitude, mask fills aside; 1 for a tensor of zeros."""
    values = widened(tensor).nan_to_num(0, 0, 0)
    if not values.is_complex():
        values = values.masked_fill(values <= _MASK_FILL, 0)
    return float(values.abs().max()) or 1.0


def relative_errors(
    got: torch.Tensor, wanted: torch.Tensor, scale: float | torch.Tensor
) -> torch.Tensor:
    """For each item. Equal infinities and NaNs agree; others are infinitely far off."""
    got, wanted = widened(got), widened(wanted)
    errors = (got - wanted).abs() / wanted.abs().clamp(min=scale)
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    return errors.nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex() or tensor.dtype == torch.float32:
        return tensor
    return tensor.double()


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    return "None" if value is None else f"a Python {type(value).__name__}"
