"""Gives a stored tensor's bytes in row-major order, a piece at a time."""

import itertools
from collections.abc import Iterator

import torch

from onnx2fx.errors import InternalError
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import Permute, Source
from onnx2fx.reader.stored import Stored

LIFETIME = 16  # a piece is overwritten by the one that comes this many later
_CHUNK = 2**21


class Chunker:
    """Reuses its buffers, since fresh pages cost several times more than a copy."""

    def __init__(self) -> None:
        self.buffers = itertools.cycle([_buffer(_CHUNK) for _ in range(LIFETIME)])
        self.band = _buffer(_CHUNK)
        self.matrix = _buffer(0)

    def chunks(self, stored: Stored) -> Iterator[memoryview]:
        if not stored.numel:
            return iter(())
        if stored.extent:
            return stored.extent.chunks(each.numpy().data for each in self.buffers)
        match stored.recipe:
            case Permute(of=Source(extent=Extent() as extent), shape=(_, height)):
                if height * stored.dtype.itemsize <= _CHUNK:
                    return self._transposed(stored, extent)
        return _whole(stored)

    def _transposed(self, stored: Stored, extent: Extent) -> Iterator[memoryview]:
        if len(self.matrix) < extent.length:
            self.matrix = _buffer(0)  # let go of the old one first
            self.matrix = _buffer(extent.length)
        extent.read_into(self.matrix)
        width, height = stored.shape
        matrix = _as_matrix(self.matrix, stored.dtype, height, width)
        for columns in matrix.split(_CHUNK // (height * matrix.itemsize), dim=1):
            # torch has a fast transpose only for a contiguous matrix.
            band = _as_matrix(self.band, stored.dtype, *columns.shape).copy_(columns)
            buffer = next(self.buffers)
            _as_matrix(buffer, stored.dtype, *band.T.shape).copy_(band.T)
            yield buffer[: band.nbytes].numpy().data


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    whole = tensor.resolve_conj().resolve_neg().contiguous()
    return whole.as_strided([whole.numel()], [1]).view(torch.uint8)


def _whole(stored: Stored) -> Iterator[memoryview]:
    tensor = stored.read().detach()
    if (tensor.dtype, tensor.shape) != (stored.dtype, stored.shape):
        raise InternalError(
            f"tensor {stored.name!r} came out as {tensor.dtype} "
            f"{list(tensor.shape)}; please report this as a bug"
        )
    data = as_bytes(tensor).numpy().data
    return (data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK))


def _buffer(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _as_matrix(
    buffer: torch.Tensor, dtype: torch.dtype, height: int, width: int
) -> torch.Tensor:
    return buffer[: height * width * dtype.itemsize].view(dtype).view(height, width)
