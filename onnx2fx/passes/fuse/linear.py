"""Matrix products with a weight."""

import re
from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F

from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, either
from onnx2fx.passes.simplify.views import axis_order
from onnx2fx.passes.weights import behind_views, per_feature

RULES = Rules()
# For after the weights have taken on their layers' layouts.
LEFTOVERS = Rules()


@RULES.add(lambda x, w: x @ w)
def linear(x: Tensor, w: Tensor) -> Tensor | None:
    data = behind_views(w)
    if data is None or not data.learned or w.rank != 2:
        return None
    return call(F.linear, x, w.transpose(0, 1))


@RULES.add(lambda x, w, b: x.linear(w, None) + b, anchor="linear")
def bias(x: Tensor, w: Tensor, b: Tensor) -> Tensor | None:
    if w.rank != 2 or not isinstance(features := w.dim_at(0), int):
        return None
    vector = per_feature(b, [features], 0, x.rank or 1)
    return None if vector is None else call(F.linear, x, w, vector)


@RULES.add(
    lambda x, rows, w, b, sizes: (
        either(x.reshape(rows), x.flatten(0, rows)).linear(w, b).reshape(sizes)
    ),
    anchor="linear",
)
def on_any_rank(x: Tensor, w: Tensor, b: Any, sizes: Any, root: Tensor) -> Any:
    """Gemm takes only matrices, so exporters flatten its input and restore it after."""
    if not x.shape or w.rank != 2 or x.dim_at(-1) != w.dim_at(1):
        return None
    if not root.shape or root.shape[:-1] != x.shape[:-1]:
        return None
    if b is None:
        return call(F.linear, x, w)
    return call(F.linear, x, w, b) if b.rank == 1 else None


@RULES.add(
    lambda x, rows, w, b, sizes: x.reshape(rows).linear(w, b).reshape(sizes),
    anchor="linear",
)
def reshape_first(
    x: Tensor,
    rows: tuple[Any, ...],
    w: Tensor,
    b: Any,
    sizes: tuple[Any, ...],
    root: Tensor,
) -> Tensor | None:
    """The same, where the flattening also joins attention heads."""
    if (
        len(rows) != 2
        or len(sizes) < 3
        or w.rank != 2
        or (b is not None and b.rank != 1)
    ):
        return None
    outputs, inputs = w.dim_at(0), w.dim_at(1)
    if not isinstance(sizes[-1], int) or not isinstance(inputs, int):
        return None
    if sizes[-1] != outputs:
        return None
    # It stays with the transposition of the heads, and out of the projection.
    with before(root.node, x.node) if axis_order(x.node) else nullcontext():
        x = x.reshape(*sizes[:-1], inputs)
    return call(F.linear, x, w) if b is None else call(F.linear, x, w, b)


@RULES.add(lambda equation, a, b: Call("einsum", (equation, a, b)))
def batched_product(equation: str, a: Tensor, b: Tensor) -> Any:
    found = re.fullmatch(r"(\w+)(\w)(\w),\1(\w\w)->\1\2(\w)", equation)
    if found is None or a.shape is None or b.shape is None:
        return None
    batch, row, inner, right, column = found.groups()
    if len({*batch, row, inner, column}) != len(batch) + 3:
        return None
    if right == inner + column and a.dim_at(-1) == b.dim_at(-2):
        return a @ b
    if right == column + inner and a.dim_at(-1) == b.dim_at(-1):
        return a @ b.transpose(-2, -1)
    return None


@LEFTOVERS.add(lambda x, w, b: x.linear(w, b))
def plain_product(x: Tensor, w: Tensor, b: Any) -> Tensor | None:
    """A weight that is also used the other way round stays as it is stored."""
    args = inputs_of(w, "transpose", "permute")
    if args is None or axis_order(w.node) != (1, 0):
        return None
    y: Tensor = x @ args[0]
    return y if b is None else y + b
