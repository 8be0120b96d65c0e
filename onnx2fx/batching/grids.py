"""Makes the fixed coordinates of a slice assignment count through a whole batch."""

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.ops.regular_indices import Run, columns_of

_MAX_ITEMS = 2**24


def for_every_item(
    x: Tensor, axis: int, rows: Tensor, count: int
) -> tuple[Tensor, int] | None:
    """New `rows` and their batch axis, if they name all `count` items of `x` alike."""
    shape, runs = dims.static(rows.shape), columns_of(rows, x)
    if not shape or not runs or axis >= len(runs):
        return None
    if count > 1 and runs[axis].item == slice(count):
        at = len(shape) + (runs[axis].axis or 0)
    elif count == 1 and runs[axis] == Run(0):
        # An earlier coordinate that is one number may have no axis in the grid.
        earlier = (len(shape) + run.axis for run in runs[:axis] if run.axis)
        first = max(earlier, default=-1) + 1
        at = axis if len(shape) > len(runs) else first
    else:
        return None
    folder = active().root.folder
    if at + 1 >= len(shape) or shape[at] != count:
        return None
    data = rows.stored or (
        folder.fold(rows.node, {}) if folder.admits(rows.node, _MAX_ITEMS) else None
    )
    if data is None:
        return None
    size, grid = x.size(axis), data.read().narrow(at, 0, 1)
    items = call(torch.arange, size, device=DEVICE).typed(torch.int64, [size])
    columns = [constant(column) for column in grid.split(1, dim=-1)]
    columns[axis] = items.reshape(-1, *[1] * (len(shape) - at - 1))
    sizes = [*shape[:at], size, *shape[at + 1 : -1], 1]
    return call(torch.cat, [each.expand(*sizes) for each in columns], dim=-1), at
