"""Windows: those that slide over a signal or an image, and those of attention."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.keys import ALL, spelled_out
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.passes.edit import inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import either
from onnx2fx.passes.predicates import is_float
from onnx2fx.passes.simplify.indexing import piece_of
from onnx2fx.passes.simplify.views import axis_order, is_reshape, permuted

RULES = Rules()
# For after `patches`, which begins with two such lookups, and after attention is fused.
LATER = Rules()
_MAX_STEPS = 8
_KEEPS_ROWS = Trait.PERMUTE | Trait.LINEAR | Trait.ATTENTION | Trait.SPLIT | Trait.INDEX
_ZERO_PADDING = (("constant", None), ("constant", 0))


@dataclass(frozen=True)
class _Lookup:
    """`x` indexed along `axis` by the matrix of `row * down + column * across`."""

    x: Tensor
    axis: int
    rows: dims.Dim
    columns: dims.Dim
    down: int
    across: int

    def counts(self, length: int, step: int) -> tuple[dims.Dim, dims.Dim]:
        """How many windows of this `length` fit: at least one, or else maybe none."""
        starts = dims.sub(self.x.dim_at(self.axis) or 0, length - 1)
        stop = dims.opaque("max", starts, 0)
        some, any_ = (dims.add(each, step - 1) for each in (starts, stop))
        return dims.floordiv(some, step), dims.floordiv(any_, step)


def _lookup(picked: Any) -> _Lookup | None:
    args = inputs_of(picked, "getitem")
    if not args or not args[0].info.is_tensor or not args[0].rank:
        return None
    key = enumerate(spelled_out(args[1], args[0].rank))
    used = [(axis, item) for axis, item in key if item != ALL]
    if len(used) != 1 or not isinstance(index := used[0][1], Tensor):
        return None
    if index.rank != 2 or index.info.dtype != torch.int64:
        return None
    steps = _steps(index)
    if not steps or not index.shape or min(steps) < 1:
        return None
    return _Lookup(args[0], used[0][0], index.shape[0], index.shape[1], *steps)


def _steps(index: Tensor) -> tuple[int, int] | None:
    """What a matrix that starts at 0 grows by, from each row and column to the next."""
    if terms := inputs_of(index, "add"):
        found = {s[0]: s[1] for term in terms if (s := _ramp(term))}
        return (found[-2], found[-1]) if len(found) == 2 else None
    if not (data := index.stored) or not data.foldable or not data.numel:
        return None
    values = data.read()
    down, across = (int(v[1]) if len(v) > 1 else 1 for v in (values[:, 0], values[0]))
    rows, columns = (torch.arange(size, device="cpu") for size in data.shape)
    regular = torch.equal(values, rows[:, None] * down + columns * across)
    return (down, across) if regular else None


def _ramp(x: Any) -> tuple[int, int] | None:
    """The one axis of a row or column that counts from 0, and its step."""
    if not isinstance(x, Tensor) or not x.shape:
        return None
    long = [axis for axis, dim in enumerate(x.shape, -len(x.shape)) if dim != 1]
    if len(long) == 1 and x.stored and x.rank == 2 and (steps := _steps(x)):
        return long[0], steps[long[0]]
    while is_reshape(x.node):
        x = wrap(x.node.args[0])
    if len(long) != 1 or op_name(x.node) != "arange":
        return None
    start, _, step = (
        (0, *x.node.args, 1) if not x.node.args[1:] else (*x.node.args, 1)[:3]
    )
    return (long[0], step) if start == 0 and isinstance(step, int) else None


@RULES.add(
    lambda x, key, a, b, sizes: either(
        x[key].permute(a), x[key].transpose(a, b)
    ).reshape(sizes)
)
def patches(x: Tensor, root: Tensor) -> Tensor | None:
    """`F.unfold`, as exporters write it: a lookup of rows, and then of columns."""
    turned: Tensor = wrap(root.node.args[0])
    rows, columns = _lookup(x), _lookup(wrap(turned.node.args[0]))
    if not rows or not columns or axis_order(turned.node) != (0, 1, 2, 4, 3, 5):
        return None
    if (rows.axis, columns.axis) != (2, 4) or not used_once(x) or not is_float(x):
        return None
    both, image = (rows, columns), rows.x
    for each in both:
        if not isinstance(each.rows, int):
            return None
        # Where no patch fits, `F.unfold` raises, as it did before it was exported.
        length = each.down * (each.rows - 1) + 1
        if each.columns not in each.counts(length, each.across):
            return None
    options = {
        "dilation": _pair(each.down for each in both),
        "padding": 0,
        "stride": _pair(each.across for each in both),
    }
    if (args := inputs_of(image, "pad")) and args[2:] in _ZERO_PADDING:
        pads = [*args[1], 0, 0] if isinstance(args[1], tuple | list) else []
        fixed = all(type(pad) is int and pad >= 0 for pad in pads) and not any(pads[4:])
        if pads and fixed and pads[0] == pads[1] and pads[2] == pads[3]:
            image, options["padding"] = args[0], _pair((pads[2], pads[0]))
    options = {k: v for k, v in options.items() if v != int(k != "padding")}
    flat = call(F.unfold, image, _pair(each.rows for each in both), **options)
    shape = turned.shape or ()
    flat.typed(x.dtype, [shape[0], dims.product(shape[1:4]), dims.product(shape[4:])])
    if root.rank == 3 and (root.shape or ())[:2] == (flat.shape or ())[:2]:
        return flat
    return flat.reshape(*wrap(root.node.args[1:]))


def _pair(values: Any) -> Any:
    first, second = values
    return first if first == second else (first, second)


@LATER.add(lambda x, key: x[key])
def frames(root: Tensor) -> Tensor | None:
    """A matrix of indices whose rows are all the windows of an axis."""
    found = _lookup(root)
    if not found or found.across != 1 or not isinstance(found.columns, int):
        return None
    if found.columns < 2 or found.rows != found.counts(found.columns, found.down)[0]:
        return None
    windows = _unfolded(found.x, found.axis, found.columns, found.down, found.rows)
    last, after = (root.rank or 0) - 1, found.axis + 1
    return permuted(windows, [*range(after), last, *range(after, last)])


@RULES.add(lambda parts, dim: parts.stack(dim))
def stacked_frames(parts: tuple[Tensor, ...], dim: int, root: Tensor) -> Tensor | None:
    """The same, as one slice for each window. All may be permuted alike."""
    orders = {axis_order(part.node) for part in parts}
    if len(parts) < 2 or len(orders) > 1 or not root.rank:
        return None
    order = orders.pop()
    slices = [p.node.all_input_nodes[0] if order else p.node for p in parts]
    pieces = list(filter(None, map(piece_of, slices)))
    if len(pieces) < len(parts) or len({node.args[0] for node in slices}) > 1:
        return None
    x, (axis, first, drops) = wrap(slices[0].args[0]), pieces[0]
    size, step = len(first), pieces[1][1].start
    starts = range(0, x.dim_at(axis) - size + 1, step or 1)
    if drops or pieces != [(axis, range(at, at + size), False) for at in starts]:
        return None
    axes = [x.rank if each == axis else each for each in order or range(x.rank)]
    axes.insert(dim % root.rank, axis)
    return permuted(_unfolded(x, axis, size, step, len(parts)), axes)


def _unfolded(x: Tensor, axis: int, size: int, step: int, count: dims.Dim) -> Tensor:
    shape = [*(x.shape or ()), size]
    shape[axis] = count
    return x.unfold(-1 if axis + 1 == x.rank else axis, size, step).typed(
        x.dtype, shape
    )


@RULES.add(
    lambda x, wide, mask, sizes: (x.reshape(wide) + mask).reshape(sizes), anchor="add"
)
def mask_per_window(
    x: Tensor, wide: tuple[Any, ...], mask: Tensor, root: Tensor
) -> Tensor | None:
    """Scores whose windows are taken out of the batch only to get a mask each."""
    apart = wrap(root.node.args[0]).shape
    if not x.shape or not apart or not root.shape or x.rank != root.rank:
        return None
    if not mask.shape or not x.shape[1:] == root.shape[1:] == apart[2:]:
        return None
    if not any(op_name(user) == "softmax" for user in root.node.users):
        return None
    shape = (1,) * (len(apart) - len(mask.shape)) + mask.shape
    if (
        len(wide) != len(apart)
        or apart[1] == 1
        or shape[:2] != (1, apart[1])
        or wide[0] == -1
    ):
        return None
    if not all(dim in (1, size) for dim, size in zip(shape, apart, strict=True)):
        return None
    if mask.stored and mask.stored.foldable and not mask.stored.initializer:
        # Each block made this mask for itself, before equal computations were shared.
        mask = constant(mask.stored.read().reshape(dims.static(shape[1:]) or ()))
    elif mask.rank == len(apart):
        mask = mask[0]
    if wide[0] != 1:
        repeated = mask.repeat(wide[0], *[1] * (len(x.shape) - 1))
        mask = repeated.typed(mask.dtype, [x.shape[0], *shape[2:]])
    result: Tensor = x + mask
    return result


@LATER.add(lambda x, sizes: x.reshape(sizes))
def any_number_of_windows(x: Tensor, sizes: tuple[Any, ...]) -> Tensor | None:
    """`-1` for `batch * 64`, which would keep blocks of other sizes from one class."""
    if not sizes[1:] or not _are_fixed(sizes[1:]) or not isinstance(sizes[0], Scalar):
        return None
    count = sizes[0].node
    if op_name(count) != "mul" or len(count.all_input_nodes) != 1:
        return None
    # An earlier reshape must refuse the wrong sizes that this one would now accept.
    earlier = _last_reshape(x)
    return x.reshape(-1, *sizes[1:]) if earlier and _are_fixed(earlier[1:]) else None


def _last_reshape(x: Tensor) -> tuple[Any, ...] | None:
    """The sizes of the reshape from which `x` has its rows."""
    for _ in range(_MAX_STEPS):
        if args := inputs_of(x, "reshape"):
            return args[1] if isinstance(args[1], tuple) else None
        if not has(x.node, _KEEPS_ROWS):
            break
        x = wrap(x.node.args[0])
    return None


def _are_fixed(sizes: tuple[Any, ...]) -> bool:
    return all(type(size) is int and size > 0 for size in sizes)
