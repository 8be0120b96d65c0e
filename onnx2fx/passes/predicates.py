"""Questions that several rules ask about a value."""

from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.coerce import literal
from onnx2fx.ir.dims import Shape
from onnx2fx.ir.dims import meet as meet
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.scalars import lowest
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import inputs_of, wrap
from onnx2fx.passes.simplify.indexing import full_key
from onnx2fx.passes.simplify.views import is_reshape


def is_float(x: Tensor) -> bool:
    return x.info.dtype is not None and x.info.dtype.is_floating_point


def broadcasts_into(shape: Shape | None, target: Shape | None) -> bool:
    """Whether broadcasting the two, if it succeeds, gives `target`."""
    if shape is None or target is None or len(shape) > len(target):
        return False
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return all(meet(a, b) or dims.broadcast(b, a) == b for a, b in pairs)


def fill_of(x: Any) -> Any:
    """The one fixed number that `x` is or is filled with; None if there is none."""
    if not isinstance(x, Tensor):
        return x if isinstance(x, int | float) else None
    name = op_name(x.node)
    if name in ("zeros", "ones"):
        return int(name == "ones")
    if name == "full":
        return fill_of(x.node.args[1])
    return literal(x) if x.stored else None


def counting_axis(x: Any) -> int | None:
    """The axis, from the end, along which `x` is 0, 1, 2, ... and nothing more."""
    if not isinstance(x, Tensor) or not x.shape or x.info.dtype != torch.int64:
        return None
    source = x
    while is_reshape(source.node):
        source = wrap(source.node.args[0])
    if data := source.stored:
        if not torch.equal(data.read().flatten(), torch.arange(data.numel)):
            return None
    elif op_name(source.node) != "arange" or len(source.node.args) != 1:
        return None
    long = [axis for axis, dim in enumerate(x.shape, -len(x.shape)) if dim != 1]
    return long[0] if len(long) == 1 else None


def compared_positions(x: Any, comparison: str) -> bool:
    """Whether `x` compares the positions of keys with those of queries, in that order.

    Keys count along the last axis from 0, and queries along the one before it from the
    length of the cache.
    """
    keys, queries = inputs_of(x, comparison) or (None, None)
    if counting_axis(keys) != -1 or not isinstance(queries, Tensor):
        return False
    shape, source = queries.shape or (), queries
    while is_reshape(source.node):
        source = wrap(source.node.args[0])
    if op_name(source.node) != "arange" or source.info.dtype != torch.int64:
        return False
    *start, _ = wrap(source.node.args)
    counts = len(start) < 2 and all(lowest(number) >= 0 for number in start)
    return counts and len(shape) > 1 and all(n == 1 for n in (*shape[:-2], shape[-1]))


def unbroadcast(x: Tensor) -> Tensor:
    """`x` before the steps that broadcasting would take too."""
    while True:
        key = full_key(x.node) or []
        count = key.count(None)
        leading = count and key == [None] * count + [ALL] * (len(key) - count)
        if not leading and op_name(x.node) != "expand":
            return x
        x = wrap(x.node.args[0])
