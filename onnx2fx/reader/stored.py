"""Tensors that a model stores, as recipes that are read only when needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from onnx2fx.errors import InvalidModelError


@dataclass(frozen=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int

    def read(self) -> torch.Tensor:
        data = torch.empty(self.length, dtype=torch.uint8, device="cpu")
        self.read_into(data)
        return data

    def read_into(self, data: torch.Tensor) -> None:
        for _ in self.chunks(iter([data.numpy().data])):
            pass

    def chunks(self, buffers: Iterator[memoryview]) -> Iterator[memoryview]:
        """The bytes in order, each piece in the next of `buffers`."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                left = self.length
                while left:
                    piece = next(buffers)[:left]
                    left -= len(piece)
                    if file.readinto(piece) != len(piece):
                        raise OSError(0, "it has become shorter")
                    yield piece
        except OSError as error:
            raise InvalidModelError(
                f"can't read {self.path} any more ({error.strerror}); "
                "retry when nothing is changing it"
            ) from error


@dataclass(eq=False)
class Stored:
    """An initializer, a Constant node's value, or something computed from those."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]
    narrow: int | None = None  # the ONNX type, where `dtype` is a widened one
    extent: Extent | None = None  # set where these bytes are exactly the tensor
    initializer: bool = False
    learned: bool = False
    is_buffer: bool = False  # fixed, yet in the state dict however small it is
    loose: bool = False  # a float that no operator's schema calls a weight
    copy_of: Stored | None = None  # behind an Identity: a tie, or merely equal
    transposes: Extent | None = None  # set where this is those bytes, transposed

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str = "") -> Stored:
        return cls(name, tensor.dtype, tuple(tensor.shape), lambda: tensor)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def foldable(self) -> bool:
        """Whether its values may be baked into the code, or into another tensor."""
        return not (self.learned or self.is_buffer)

    @property
    def root(self) -> Stored:
        """The tensor at the head of a chain of Identity nodes."""
        return self.copy_of or self

    @cached_property
    def transposed(self) -> Stored:
        """This matrix transposed: always the same object, so that ties survive."""
        result = self.derive(lambda matrix: matrix.T, self.shape[::-1])
        result.copy_of = self.copy_of and self.copy_of.transposed
        result.transposes = self.extent if len(self.shape) == 2 else None
        return result

    @cached_property
    def flattened(self) -> Stored:
        """This tensor as a vector: always the same object, so that ties survive."""
        if len(self.shape) == 1:
            return self
        result = self.derive(torch.flatten, (self.numel,))
        result.copy_of = self.copy_of and self.copy_of.flattened
        return result

    def copy(self) -> torch.Tensor:
        """The tensor in memory of its own, which training may change."""
        tensor = self.read()
        if self.extent:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)

    def derive(
        self,
        recipe: Callable[[torch.Tensor], torch.Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
    ) -> Stored:
        """The same weight in another layout. `recipe` runs when it is written."""
        return Stored(
            self.name,
            dtype or self.dtype,
            shape,
            lambda: recipe(self.read()),
            narrow=None if dtype else self.narrow,
            initializer=self.initializer,
            learned=self.learned,
            is_buffer=self.is_buffer,
            loose=self.loose,
        )
