"""Facts about the inputs that the graph relies on, and that torch wouldn't check.

`input` and `other` are positions among the model's inputs. `holds` is written so that
it takes FX proxies as well as tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Sizes:
    input: int
    shape: tuple[int | None, ...]  # None where any size will do
    any_rank: bool  # the input is reshaped first, so one of another rank may be right

    def holds(self, inputs: Sequence[Any]) -> Any:
        x, result = inputs[self.input], True
        for axis, size in enumerate(self.shape):
            if size is not None:
                result = (x.shape[axis : axis + 1] == (size,)) & result
        return (x.ndim != len(self.shape)) | result if self.any_rank else result


@dataclass(frozen=True)
class Product:
    """Of sizes that a reshape merges. An input of another rank may be right too."""

    input: int
    rank: int
    start: int
    stop: int
    total: int

    def holds(self, inputs: Sequence[Any]) -> Any:
        x = inputs[self.input]
        total = x.shape[self.start : self.stop].numel()
        return (x.ndim != self.rank) | (total == self.total)


@dataclass(frozen=True)
class Between:
    """Such as all the sizes that strides round to one feature map."""

    input: int
    axis: int
    low: int
    high: int

    def holds(self, inputs: Sequence[Any]) -> Any:
        size = inputs[self.input].shape[self.axis]
        return (size >= self.low) & (size <= self.high)


@dataclass(frozen=True)
class Remainder:
    """Padding that was worked out for one size suits each that strides divide alike."""

    input: int
    axes: tuple[int, ...]
    divisor: int
    remainder: int

    def holds(self, inputs: Sequence[Any]) -> Any:
        x, result = inputs[self.input], True
        for axis in self.axes:
            result = (x.shape[axis] % self.divisor == self.remainder) & result
        return result


@dataclass(frozen=True)
class Rank:
    input: int
    rank: int  # 0 asks only for one element

    def holds(self, inputs: Sequence[Any]) -> Any:
        x = inputs[self.input]
        return x.ndim == self.rank if self.rank else x.numel() == 1


@dataclass(frozen=True)
class SameSize:
    input: int
    axis: int
    other: int
    other_axis: int

    def holds(self, inputs: Sequence[Any]) -> Any:
        size = inputs[self.input].shape[self.axis]
        return size == inputs[self.other].shape[self.other_axis]


@dataclass(frozen=True)
class Dtype:
    input: int
    dtype: torch.dtype
    wanted: bool = True  # if not, every other dtype will do

    def holds(self, inputs: Sequence[Any]) -> Any:
        dtype = inputs[self.input].dtype
        return dtype == self.dtype if self.wanted else dtype != self.dtype


Requirement = Sizes | Product | Between | Remainder | Rank | SameSize | Dtype


def demand(required: Requirement, names: Sequence[str]) -> str:
    """What an error says. `names` are those of the model's inputs."""
    x = names[required.input]
    match required:
        case Sizes(_, shape):
            sizes = ", ".join("*" if size is None else str(size) for size in shape)
            return f"{x} must have shape [{sizes}]"
        case Product(_, rank, start, stop, total):
            span = f"{start or ''}:{stop if stop < rank else ''}"
            return f"{x}.shape[{span}] must multiply to {total}"
        case Between(_, axis, low, high):
            sizes = f"{low} to {high}" if low else f"at most {high}"
            return f"{x}.shape[{axis}] must be {sizes}"
        case Remainder(_, axes, divisor, remainder):
            size = f"a multiple of {divisor}" + (
                f", plus {remainder}" if remainder else ""
            )
            listed = " and ".join(f"{x}.shape[{axis}]" for axis in axes)
            return f"{listed} must be {size}"
        case Rank(_, 0):
            return f"{x} must be one number"
        case Rank(_, rank):
            return f"{x} must have {rank} {'axis' if rank == 1 else 'axes'}"
        case SameSize(_, axis, other, other_axis):
            return f"{x}.shape[{axis}] must be {names[other]}.shape[{other_axis}]"
        case Dtype(_, dtype, True):
            return f"{x} must be {str(dtype).removeprefix('torch.')}"
        case Dtype(_, dtype):
            return f"{x} must be a float tensor: {dtype} would wrap around"
