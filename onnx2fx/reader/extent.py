"""Reads part of a file, in pieces if it is large."""

from collections.abc import Iterator
from dataclasses import dataclass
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
