"""Reads and writes a large tensor in tiles, whatever its layout in the file.

A window is a tensor on the meta device, whose strides and offset tell which items of
a stored tensor it shows.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from onnx2fx.output.chunks import as_bytes
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import (
    Cast,
    Opaque,
    Permute,
    Recipe,
    Reshape,
    Slice,
    Source,
    rebuilt,
)

TILE_ITEMS = 2**21

Tile = tuple[slice, ...]


@dataclass(frozen=True)
class View:
    """A recipe that only picks items of one tensor, and maybe converts them."""

    source: Source
    window: torch.Tensor

    @property
    def is_whole(self) -> bool:
        return self.window.numel() == torch.Size(self.source.shape).numel()

    def reader(self) -> Callable[[Tile], torch.Tensor]:
        if extent := self.source.extent:
            return lambda tile: _read(extent, self.window[tile])
        whole, window = self.source.read().contiguous(), self.window
        start = whole.storage_offset() + window.storage_offset()
        return whole.as_strided(window.shape, window.stride(), start).__getitem__

    def write(self, extent: Extent, tile: Tile, values: torch.Tensor) -> None:
        """Into `extent`, which is laid out like the source."""
        order, places, size = _runs(self.window[tile])
        data = as_bytes(values.permute(order)).numpy().data
        with extent.path.open("r+b", buffering=0) as file:
            for index, place in enumerate(places):
                file.seek(extent.offset + place)
                rest = data[index * size : (index + 1) * size]
                while rest:  # a full disk first shows as a short write
                    rest = rest[file.write(rest) :]


def view_of(recipe: Recipe) -> View | None:
    if isinstance(recipe, Source):
        return View(
            recipe, torch.empty(recipe.shape, dtype=recipe.dtype, device="meta")
        )
    if not isinstance(recipe, Permute | Reshape | Cast | Slice):
        return None
    if not (inner := view_of(recipe.of)):
        return None
    window = inner.window
    match recipe:
        case Permute():
            window = window.permute(recipe.order)
        case Slice(positions=range(step=1) as taken):
            window = window.narrow(recipe.axis, taken.start, len(taken))
        case Slice():
            return None
        case Reshape():
            try:
                window = window.view(recipe.shape)
            except (RuntimeError, ValueError):  # no strides can express it
                return None
    return View(inner.source, window)


def tiles(shape: tuple[int, ...]) -> Iterator[Tile]:
    """As square as can be, so that a transposed one has long runs too."""
    sizes = [max(size, 1) for size in shape]
    while torch.Size(sizes).numel() > TILE_ITEMS:
        longest = sizes.index(max(sizes))
        sizes[longest] = -(-sizes[longest] // 2)
    return itertools.product(
        *(
            [slice(start, start + size) for start in range(0, total, size)]
            for total, size in zip(shape, sizes, strict=True)
        )
    )


def pieces(*recipes: Recipe) -> Iterator[tuple[torch.Tensor, ...]]:
    """The same tile of each, in turn. What allows no tiles is read whole."""
    shape, readers = recipes[0].shape, list(map(reader, recipes))
    for tile in bands(shape) if any(map(packed, recipes)) else tiles(shape):
        pairs = zip(readers, recipes, strict=True)
        yield tuple(read(tile).to(recipe.dtype) for read, recipe in pairs)


def bands(shape: tuple[int, ...]) -> Iterator[Tile]:
    """Tiles of whole rows. They are smaller, as quantising makes many copies."""
    height = max(1, TILE_ITEMS // 4 // max(1, math.prod(shape[1:])))
    return ((slice(start, start + height),) for start in range(0, shape[0], height))


def packed(recipe: Recipe) -> Opaque | None:
    """The matrix of packed rows that `recipe` is, if its views change nothing."""
    inner = recipe
    while isinstance(inner, Permute | Reshape):
        inner = inner.of
    if not (isinstance(inner, Opaque) and inner.packed and inner.shape == recipe.shape):
        return None
    blank = Source(inner.dtype, inner.shape, "", inner.read)
    view = view_of(rebuilt(recipe, lambda step: blank if step == inner else step))
    return inner if view and view.window.is_contiguous() else None


def operand_rows(recipe: Opaque) -> Callable[[Tile], list[torch.Tensor]]:
    """Reads what some rows of a packed matrix are made of."""
    rows = recipe.shape[0]
    readers = [
        reader(Reshape(each.dtype, (rows, math.prod(each.shape) // rows), each))
        for each in recipe.operands
    ]
    return lambda band: [read(band) for read in readers]


def reader(recipe: Recipe) -> Callable[[Tile], torch.Tensor]:
    if matrix := packed(recipe):
        operands = operand_rows(matrix)
        return lambda band: matrix.function(*operands(band))
    return view.reader() if (view := view_of(recipe)) else recipe.read().__getitem__


def _read(extent: Extent, window: torch.Tensor) -> torch.Tensor:
    order, places, size = _runs(window)
    data = torch.empty(window.nbytes, dtype=torch.uint8, device="cpu")
    buffer = data.numpy().data
    with extent.path.open("rb", buffering=0) as file:
        for index, place in enumerate(places):
            file.seek(extent.offset + place)
            if file.readinto(buffer[index * size : (index + 1) * size]) != size:
                raise OSError(0, f"{extent.path} has become shorter")
    back = [order.index(axis) for axis in range(len(order))]
    return data.view(window.dtype).view(window.permute(order).shape).permute(back)


def _runs(window: torch.Tensor) -> tuple[list[int], list[int], int]:
    """The axes in the file's order, where each unbroken run starts, and its bytes."""
    order = sorted(range(window.ndim), key=lambda axis: -window.stride()[axis])
    axes = [(window.shape[axis], window.stride(axis)) for axis in order]
    axes, run = [(size, stride) for size, stride in axes if size > 1], 1
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    places = [int(window.storage_offset())]
    for size, stride in axes:
        places = [place + index * stride for place in places for index in range(size)]
    return order, [place * window.itemsize for place in places], run * window.itemsize
