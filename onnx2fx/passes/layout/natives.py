"""Torch's own calls, for helpers that served only while the channels came last."""

from typing import Any

import torch.nn.functional as F

from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.padding import pad
from onnx2fx.ops.resize import Method, interpolation
from onnx2fx.passes.edit import module_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall, Call
from onnx2fx.passes.predicates import is_float
from onnx2fx.passes.weights import per_feature

RULES = Rules()

_REPEATING = Method("nearest", "asymmetric", "floor")


@RULES.add(lambda: AnyCall(("padding.pad_axes",)))
def mirrored_pad(root: Tensor) -> Tensor | None:
    (x, pads), options = wrap(root.node.args), wrap(dict(root.node.kwargs))
    if options.keys() != {"axes", "mode"}:
        return None
    y: Tensor = pad(x, pads, **options)
    return y if op_name(y.node) == "pad" else None


@RULES.add(lambda: AnyCall(("resize.resize",)))
def interpolate(root: Tensor) -> Tensor | None:
    [x], options = wrap(root.node.args), dict(wrap(dict(root.node.kwargs)))
    amounts = [options.pop(name, ()) for name in ("axes", "scales", "sizes")]
    return None if "roi" in options else interpolation(x, Method(**options), *amounts)


@RULES.add(lambda: AnyCall(("repeat_interleave",)))
def repeated_pixels(root: Tensor) -> Tensor | None:
    """Keras and JAX enlarge an image by repeating its rows, and then its columns."""
    x, counts = root, dict[Any, float]()
    while op_name(x.node) == "repeat_interleave" and not module_of(x.node):
        (source, *count), axis = wrap(x.node.args), x.node.kwargs.get("dim")
        if [*map(type, count), type(axis)] != [int, int] or axis in counts:
            return None
        if counts and not used_once(x):
            return None
        x, counts[axis] = source, float(count[0])
    if x.rank not in (4, 5) or counts.keys() != set(range(2, x.rank or 0)):
        return None
    if not is_float(x) or min(counts.values()) < 1:
        return None
    return interpolation(x, _REPEATING, tuple(counts), tuple(counts.values()), ())


@RULES.add(lambda x, slope: Call("lt", (x, 0)).where(x * slope, x))
def prelu(x: Tensor, slope: Tensor) -> Tensor | None:
    rank = x.rank or 0
    if rank < 2 or not isinstance(channels := x.dim_at(1), int) or not is_float(x):
        return None
    vector = per_feature(slope, [channels], rank - 2, rank)
    return None if vector is None else call(F.prelu, x, vector)
