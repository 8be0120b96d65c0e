"""What can be proved about an attention mask.

Where a mask closes a whole row with minus infinity, a softmax gives NaN and
`scaled_dot_product_attention` gives zeros. These tell when that can't happen.
"""

import math
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.dims import Shape
from onnx2fx.ir.evaluate import evaluate
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import inputs_of, wrap
from onnx2fx.passes.predicates import (
    compared_positions,
    counting_axis,
    fill_of,
    is_float,
)
from onnx2fx.passes.simplify.indexing import full_key
from onnx2fx.passes.simplify.views import is_reshape

Range = tuple[float, float]

# Added to a score, this leaves it no weight unless its whole row has it.
CLOSED = -1e9
_ANYTHING = (-math.inf, math.inf)
_MAX_DEPTH = 24
_MAX_READ_ITEMS = 2**24
_KEEPS_RANGE = Trait.SELECTS | Trait.GATHER | Trait.COPY | Trait.CAST
# The steps from flags to a mask, which a corner of the flags can take as well.
_REPLAYED = frozenset(["eq", "ne", "invert", "to", "masked_fill", "where", "mul"])
_SAMPLE = 4


def value_range(x: Any, known: dict[fx.Node, Range], depth: int = 0) -> Range:
    """Bounds on the order of magnitude of `x`. Integers count as flags."""
    if (number := fill_of(x)) is not None:
        return number, number
    if not isinstance(x, Tensor) or x.info.dtype is None or depth > _MAX_DEPTH:
        return _ANYTHING
    if x.node not in known:
        low, high = _range_of_tensor(x, known, depth + 1)
        largest = torch.finfo(x.dtype).max * (1 + 1e-6) if is_float(x) else math.inf
        known[x.node] = (
            low if low >= -largest else -math.inf,
            high if high <= largest else math.inf,
        )
    return known[x.node]


def _range_of_tensor(x: Tensor, known: dict[fx.Node, Range], depth: int) -> Range:
    name, args, data = op_name(x.node), wrap(x.node.args), x.stored
    if not is_float(x):
        return 0, 1
    if has(x.node, Trait.MODERATE) or (data and data.learned):
        return -1, 1
    if data and 0 < data.numel <= _MAX_READ_ITEMS:
        values = data.read().double()
        return float(values.min()), float(values.max())

    def hull(*values: Any) -> Range:
        lows, highs = zip(*(value_range(v, known, depth) for v in values), strict=True)
        return min(lows), max(highs)

    match name, args:
        case _, [source, *_] if has(x.node, _KEEPS_RANGE):
            return hull(source)
        case "triu" | "tril", [source, *_]:
            return hull(source, 0)
        case ("where", [_, a, b]) | ("masked_fill" | "assignment.assigned", [a, _, b]):
            return hull(a, b)
        case "cat" | "stack", [list(parts) | tuple(parts), *_]:
            return hull(*parts)
        case "neg", [a]:
            return _product(hull(a), (-1, -1))
        case "mul", [a, b]:
            return _product(hull(a), hull(b))
        case "truediv", [a, b] if divisor := fill_of(b):
            return _product(hull(a), (1 / divisor, 1 / divisor))
        case "add" | "sub", [a, b]:
            left, sign = hull(a), 1 if name == "add" else -1
            right = _product(hull(b), (sign, sign))
            return left[0] + right[0], left[1] + right[1]
    return _ANYTHING


def _product(a: Range, b: Range) -> Range:
    corners = [x * y for x in a for y in b]
    return _ANYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))


def _fixed(mask: Tensor) -> torch.Tensor | None:
    data = mask.stored
    if data is None or data.learned or not 0 < data.numel <= _MAX_READ_ITEMS:
        return None
    return data.read()


def is_blank(mask: Tensor) -> bool:
    """Whether adding `mask` changes no score."""
    while op_name(mask.node) == "expand":
        mask = wrap(mask.node.args[0])
    return (values := _fixed(mask)) is not None and not values.any()


def leaves_rows_open(mask: Tensor, open_value: bool) -> bool:
    """Whether `mask` is sure to let each query attend to something."""
    if open_value and compared_positions(mask, "le"):
        return True  # the first key
    if (values := _fixed(mask)) is None:
        return False
    opened = values > CLOSED / 2 if is_float(mask) else values == open_value
    return bool(opened.any(dim=-1).all())


def is_causal(mask: Tensor, open_value: bool, sizes: Shape) -> bool:
    """Whether `mask` hides each query's later keys, of these `sizes`, and no more."""
    values = _sample(mask, sizes, 0)
    if values is None or values.ndim < 2 or min(values.shape[-2:]) < 2:
        return False
    earlier = torch.ones(values.shape[-2:], dtype=torch.bool).tril()
    if values.dtype == torch.bool:
        return bool(((values == open_value) == earlier).all())
    return bool(torch.where(earlier, values == 0, values <= CLOSED).all())


def _sample(x: Tensor, sizes: Shape, depth: int) -> torch.Tensor | None:
    """A matrix whose top left corner is that of `x`, and which shows its pattern."""
    name, args = op_name(x.node), wrap(x.node.args)
    if not x.shape or len(x.shape) < 2 or depth > _MAX_DEPTH:
        return None
    if name == "getitem" and args[0].stored and (key := full_key(x.node)):
        stops = [_stop(item) for item in key[-2:]]
        whole = all(item == slice(None) for item in key[:-2])
        if whole and stops == list(sizes):
            return _sample(args[0], args[0].shape[-2:], depth + 1)
    if name in _REPLAYED:
        return _replay(x, sizes, depth)
    if is_reshape(x.node) or name == "expand":
        same = args[0].shape and args[0].shape[-2:] == x.shape[-2:]
        return _sample(args[0], sizes, depth + 1) if same else None
    if x.shape[-2:] != sizes:
        return None
    if data := x.stored:
        return None if data.learned or data.numel > _MAX_READ_ITEMS else data.read()
    if has(x.node, Trait.FILL) and (number := fill_of(x)) is not None:
        return torch.full((_SAMPLE, _SAMPLE), number, dtype=x.info.dtype)
    if has(x.node, Trait.TRIANGLE) and args[1:] in ((), (1,)):
        return _replay(x, sizes, depth)
    axes = [counting_axis(arg) for arg in inputs_of(x, "le", "lt", "ge", "gt") or ()]
    if axes in ([-1, -2], [-2, -1]):
        column = torch.arange(_SAMPLE)
        counts = [column if axis == -1 else column[:, None] for axis in axes]
        result: torch.Tensor = getattr(torch, name)(*counts)
        return result
    return None


def _replay(x: Tensor, sizes: Shape, depth: int) -> torch.Tensor | None:
    known: dict[fx.Node, Any] = {}
    for node in x.node.all_input_nodes:
        operand = wrap(node)
        if not isinstance(operand, Tensor):
            return None
        if operand.stored and fill_of(operand) is not None:
            known[node] = operand.stored.read().reshape(())
        elif (values := _sample(operand, sizes, depth + 4)) is not None:
            known[node] = values
        else:
            return None
    shapes = {values.shape for values in known.values() if values.ndim}
    return evaluate(x.node, known) if len(shapes) == 1 else None


def _stop(item: Any) -> Any:
    """The size `n`, if `item` is `:n`."""
    if not isinstance(item, slice) or item.start or item.step:
        return None
    return item.stop.info.value if isinstance(item.stop, Scalar) else item.stop
