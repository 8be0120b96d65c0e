"""Questions that several rules ask about a value."""

from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.coerce import literal
from onnx2fx.ir.dims import Dim, Shape, Sym
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import wrap
from onnx2fx.passes.simplify.views import is_reshape


def is_float(x: Tensor) -> bool:
    return x.info.dtype is not None and x.info.dtype.is_floating_point


def meet(a: Dim | None, b: Dim | None) -> bool:
    """Whether two sizes that come together in one call can be taken as equal.

    Inputs that declare a size under one name promise that.
    """
    if isinstance(a, Sym) and isinstance(b, Sym):
        return a.by_name == b.by_name
    return a is not None and a == b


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
