"""Measures how far a result is from the right one, and whether that is too far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

NOT_FINITE = "NaN or infinity in other places"

# Values at or below this are mask fills. As the scale, they would hide any error.
_MASK_FILL = -1e4
_FEWEST = 16  # items to take a scale from; fewer can all be small by chance
_NOISE_MARGIN = 4  # a few runs show only about how large the noise can get
# Functions such as the sigmoid are this exact at best, however small their result.
ABSOLUTE_ROUNDING = 5e-7


@dataclass(frozen=True)
class Difference:
    error: float  # the largest one, as a share of the scale
    ok: bool
    problem: str | None = None  # why `error` is infinite, such as a wrong shape
    part: str | None = None  # the item that fails, if only its own scale shows it


@dataclass(frozen=True)
class Tolerance:
    """An error may be `rtol` times the scale, plus `atol`, plus measured noise."""

    rtol: float
    atol: float = 0.0
    by_part: bool = False  # the scale is each item's own; see `own_scales`
    noise_limit: float = 0.0  # the share of the whole scale that noise may add
    floor: float = 0.0  # the share of the whole scale that every part is allowed

    def compare(
        self, got: Any, wanted: Any, noise: Sequence[torch.Tensor] = ()
    ) -> Difference:
        """Compare tensors, sequences or absent optionals. `noise` is from `gaps`."""
        if isinstance(wanted, list) and isinstance(got, list | tuple):
            if len(got) != len(wanted):
                problem = f"{len(got)} items, expected {len(wanted)}"
                return Difference(math.inf, False, problem)
            items = [
                self.compare(*pair, noise[index : index + 1])
                for index, pair in enumerate(zip(got, wanted, strict=True))
            ]
            empty = Difference(0.0, True)
            return max(items, key=lambda d: (not d.ok, d.error), default=empty)
        if describe(got) != describe(wanted):
            problem = f"{describe(got)}, expected {describe(wanted)}"
            return Difference(math.inf, False, problem)
        if wanted is None or wanted.numel() == 0:
            return Difference(0.0, True)
        got, scale = got.detach().cpu(), scale_of(wanted)
        errors = relative_errors(got, wanted, scale)
        error = float(errors.max())
        if not is_inexact(wanted):
            return Difference(error, torch.equal(got, wanted))
        if math.isinf(error):
            return Difference(error, False, NOT_FINITE)
        if not self.by_part or error <= self.floor:
            return Difference(error, error <= self.limit(scale))
        excess = errors - self._limits(wanted, scale, noise)
        if excess.max() <= 0:
            return Difference(error, True)
        if error > self.limit(scale):
            return Difference(error, False)
        at = torch.unravel_index(excess.argmax(), excess.shape)
        pair = (each[at].item() for each in (got, wanted))
        part = "item {} is {:.6g}, not {:.6g}".format(list(map(int, at)), *pair)
        return Difference(error, False, part=part)

    def limit(self, scale: Any) -> Any:
        """The largest error that passes, as a share of the whole scale."""
        return self.rtol + self.atol / scale

    def _limits(
        self, wanted: torch.Tensor, scale: float, noise: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        own = own_scales(wanted)
        limits = (self.rtol * own + self.atol) / scale + self.floor
        if not noise or not self.noise_limit or noise[0].shape != wanted.shape:
            return limits
        most = max(self.noise_limit * scale, ABSOLUTE_ROUNDING)
        measured = _NOISE_MARGIN * _largest_in_part(noise[0], own)
        return limits + measured.clamp(max=most) / scale


def own_scales(tensor: torch.Tensor) -> torch.Tensor:
    """For each item, the smallest scale of any row, column or channel that holds it.

    So scores are measured against scores, although boxes lie beside them. Mask fills
    and slices of zeros have no scale of their own, and take the whole tensor's.
    """
    sizes, whole = _magnitudes(tensor), scale_of(tensor)
    scales = torch.full_like(sizes, whole)
    for axis, count in enumerate(sizes.shape):
        if count == 1:
            continue
        largest = sizes.movedim(axis, 0).reshape(count, -1).amax(dim=1)
        if count > _FEWEST:  # thin slices share a scale with their neighbours
            reach = _FEWEST * count // sizes.numel() // 2
            largest = F.max_pool1d(largest[None], 2 * reach + 1, 1, reach)[0]
        largest = largest.masked_fill(largest == 0, whole)
        scales = scales.minimum(largest.reshape(-1, *[1] * (sizes.ndim - axis - 1)))
    return scales.masked_fill(_is_fill(tensor), whole)


def _largest_in_part(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """For each item, the largest value among items of its scale or a smaller one."""
    decades = scales.log10().floor().long().flatten()
    parts = decades - decades.min()
    largest = values.new_zeros(int(parts.max()) + 1)
    largest.scatter_reduce_(0, parts, values.flatten(), "amax")
    return largest.cummax(dim=0).values[parts].reshape(scales.shape)


def gaps(a: Any, b: Any) -> list[torch.Tensor]:
    """The distance of each item, for each tensor in two results of one model.

    Empty if their shapes differ. Infinities, NaNs and mask fills are left out.
    """
    if describe(a) != describe(b) or b is None:
        return []
    if isinstance(b, list | tuple):
        items = [gaps(*pair) for pair in zip(a, b, strict=True)]
        return [item[0] for item in items] if all(items) else []
    distance = (widened(a.cpu()) - widened(b.cpu())).abs().nan_to_num(0, 0)
    return [distance.masked_fill(_is_fill(b.cpu()), 0)]


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def scale_of(tensor: torch.Tensor) -> float:
    """The largest magnitude, mask fills aside; 1 for a tensor of zeros."""
    return float(_magnitudes(tensor).max()) or 1.0


def _magnitudes(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor).abs().nan_to_num(0, 0).masked_fill(_is_fill(tensor), 0)


def _is_fill(tensor: torch.Tensor) -> torch.Tensor:
    return widened(tensor).real <= _MASK_FILL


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
