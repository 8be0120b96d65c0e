"""Indexing and comparing with ranges, where a person would write neither."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, names_with
from onnx2fx.ir.scalars import Scalar, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, equate, inputs_of, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import AnyCall, Call, either
from onnx2fx.passes.predicates import counting_axis, fill_of, is_float, meet
from onnx2fx.passes.simplify.indexing import full_key, indexed

RULES = Rules()
# For after the rules that recognise a range by all its axes.
LATER = Rules()


@RULES.add(lambda x, other: other & x)
def and_true(x: Tensor, other: Any, root: Tensor) -> Tensor | None:
    if x.info.dtype != torch.bool or not _is_true(other):
        return None
    if not isinstance(other, Tensor) or (x.shape and x.shape == root.shape):
        return x
    if x.shape is None or other.shape is None or len(other.shape) > len(x.shape):
        return None
    sizes = [-1] * len(x.shape)
    for axis, dim in enumerate(other.shape, -len(other.shape)):
        if dim != 1 and dim != x.shape[axis]:
            if x.shape[axis] != 1:
                return None
            sizes[axis] = other.size(axis)
    return x.expand(*sizes)


def _is_true(x: Any) -> bool:
    if args := inputs_of(x, "ge"):
        return counting_axis(args[0]) is not None and args[1] == 0
    if isinstance(x, Tensor) and x.stored and x.dtype == torch.bool:
        return bool(x.stored.read().all())
    return bool(fill_of(x) == 1)


@RULES.add(
    lambda x, flat, rows, width, columns, sizes: x.reshape(flat)[
        rows * width + columns
    ].reshape(sizes)
)
def every_element(
    x: Tensor, flat: Any, rows: Tensor, width: Any, columns: Tensor, root: Tensor
) -> Tensor | None:
    """`x[rows, columns]` with whole ranges, as the TorchScript exporter writes it."""
    if flat not in ((-1,), (-1, 1)) or not x.shape or len(x.shape) < 2:
        return None
    if as_size(width) != (size := dims.product(x.shape[1:])):
        return None
    if x.rank != 2:
        x = x.flatten(1).typed(x.dtype, [x.shape[0], size])
    return _spread(x, [rows, columns], root)


def as_size(x: Any) -> Dim | None:
    """The value of a size, which may have been made a tensor of one element."""
    if isinstance(x, Tensor):
        made = op_name(x.node) == "tensor" and x.shape == (1,)
        return value_of(wrap(x.node.args[0])[0]) if made else None
    return value_of(x)


@RULES.add(lambda x, parts: Call("indexing.gather_nd", (x, parts.stack(-1))))
def stacked_indices(x: Tensor, parts: tuple[Tensor, ...], root: Tensor) -> Any:
    """Indexing broadcasts its operands itself, and needs them in no one tensor."""
    return x[_unexpanded(parts)]


@RULES.add(lambda: AnyCall(("index_put",)))
def stacked_targets(root: Tensor) -> Any:
    x, columns, *rest = wrap(root.node.args)
    unbound = inputs_of(columns, "unbind")
    stacked = unbound and inputs_of(unbound[0], "stack")
    if not unbound or not stacked or (unbound[1:], stacked[1]) != ((-1,), -1):
        return None
    if not isinstance(stacked[0], tuple | list):
        return None
    return x.index_put(_unexpanded(stacked[0]), *rest, **root.node.kwargs)


def _unexpanded(parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    plain = [args[0] if (args := inputs_of(p, "expand")) else p for p in parts]
    shapes = [part.shape for part in plain if part.shape is not None]
    whole = (
        len(shapes) == len(parts) and dims.broadcast_shapes(shapes) == parts[0].shape
    )
    return tuple(plain if whole else parts)


@RULES.add(lambda x, found, rows, width: x.flatten(0, 1)[found + rows * width])
def one_per_row(x: Tensor, found: Tensor, rows: Tensor, width: Any) -> Tensor | None:
    """`x[rows, found]`, where `found` is known to lie inside each row."""
    if op_name(found.node) not in ("argmax", "argmin") or (x.rank or 0) < 2:
        return None
    searched, axis = wrap(found.node.args[0]), found.node.kwargs.get("dim")
    if not isinstance(axis, int) or not meet(searched.dim_at(axis), x.dim_at(1)):
        return None
    if counting_axis(rows) is None or as_size(width) != x.dim_at(1):
        return None
    return x[rows, found]


@RULES.add(lambda x, index: x[index])
def in_order(x: Tensor, index: Tensor, root: Tensor) -> Tensor | None:
    """A fixed index that takes every element in turn only reshapes."""
    data, shape = index.stored, dims.static(root.shape)
    if not data or not shape or x.stored or data.dtype != torch.int64:
        return None
    if not x.info.is_tensor or x.dim_at(0) != data.numel:
        return None
    ordered = torch.equal(data.read().flatten(), torch.arange(data.numel))
    return x.reshape(*shape) if ordered else None


@RULES.add(lambda x, key: x[key])
def whole_ranges(x: Tensor, key: tuple[Tensor, ...], root: Tensor) -> Tensor | None:
    return _spread(x, list(key), root)


def _spread(x: Tensor, indices: list[Tensor], root: Tensor) -> Tensor | None:
    """`x` with new axes, if each of `indices` runs through one of its axes in turn."""
    if not x.shape or not root.shape or len(indices) != len(x.shape):
        return None
    axes: list[int] = []
    for index, size in zip(indices, x.shape, strict=True):
        axis = counting_axis(index)
        if axis is None or index.rank != root.rank or (axes and axis <= axes[-1]):
            return None
        if not meet(index.dim_at(axis), size) or root.shape[axis] != index.dim_at(axis):
            return None
        axes.append(axis)
    key = [ALL if axis in axes else None for axis in range(-len(root.shape), 0)]
    if any(
        item is None and dim != 1 for item, dim in zip(key, root.shape, strict=True)
    ):
        return None
    return indexed(x, key)


@RULES.add(
    lambda x, table, stop, w: x + table[either(stop, (ALL, stop))].embedding(w),
)
def positions(
    x: Tensor, table: Tensor, stop: slice, w: Tensor, root: Tensor
) -> Tensor | None:
    """A stored range that is cut to the length of `x` is a `torch.arange`.

    They differ only past the table's end, where either way fails.
    """
    length, data = stop.stop, table.stored
    if data is None or counting_axis(table) != -1 or w.dim_at(0) != data.numel:
        return None
    if not isinstance(length, Scalar) or stop.start or stop.step or (x.rank or 0) < 2:
        return None
    if not isinstance(size := length.info.value, Sym) or dims.lowest(size) < 0:
        return None
    looked_up = next(n for n in root.node.all_input_nodes if n is not x.node)
    cut = Tensor(looked_up.all_input_nodes[0])
    if not meet(x.dim_at(-2), size) or cut.dim_at(-1) == data.numel:
        return None
    with before(looked_up, cut.node):
        ids = call(torch.arange, length, device=DEVICE).typed(torch.int64, [length])
        notes(ids.node).unshared = True  # or a mask's range would become an argument
        ids = indexed(ids, [*[None] * (len(data.shape) - 1), ALL])
        ids.named("position_ids")
    with before(root.node, looked_up):
        embedded = call(F.embedding, ids, w)
    result: Tensor = x + embedded
    equate(root.node.graph, root.dim_at(-2), result.dim_at(-2), x.dim_at(-2))
    return result


@RULES.add(
    lambda x, ids, times, w: x + ids.unsqueeze(0).repeat((times, 1)).embedding(w),
)
def same_positions(x: Tensor, ids: Tensor, times: Any, w: Tensor, root: Tensor) -> Any:
    """The sum broadcasts one row of position embeddings over the batch."""
    if ids.rank != 1 or x.rank != 3 or not meet(x.dim_at(0), value_of(times)):
        return None
    looked_up = next(n for n in root.node.all_input_nodes if n is not x.node)
    with before(root.node, looked_up):
        embedded = call(F.embedding, ids, w)
    return x + embedded


@LATER.add(
    lambda: AnyCall(("add", "sub", "abs", "and_", "or_", *names_with(Trait.COMPARISON)))
)
def leading_axes_last(root: Tensor) -> Tensor | None:
    """Positions and masks need no leading axes of size 1, which broadcasting adds."""
    args = wrap(root.node.args)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if root.rank is None or root.node.kwargs or any(map(is_float, tensors)):
        return None
    if not any(map(_leading_axes, tensors)):
        return None
    plain = [_without_leading_axes(a) if isinstance(a, Tensor) else a for a in args]
    result = call(root.node.target, *plain)
    if result.rank is None:
        return None
    return indexed(result, [None] * (root.rank - result.rank) + [ALL] * result.rank)


@LATER.add(lambda: AnyCall(names_with(Trait.COMPARISON)))
def keys_against_queries(root: Tensor) -> Tensor | None:
    """A row of positions is compared with a column of them, in a causal mask."""
    keys, column = wrap(root.node.args)
    match inputs_of(column, "reshape"):
        case [Tensor() as queries, (-1, 1)] if isinstance(keys, Tensor):
            if op_name(keys.node) == op_name(queries.node) == "arange":
                notes(keys.node).role = notes(keys.node).role or "key_positions"
                return call(root.node.target, keys, queries[:, None])
    return None


def _leading_axes(x: Tensor) -> int:
    """How many new axes `x` starts with, if that is several and others follow."""
    key = full_key(x.node) or []
    count = next((at for at, item in enumerate(key) if item is not None), 0)
    return count if count > 1 and ALL in key else 0


def _without_leading_axes(x: Tensor) -> Tensor:
    if not (count := _leading_axes(x)):
        return x
    return indexed(wrap(x.node.args[0]), (full_key(x.node) or [])[count:])
