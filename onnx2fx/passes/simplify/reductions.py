"""Reductions that exporters write in several steps."""

from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, close, either, is_number
from onnx2fx.passes.predicates import fill_of, is_float
from onnx2fx.passes.simplify.views import is_reshape

RULES = Rules()
_MAX_DEPTH = 6


def reduced_axes(x: Tensor, dim: Any) -> tuple[int, ...] | None:
    """A reduction's `dim`, in order and counted from the front, if it is known."""
    if not (rank := x.rank):
        return None
    axes = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim
    if not isinstance(axes, tuple | list | range):
        return None
    if not all(isinstance(axis, int) for axis in axes):
        return None
    return tuple(sorted(axis % rank for axis in axes)) or None


@RULES.add(lambda y, a: either(y.reshape(a), y.unsqueeze(a), y[a]))
def keep_axes(y: Tensor, root: Tensor) -> Tensor | None:
    """JAX drops the reduced axes, and then puts them back."""
    args = inputs_of(y, "sum", "mean", "amax")
    if not args or not used_once(y) or not is_reshape(root.node):
        return None
    x, dim, _ = args
    if dim is None or not (axes := reduced_axes(x, dim)):
        return None
    if root.shape != tuple(1 if a in axes else n for a, n in enumerate(x.shape)):
        return None
    with before(root.node, y.node):
        return call(y.node.target, x, dim=dim, keepdim=True)


@RULES.add(
    lambda x, dim, keep, n: either(x.sum(dim, keep) / n, x.sum(dim, keep) * n),
    anchor="sum",
)
def mean(x: Tensor, dim: Any, keep: bool, n: Any, root: Tensor) -> Tensor | None:
    if not is_float(x) or not x.shape or not (axes := reduced_axes(x, dim)):
        return None
    count = dims.product(x.shape[axis] for axis in axes)
    divides = op_name(root.node) == "truediv"
    if is_number(n) and isinstance(count, int):
        if not (n == count if divides else close(n * count, 1, x.dtype)):
            return None
    elif not divides or _size_in(n) != count:
        return None
    if x.dtype != root.info.dtype or root.rank != len(x.shape) - len(axes) * (not keep):
        return None
    options = {} if dim is None else {"dim": dim}
    return x.mean(**options, **({"keepdim": True} if keep else {}))


def _size_in(value: Any, depth: int = 0) -> Dim | None:
    """The size that `value` holds, perhaps as a float or in a tensor."""
    if isinstance(value, tuple | list) and len(value) == 1:
        value = value[0]
    if is_number(value):
        return int(value) if value % 1 == 0 else None
    if not isinstance(value, Tensor | Scalar) or depth > _MAX_DEPTH:
        return None
    if value.info.value is not None:
        return value.info.value
    name, args = op_name(value.node), wrap(value.node.args)
    if name == "mul":
        a, b = (_size_in(arg, depth + 1) for arg in args)
        return None if a is None or b is None else dims.mul(a, b)
    wide = value.info.dtype is not None and value.info.dtype.itemsize >= 4
    if wide and (name in ("tensor", "to", "builtins.float") or is_reshape(value.node)):
        return _size_in(args[0], depth + 1)
    return None


@RULES.add(lambda rows, columns: Call("ge", (rows, columns)))
def lower_triangle(rows: Tensor, columns: Tensor) -> Tensor | None:
    """Keras numbers the rows and columns of a causal mask by summing ones."""
    if not op_name(rows.node) == op_name(columns.node) == "cumsum":
        return None
    ones = wrap(rows.node.args[0])
    args = inputs_of(ones, "expand")
    if not args or fill_of(args[0]) != 1 or columns.node.args[0] is not ones.node:
        return None
    if ones.info.dtype not in (torch.int32, torch.int64) or (ones.rank or 0) < 2:
        return None
    axes = [reduced_axes(ones, x.node.kwargs.get("dim")) for x in (rows, columns)]
    if axes != [(ones.rank - 2,), (ones.rank - 1,)]:
        return None
    return call(torch.ones, *ones.sizes(), dtype=torch.bool, device=DEVICE).tril()
