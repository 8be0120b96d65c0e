"""What is known about a value when the model is converted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.reader.stored import Stored

Container = Literal["sequence", "optional", "cache"]


@dataclass(frozen=True)
class Info:
    """Every field is a proven fact, or None."""

    dtype: torch.dtype | None = None
    shape: Shape | None = None  # None is an unknown rank
    narrow: int | None = None  # the ONNX type, where `dtype` is a widened one
    # Outermost first; `dtype` and `shape` then describe the tensors inside.
    containers: tuple[Container, ...] = ()
    host: bool = False  # a Python number (shape `()`) or list, not a tensor
    value: Dim | None = None  # of a host integer
    parts: tuple[Info, ...] | None = None  # of a Python tuple
    is_module: bool = False  # a submodule, as a loop over a list of them has it
    pinned: bool = False  # gets no coarser when the model is given another dtype

    @classmethod
    def of(cls, stored: Stored) -> Info:
        return cls(stored.dtype, stored.shape, stored.narrow)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_tensor(self) -> bool:
        other = self.host or self.containers or self.is_module
        return not other and self.parts is None
