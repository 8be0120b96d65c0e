"""Follows `arange(batch)`, by which a model has each item index its own part.

`x[arange(batch), i]` is exported as a lookup of `arange(batch) * length + i` in the
flattened `x`, or of rows of coordinates. The `i` of an item is taken to stay within it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.batching.calls import MIXES, through
from onnx2fx.batching.places import BatchError, KnownSizes, Place, State, Unclear
from onnx2fx.ir import dims
from onnx2fx.ir.axes import with_operands
from onnx2fx.ir.axes.indexing import key_by_axis
from onnx2fx.ir.axes.routes import Operand, Outcome, Undecided
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.nodes import op_name, stored

# These pass on the values of their first operand. The last two change negative indices.
KEEP_VALUES = frozenset(
    "getitem reshape flatten unsqueeze squeeze permute expand repeat to unbind "
    "shapes.reshape_keeping indexing.wrap_negative slicing.from_start".split()
)
_WRITES = ("index_put", "indexing.scatter_nd")


def through_counting(
    node: fx.Node, outcome: Outcome, places: Mapping[fx.Node, Place], sizes: KnownSizes
) -> State:
    """`through`, for a call of which some operand has a stride."""
    name, counting = op_name(node), [n for n, p in places.items() if p.stride]
    args, kwargs = with_operands(node, sizes.shape)
    x = node.all_input_nodes[0]
    if x in places and x not in counting and len(counting) == 1:
        axis = _indexed_axis(name, args, kwargs, counting[0], places)
        if axis == places[x].axis:
            return _looked_up(node, outcome, places, counting[0], sizes)
    place = through(node, outcome, places, sizes)
    first = places[counting[0]]
    if isinstance(place, Place):
        if name == "unbind" and args[1:] == (-1,):
            return first
        if name in KEEP_VALUES and counting == [x] and first.column is None:
            return replace(place, stride=first.stride)
        if name == "cat" and len(counting) == 1:
            column = _column(counting[0], *args, **kwargs)
            if column is not None and first.column is None:
                return replace(place, stride=first.stride, column=column)
        if stride := _arithmetic(node, places, sizes):
            return replace(place, stride=stride)
    raise BatchError("depends on where an item lies in the batch", node)


def _indexed_axis(
    name: str, args: Any, kwargs: Any, indices: fx.Node, places: Mapping[fx.Node, Place]
) -> int | None:
    """The axis of the first operand that the counting part of `indices` points into."""
    column = places[indices].column
    if name in (*_WRITES, "indexing.gather_nd") and not kwargs.get("batch_dims"):
        return column
    if name == "getitem" and column is None:
        keys = key_by_axis(*args)
        return next(a for a, k in keys if isinstance(k, Operand) and k.node is indices)
    if name == "gather" and column is None:
        return int(min(args[0].axes(args[1])))
    return None


def _looked_up(
    node: fx.Node,
    outcome: Outcome,
    places: Mapping[fx.Node, Place],
    indices: fx.Node,
    sizes: KnownSizes,
) -> State:
    x, at = node.all_input_nodes[0], places[indices]
    if (shape := sizes.shape(x)) is None:
        raise Undecided
    if places[x].outer != 1 or sizes.per_item(shape[places[x].axis]) != at.stride:
        raise Unclear(MIXES, node)
    if op_name(node) not in _WRITES:
        return through(
            node, outcome, {n: p for n, p in places.items() if n != x}, sizes
        )
    updates = node.all_input_nodes[2]
    if places.get(updates) != Place(at.axis, at.outer):
        raise BatchError(MIXES, node)
    return places[x]


def _column(indices: fx.Node, parts: Any, dim: Any = 0) -> int | None:
    """Which column `indices` becomes, if single columns are joined."""
    if not isinstance(parts, list | tuple):
        return None
    if any(part.axes(dim) != part.axes(-1) or part.shape[-1] != 1 for part in parts):
        return None
    columns = [index for index, part in enumerate(parts) if part.node is indices]
    return columns[0] if len(columns) == 1 else None


def _arithmetic(
    node: fx.Node, places: Mapping[fx.Node, Place], sizes: KnownSizes
) -> Dim:
    """The stride of a sum or a product; 0 for anything else."""
    name, args = op_name(node), list[Any](node.args)
    if name not in ("add", "mul") or any(p.column is not None for p in places.values()):
        return 0
    a, b = (places[arg].stride if arg in places else 0 for arg in args)
    if name == "add":
        return dims.add(a, b)
    factor = _integer(args[1] if a else args[0], sizes)
    return 0 if factor is None else dims.mul(a or b, factor)


def _integer(value: Any, sizes: KnownSizes) -> Dim | None:
    if not isinstance(value, fx.Node):
        return value if isinstance(value, int) else None
    if (data := stored(value)) and data.numel == 1:
        return _integer(data.read().item(), sizes)
    return sizes.integer(value)
