"""Matrix products with a weight."""

import math
import re
from contextlib import nullcontext
from typing import Any

import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call
from onnx2fx.passes.simplify.views import axis_order, is_reshape, permuted
from onnx2fx.passes.weights import behind_views, per_feature

RULES = Rules()
# For after the weights have taken on their layers' layouts.
LEFTOVERS = Rules()
# A tensor that PyTorch named keeps its shape, for the checkpoint to load.
_CHECKPOINT_KEY = re.compile(r"\w+(\.\w+)+")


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


@RULES.add(lambda rows, w, b, sizes: rows.linear(w, b).reshape(sizes), anchor="linear")
def on_any_rank(rows: Tensor, w: Tensor, b: Any, sizes: Any, root: Tensor) -> Any:
    """Gemm takes only matrices, so exporters flatten its input and restore it after.

    The flattening may also join attention heads, and the restoring split them.
    """
    if rows.rank != 2 or w.rank != 2 or (b is not None and b.rank != 1):
        return None
    if not is_reshape(rows.node) or not root.shape or not isinstance(sizes, tuple):
        return None
    outputs, inputs = w.dim_at(0), w.dim_at(1)
    # Where the features may start: several places, if there are axes of size 1.
    ends = [n for n in range(len(sizes)) if dims.product(root.shape[n:]) == outputs]
    shapes = {(*root.shape[:n], inputs): n for n in ends}
    x = rows
    while is_reshape(x.node) and (x is rows or x.shape not in shapes):
        x = wrap(x.node.args[0])
    if x.shape in shapes:
        end = shapes[x.shape]
    else:
        end = next((n for n in ends[::-1] if n > 1 and -1 not in sizes[n:]), 0)
        if not end or not isinstance(inputs, int) or not used_once(rows):
            return None
        x = wrap(rows.node.args[0])
        # It stays with the transposition of the heads, and out of the projection.
        with before(root.node, x.node) if axis_order(x.node) else nullcontext():
            x = x.reshape(*sizes[:end], inputs)
    y = call(F.linear, x, w) if b is None else call(F.linear, x, w, b)
    if root.shape[end:] == (outputs,):
        return y
    with before(root.node):
        return y.reshape(*sizes)


@RULES.add(lambda equation, a, b: Call("einsum", (equation, a, b)))
def dense_einsum(equation: str, a: Tensor, b: Tensor, root: Tensor) -> Tensor | None:
    """A kernel with several axes of inputs or of outputs is a matrix."""
    found = re.fullmatch(r"(\.{3}\w*|\w+),(\w+)->(\.{3}\w*|\w+)", equation)
    data, sizes = behind_views(b), dims.static(b.shape)
    if not (found and data and data.learned and sizes) or behind_views(a):
        return None
    given, kernel, result = found.groups()
    inputs = "".join(label for label in given if label in kernel)
    leading = given.removesuffix(inputs)
    outputs = result.removeprefix(leading)
    labels = leading.strip(".") + inputs + outputs
    if not (inputs and outputs) or len(set(labels)) < len(labels):
        return None
    if result != leading + outputs or sorted(inputs + outputs) != sorted(kernel):
        return None
    fan_in, fan_out = (
        tuple(sizes[kernel.index(x)] for x in s) for s in (inputs, outputs)
    )
    if not a.shape or a.shape[-len(inputs) :] != fan_in:
        return None
    if len(kernel) > 2 and _CHECKPOINT_KEY.fullmatch(data.name):
        return None
    w = permuted(b, [kernel.index(label) for label in outputs + inputs])
    if len(kernel) > 2:
        w = w.reshape(math.prod(fan_out), math.prod(fan_in))
    y = call(F.linear, a.flatten(-len(inputs)) if len(inputs) > 1 else a, w)
    kept = map(a.size, range(len(a.shape) - len(inputs)))
    return y.reshape(*kept, *fan_out) if len(outputs) > 1 else y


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
