"""Finds torch calls that can't run, from what is known of their operands.

Only fixed sizes and known ranks count, so a call that may run is never refused.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.ops import Trait, names_with

Check = Callable[..., None]
_CHECKS: dict[str, Check] = {}
_PRODUCTS = {"matmul", "linear", *names_with(Trait.CONVOLUTION)}
_MAX_INDICES_READ = 2**20


def check_calls(calls: Iterable[fx.Node], results: Sequence[fx.Node]) -> None:
    for node in calls:
        if (check := _CHECKS.get(op_name(node))) and not info(node).host:
            check(*node.args, **node.kwargs)
        # A product that nothing uses only lends its shape to a helper's result.
        if op_name(node) in _PRODUCTS and (node.users or node in results):
            _one_dtype(*node.all_input_nodes)


def _checks(*names: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.update(dict.fromkeys(names, check))
        return check

    return register


def _shape(value: Any) -> Shape | None:
    is_tensor = isinstance(value, fx.Node) and info(value).is_tensor
    return info(value).shape if is_tensor else None


def _shapes(values: Iterable[Any]) -> list[Shape]:
    return [shape for value in values if (shape := _shape(value)) is not None]


def differ(*sizes: Dim) -> bool:
    return len({size for size in sizes if isinstance(size, int)}) > 1


def cannot_broadcast(shapes: Sequence[Shape]) -> bool:
    return any(
        differ(*(s[-axis] for s in shapes if len(s) >= axis and s[-axis] != 1))
        for axis in range(1, max(map(len, shapes), default=0) + 1)
    )


def shapes_text(*shapes: Shape) -> str:
    def size(dim: Dim) -> str:
        return str(dim) if isinstance(dim, int) else dim.name or "?"

    return " and ".join(f"[{', '.join(map(size, shape))}]" for shape in shapes)


def _one_dtype(*operands: fx.Node) -> None:
    found = [info(node).dtype for node in operands if info(node).is_tensor]
    names = dict.fromkeys(str(d).removeprefix("torch.") for d in found if d)
    if len(names) > 1:
        raise InvalidModelError(f"can't multiply {' by '.join(names)}")


def _in_range(axis: Any, rank: int) -> None:
    if isinstance(axis, int) and not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} is out of range for rank {rank}")


def _one_each(count: Dim, what: str, *vectors: Any) -> None:
    for shape in _shapes(vectors):
        if differ(count, dims.product(shape)):
            raise InvalidModelError(
                f"an operand of shape {shapes_text(shape)} doesn't fit {count} {what}"
            )


@_checks(*names_with(Trait.BROADCASTS))
def _elementwise(*args: Any, **kwargs: Any) -> None:
    shapes = _shapes([*args, *kwargs.values()])
    if len(shapes) > 1 and cannot_broadcast(shapes):
        raise InvalidModelError(f"can't broadcast {shapes_text(*shapes)}")


@_checks("matmul")
def _matmul(a: fx.Node, b: fx.Node) -> None:
    left, right = _shape(a), _shape(b)
    if left is None or right is None:
        return
    if (
        not (left and right)
        or differ(left[-1], right[-2:][0])
        or cannot_broadcast([left[:-2], right[:-2]])
    ):
        raise InvalidModelError(f"can't multiply {shapes_text(left, right)}")


@_checks("linear")
def _linear(x: fx.Node, weight: fx.Node, bias: Any = None) -> None:
    left, right = _shape(x), _shape(weight)
    if left is None or right is None:
        return
    if not left or len(right) not in (1, 2) or differ(left[-1], right[-1]):
        raise InvalidModelError(f"can't multiply {shapes_text(left, right[::-1])}")


def _convolution(
    x: fx.Node, w: fx.Node, bias: Any, groups: Any, transposed: bool
) -> None:
    if not (kernel := _shape(w)) or not isinstance(groups, int):
        return
    if len({len(shape) for shape in _shapes([x, w])}) > 1:
        raise InvalidModelError(f"the ranks of {shapes_text(*_shapes([x, w]))} differ")
    if groups < 1 or (isinstance(kernel[0], int) and kernel[0] % groups):
        raise InvalidModelError(
            f"a weight {shapes_text(kernel)} has no {groups} groups"
        )
    _one_each(dims.mul(kernel[1], groups) if transposed else kernel[0], "filters", bias)


@_checks("conv1d", "conv2d", "conv3d")
def _conv(x: fx.Node, w: fx.Node, bias: Any = None, groups: Any = 1, **_: Any) -> None:
    _convolution(x, w, bias, groups, transposed=False)


@_checks("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    x: fx.Node, w: fx.Node, bias: Any = None, groups: Any = 1, **_: Any
) -> None:
    _convolution(x, w, bias, groups, transposed=True)


@_checks("batch_norm", "instance_norm", "group_norm")
def _norm_by_channel(x: fx.Node, *args: Any, **kwargs: Any) -> None:
    if (shape := _shape(x)) and len(shape) > 1:
        _one_each(shape[1], "channels", *args, *kwargs.values())


@_checks("prelu")
def _prelu(x: fx.Node, slope: fx.Node) -> None:
    count = dims.product(_shape(slope) or ())
    if count != 1:
        _norm_by_channel(x, slope)


@_checks("layer_norm", "rms_norm")
def _norm_by_feature(x: fx.Node, sizes: Any, *args: Any, **kwargs: Any) -> None:
    if not (shape := _shape(x)) or not isinstance(sizes, tuple | list):
        return
    _one_each(dims.product(shape[-len(sizes) :]), "features", *args, *kwargs.values())


@_checks("cat")
def _cat(tensors: Any, dim: Any = 0) -> None:
    shapes = [] if isinstance(tensors, fx.Node) else _shapes(tensors)
    # torch passes over a vector that may be empty, whatever the others' rank.
    shapes = [shape for shape in shapes if len(shape) != 1 or differ(0, *shape)]
    if not shapes or not isinstance(dim, int):
        return
    _in_range(dim, rank := len(shapes[0]))
    if any(len(shape) != rank for shape in shapes) or any(
        differ(*sizes)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
        if axis != dim % rank
    ):
        raise InvalidModelError(f"can't join {shapes_text(*shapes)} along axis {dim}")


@_checks("split")
def _split(x: fx.Node, sizes: Any, dim: Any = 0) -> None:
    if not (shape := _shape(x)) or not isinstance(sizes, tuple | list):
        return
    known = isinstance(dim, int) and all(isinstance(size, int) for size in sizes)
    if known and (min(sizes) < 0 or differ(sum(sizes), shape[dim])):
        raise InvalidModelError(f"can't split {shapes_text(shape)} into {list(sizes)}")


@_checks("reshape")
def _reshape(x: fx.Node, *sizes: Any) -> None:
    numbers = [size for size in sizes if isinstance(size, int)]
    if numbers.count(-1) > 1 or min(numbers, default=0) < -1:
        raise InvalidModelError("a shape may have one size of -1, and none below that")
    if (shape := _shape(x)) is None or not sizes or -1 in numbers:
        return
    after = [info(s).value if isinstance(s, fx.Node) else s for s in sizes]
    if not all(isinstance(size, int | dims.Sym) for size in after):
        return
    known: Any = after
    # `[N, 6]` to `[N, 4]` fits only if there is nothing to reshape.
    factor = dims.product(dim for dim in shape if isinstance(dim, int))
    symbols = dims.product(dim for dim in shape if not isinstance(dim, int))
    kept = dims.product(known)
    rest = dims.exact_quotient(kept, symbols)
    uneven = (
        isinstance(kept, int) and factor and dims.exact_quotient(kept, factor) is None
    )
    if uneven or (rest and differ(rest, factor)):
        raise InvalidModelError(
            f"can't reshape {shapes_text(shape)} to {shapes_text(known)}"
        )


@_checks("unsqueeze")
def _unsqueeze(x: fx.Node, axis: Any) -> None:
    if (shape := _shape(x)) is not None:
        _in_range(axis, len(shape) + 1)


@_checks("tril", "triu", "det", "inverse")
def _matrices(x: fx.Node, *_: Any) -> None:
    if (shape := _shape(x)) is not None and len(shape) < 2:
        raise InvalidModelError(f"it takes matrices, not {shapes_text(shape)}")


@_checks("gather", "scatter", "scatter_add", "scatter_reduce")
def _by_element(
    x: fx.Node, axis: Any, indices: Any, updates: Any = None, *_: Any
) -> None:
    shapes = _shapes([x, indices, updates])
    if len({len(shape) for shape in shapes}) > 1:
        raise InvalidModelError(f"the ranks of {shapes_text(*shapes)} differ")
    picks = _shape(indices) or ()
    for other, free in ((_shape(x), axis), (_shape(updates), None)):
        for at, (needed, size) in enumerate(zip(picks, other or (), strict=False)):
            beyond = isinstance(needed, int) and isinstance(size, int) and needed > size
            if beyond and free not in (at, at - len(picks)):
                raise InvalidModelError(f"the shapes {shapes_text(*shapes)} don't fit")


@_checks("getitem")
def _getitem(x: fx.Node, key: Any) -> None:
    if (shape := _shape(x)) is None:
        return
    items = [i for i in (key if isinstance(key, tuple) else [key]) if i is not None]
    at = items.index(...) if ... in items else len(items)
    pairs = [*zip(items[:at], shape, strict=False)]
    pairs += zip(items[:at:-1], shape[::-1], strict=False)
    for item, size in pairs:
        if not isinstance(size, int):
            continue
        for index in _fixed_indices(item):
            if not -size <= index < size:
                raise InvalidModelError(f"index {index} is out of range for {size}")


def _fixed_indices(item: Any) -> list[int]:
    """Of a stored tensor, only the least and the greatest."""
    data = stored(item) if isinstance(item, fx.Node) else None
    if data and data.dtype in (torch.int32, torch.int64):
        in_reach = 0 < data.numel <= _MAX_INDICES_READ
        return list(map(int, data.read().aminmax())) if in_reach else []
    items = item if isinstance(item, list) else [item]
    return [each for each in items if type(each) is int]
