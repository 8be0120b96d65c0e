"""Dtypes and shapes of the commonest torch calls.

Other calls get theirs from `Tensor.typed`, or from onnx's inference for the whole
ONNX node. A rule here gives up (with None) rather than guess.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info
from onnx2fx.ir.ops import Trait, names_with, op_named, op_of

Inference = Callable[..., Info | None]


def infer(node: fx.Node) -> Info:
    rule = op_of(node).infer
    return (rule and rule(*node.args, **node.kwargs)) or Info()


def dim_of(size: Any) -> Dim:
    """The size that a literal or a host integer node stands for."""
    value = info(size).value if isinstance(size, fx.Node) else size
    return dims.fresh() if value is None or dims.lowest(value) < 0 else value


def _rule(*names: str) -> Callable[[Inference], Inference]:
    def register(rule: Inference) -> Inference:
        for name in names:
            op_named(name).infer = rule
        return rule

    return register


def _tensors(values: Sequence[Any]) -> list[Info]:
    return [info(v) for v in values if isinstance(v, fx.Node) and not info(v).host]


def _broadcast(operands: Sequence[Info]) -> Shape | None:
    shapes = [operand.shape for operand in operands if operand.shape is not None]
    return dims.broadcast_shapes(shapes) if len(shapes) == len(operands) else None


def _common_dtype(values: Sequence[Any]) -> torch.dtype | None:
    dtypes = {operand.dtype for operand in _tensors(values)}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    promoted = any(isinstance(value, float) for value in values)
    return None if promoted and not (dtype and dtype.is_floating_point) else dtype


def _reshaped(x: fx.Node, shape: Sequence[Dim] | None) -> Info:
    return replace(info(x), shape=None if shape is None else tuple(shape))


def _sizes(sizes: Sequence[Any]) -> Sequence[Any] | None:
    """The items of `f(2, 3)` or `f((2, 3))`; None for a list of unknown length."""
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        return sizes[0]
    listed = any(isinstance(s, fx.Node) and info(s).shape != () for s in sizes)
    return None if listed else sizes


def _literal(*values: Any) -> bool:
    return all(isinstance(value, int) for value in values)


@_rule(*names_with(Trait.KEEPS_TYPE))
def _same(x: fx.Node, *_: Any, **__: Any) -> Info:
    return Info(info(x).dtype, info(x).shape)


@_rule(*names_with(Trait.ARITHMETIC))
def _arithmetic(*args: Any, **kwargs: Any) -> Info | None:
    values = [*args, *kwargs.values()]
    operands = _tensors(values)
    if not operands or not all(operand.is_tensor for operand in operands):
        return None
    return Info(_common_dtype(values), _broadcast(operands))


@_rule("truediv")
def _truediv(a: Any, b: Any) -> Info | None:
    return _arithmetic(a, b, 1.0)


@_rule(*names_with(Trait.COMPARISON), "isnan", "isinf")
def _comparison(*args: Any) -> Info:
    return Info(torch.bool, _broadcast(_tensors(args)))


@_rule("where")
def _where(condition: Any, a: Any, b: Any) -> Info:
    return Info(_common_dtype([a, b]), _broadcast(_tensors([condition, a, b])))


@_rule("to")
def _to(x: fx.Node, dtype: Any) -> Info:
    return Info(dtype if isinstance(dtype, torch.dtype) else None, info(x).shape)


@_rule("zeros", "ones", "empty", "full")
def _filled(*args: Any, dtype: torch.dtype | None = None, **_: Any) -> Info:
    sizes = _sizes(args[:1] if isinstance(args[0], tuple | list) else args)
    return Info(dtype, None if sizes is None else tuple(map(dim_of, sizes)))


@_rule("reshape", "view")
def _reshape(x: fx.Node, *args: Any) -> Info:
    sizes, before = _sizes(args), info(x).shape
    if sizes is None:
        return _reshaped(x, None)
    shape = list(map(dim_of, sizes))
    if -1 in sizes and before is not None:
        axis = list(sizes).index(-1)
        # Cancel equal sizes first: a product of sums can't be divided back.
        written = shape[:axis] + shape[axis + 1 :]
        alike = (next((b for b in before if dims.meet(b, w)), w) for w in written)
        had, kept = Counter(before), Counter(alike)
        total, others = (dims.product(c.elements()) for c in (had - kept, kept - had))
        size = dims.floordiv(total, others)
        shape[axis] = size if dims.lowest(size) >= 0 else dims.opaque("size", size)
    return _reshaped(x, shape)


@_rule("flatten")
def _flatten(x: fx.Node, start: int = 0, end: int = -1) -> Info:
    shape = info(x).shape
    if not shape:
        return _reshaped(x, None if shape is None else [1])
    start, stop = start % len(shape), end % len(shape) + 1
    return _reshaped(
        x, [*shape[:start], dims.product(shape[start:stop]), *shape[stop:]]
    )


@_rule("permute")
def _permute(x: fx.Node, *args: Any) -> Info:
    order = _sizes(args)
    if order is None:
        return _reshaped(x, None)
    shape = info(x).shape or [dims.fresh() for _ in order]
    return _reshaped(x, [shape[axis] for axis in order])


@_rule("transpose")
def _transpose(x: fx.Node, a: Any, b: Any) -> Info:
    if not (known := info(x).shape) or not _literal(a, b):
        return _reshaped(x, None)
    shape = list(known)
    shape[a], shape[b] = shape[b], shape[a]
    return _reshaped(x, shape)


@_rule("unsqueeze")
def _unsqueeze(x: fx.Node, axis: Any) -> Info:
    if (shape := info(x).shape) is None or not _literal(axis):
        return _reshaped(x, None)
    axis %= len(shape) + 1
    return _reshaped(x, [*shape[:axis], 1, *shape[axis:]])


@_rule("squeeze")
def _squeeze(x: fx.Node, *args: Any) -> Info:
    """Given axes are taken to have size 1, as ONNX demands."""
    shape, axes = info(x).shape, _sizes(args)
    if not shape or not axes or not _literal(*axes):
        return _reshaped(x, None)
    gone = {axis % len(shape) for axis in axes}
    return _reshaped(x, [dim for axis, dim in enumerate(shape) if axis not in gone])


@_rule("expand")
def _expand(x: fx.Node, *args: Any) -> Info:
    sizes, before = _sizes(args), info(x).shape
    if sizes is None:
        return _reshaped(x, None)
    shape = [
        before[axis] if size == -1 and before else dim_of(size)
        for axis, size in enumerate(sizes, -len(sizes))
    ]
    return _reshaped(x, shape)


@_rule("expand_as")
def _expand_as(x: fx.Node, other: fx.Node) -> Info:
    return _reshaped(x, info(other).shape)


@_rule("cat")
def _cat(tensors: Any, dim: Any = 0) -> Info | None:
    if isinstance(tensors, fx.Node) or not _literal(dim):
        return None
    shapes = [known for tensor in tensors if (known := info(tensor).shape)]
    if len(shapes) < len(tensors) or len(set(map(len, shapes))) != 1:
        return Info(_common_dtype(tensors))
    shape: list[Dim] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        size = next((size for size in sizes if isinstance(size, int)), sizes[0])
        if axis == dim % len(shapes[0]):
            size = 0
            for part in sizes:
                size = dims.add(size, part)
        shape.append(size)
    return Info(_common_dtype(tensors), tuple(shape), info(tensors[0]).narrow)


@_rule("matmul")
def _matmul(a: fx.Node, b: fx.Node) -> Info:
    left, right = info(a).shape, info(b).shape
    if not left or not right:
        return Info(info(a).dtype)
    batch = dims.broadcast_shapes([left[:-2], right[:-2]])
    columns = right[-1:] if len(right) > 1 else ()
    return Info(info(a).dtype, (*batch, *left[-2:-1], *columns))


@_rule("linear")
def _linear(x: fx.Node, weight: fx.Node, bias: Any = None) -> Info:
    left, right = info(x).shape, info(weight).shape
    return Info(info(x).dtype, (*left[:-1], *right[:-1]) if left and right else None)


@_rule("embedding")
def _embedding(indices: fx.Node, table: fx.Node) -> Info:
    left, right = info(indices).shape, info(table).shape
    return _reshaped(table, [*left, right[1]] if left is not None and right else None)


@_rule("getitem")
def _getitem(x: fx.Node, key: Any) -> Info | None:
    base = info(x)
    if base.parts is not None:
        return base.parts[key] if isinstance(key, int) else None
    if not base.is_tensor:
        return None
    items = list(key) if isinstance(key, tuple) else [key]
    arrays = [item for item in items if isinstance(item, list) or _tensors([item])]
    others = [i for i in items if isinstance(i, int | fx.Node) and i not in arrays]
    if base.shape is None or len(arrays) > 1 or (arrays and others):
        return _reshaped(x, None)
    rest = len(base.shape) - sum(item not in (None, ...) for item in items)
    if rest < 0:
        raise IndexError(f"too many indices for a tensor of rank {len(base.shape)}")
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * rest
    sizes, shape = iter(base.shape), list[Dim]()
    for item in items:
        size = 1 if item is None else next(sizes)
        if item is None or isinstance(item, slice):
            shape.append(_sliced(size, item or slice(None)))
        elif isinstance(item, list):
            shape.append(len(item))
        elif item in arrays:
            if (picks := info(item).shape) is None or info(item).dtype == torch.bool:
                return _reshaped(x, None)
            shape += picks
    return _reshaped(x, shape)


def _sliced(size: Dim, part: slice) -> Dim:
    given = [part.start or 0, part.stop, part.step or 1]
    start, stop, step = (info(b).value if isinstance(b, fx.Node) else b for b in given)
    if start is None or step is None or (stop is None and part.stop is not None):
        return dims.fresh()
    if start == 0 and step == 1 and stop in (None, size):
        return size
    if isinstance(size, int) and _literal(start, step, stop or 0):
        return len(range(size)[part])
    return dims.opaque(("slice", stop is None), size, start, stop or 0, step)
