"""Brings `x[key] = value` back to the form that it had before it was exported."""

import math
import operator
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.coerce import literal
from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.infer import dim_of
from onnx2fx.ir.keys import ALL, Key, shortest_key, spelled_out
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call, constant
from onnx2fx.passes.edit import inputs_of, same_module, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, Pattern, either
from onnx2fx.passes.predicates import fill_of
from onnx2fx.passes.simplify.indexing import composed, full_key, indexed, is_fixed
from onnx2fx.passes.simplify.views import axis_order, is_reshape, permuted

RULES = Rules()
_NAME = "assignment.assigned"
_MAX_SKIPPED = 32  # assignments that a read looks past
_HALF_RANGE = 6e4  # a larger number can't be assigned to a model in half precision
_FILLS = ("0", "1", "0.0", "1.0")  # as text, which tells -0.0 apart
_ENDLESS = 2**62


def _assigned(x: Pattern, key: Pattern, value: Pattern) -> Pattern:
    return Call(_NAME, (x, key, value))


def _assign(x: Tensor, key: Key, value: Any) -> Tensor:
    return call(assigned, x, shortest_key(key), value)


def _parts(x: Any) -> tuple[Tensor, Key, Any] | None:
    args = inputs_of(x, _NAME)
    return (args[0], spelled_out(args[1], args[0].rank), args[2]) if args else None


@RULES.add(_assigned)
def plain_value(x: Tensor, key: Any, value: Tensor) -> Tensor | None:
    """An assignment broadcasts its value, and takes a number too."""
    items, source = spelled_out(key, x.rank or 0), value
    while is_reshape(source.node):
        source = wrap(source.node.args[0])
    number = _number(source)
    if number is not None and not _HALF_RANGE < abs(number) < math.inf:
        return _assign(x, items, number)
    if has(value.node, Trait.EXPAND):
        return _assign(x, items, wrap(value.node.args[0]))
    if source is value or source.shape is None or value.shape is None:
        return None
    shape, given = _trimmed(_expanded_to(source) or source.shape), _trimmed(value.shape)
    # If a reshape keeps all sizes but one, then it keeps that too.
    if len(shape) == len(given) and sum(map(operator.ne, shape, given)) < 2:
        return _assign(x, items, source)
    if given != _region(x, items):
        return None
    for other in _keeping_axes(items), _dropping_axes(items, x.shape or ()):
        if shape == _region(x, other):
            return _assign(x, other, source)
    return None


def _expanded_to(x: Tensor) -> Shape | None:
    """The sizes that ONNX's Expand asks for, which `x` has if it fits the slice."""
    both: Any = x.node.args[-1] if has(x.node, Trait.EXPAND) else None
    if op_name(both) != "broadcast_shapes" or not isinstance(both.args[1], tuple):
        return None
    return tuple(map(dim_of, both.args[1]))


@RULES.add(_assigned)
def filled_start(x: Tensor, key: Any, value: Any) -> Tensor | None:
    """A stored tensor of zeros or ones is made in place of its copy."""
    if not x.stored or not x.shape or repr(number := _number(x)) not in _FILLS:
        return None
    fill = torch.ones if number else torch.zeros
    return call(
        assigned, call(fill, *x.shape, dtype=x.dtype, device=DEVICE), key, value
    )


def _number(x: Tensor) -> Any:
    while has(x.node, Trait.EXPAND):
        x = wrap(x.node.args[0])
    if not (data := x.stored) or not data.foldable or data.numel < 2:
        return fill_of(x)
    values = data.read().flatten()
    raw = values.contiguous().view(torch.uint8).view(data.numel, -1)
    if data.narrow or not raw.eq(raw[0]).all():
        return None
    return literal(constant(values[:1]))


def _trimmed(shape: Shape) -> Shape:
    """Without the leading ones, which an assignment ignores."""
    return shape[next((i for i, dim in enumerate(shape) if dim != 1), len(shape)) :]


def _region(x: Tensor, key: Key) -> Shape | None:
    shape = indexed(x, key).shape
    return shape and _trimmed(shape)


def _keeping_axes(key: Key) -> Key:
    return [slice(i or None, i + 1 or None) if type(i) is int else i for i in key]


def _dropping_axes(key: Key, shape: Shape) -> Key:
    picks = map(_picks, key, shape)
    return [
        run[0]
        if item != ALL and isinstance(size, int) and run and not run[1:]
        else item
        for item, run, size in zip(key, picks, shape, strict=True)
    ]


def _picks(item: Any, size: Dim) -> range | None:
    """The indices that an item takes, or more if the size is unknown."""
    if not is_fixed(item):
        return None
    part: slice = _keeping_axes([item])[0]
    if isinstance(size, int):
        return range(size)[part]
    from_start = (part.start or 0) >= 0 and (part.stop or 0) >= 0
    return range(_ENDLESS)[part] if from_start else None


def _are_apart(a: Key, b: Key, shape: Shape) -> bool:
    for one, other in zip(map(_picks, a, shape), map(_picks, b, shape), strict=True):
        if one and other:
            in_turn = one.step == other.step and (one[0] - other[0]) % one.step
            if in_turn or one[-1] < other[0] or other[-1] < one[0]:
                return True
    return False


def _before_writes(x: Tensor, key: Key, reader: fx.Node | None = None) -> Tensor:
    """`x` without its last assignments, which leave `x[key]` as it is."""
    earlier = x
    for _ in range(_MAX_SKIPPED):
        parts = _parts(earlier)
        if not parts or not _are_apart(key, parts[1], x.shape or ()):
            return earlier
        if reader and not same_module(reader, earlier.node):
            return earlier
        earlier = parts[0]
    return x


@RULES.add(lambda x, a, value, b: _assigned(x, a, value)[b], shared=True)
def read_elsewhere(root: Tensor) -> Tensor | None:
    """Reading from the original lets all the assignments go into one copy."""
    x, key = wrap(root.node.args[0]), full_key(root.node)
    if key is None:
        return None
    earlier = _before_writes(x, [i for i in key if i is not None], root.node)
    return None if earlier is x else indexed(earlier, key)


@RULES.add(lambda x, key, part, a, b: _assigned(x, key, _assigned(part, a, b)))
def through_a_slice(x: Tensor, key: Any, root: Tensor) -> Tensor | None:
    """A slice that is taken out, assigned to, and put back."""
    outer, part, writes = spelled_out(key, x.rank or 0), wrap(root.node.args[2]), []
    while used_once(part) and (parts := _parts(part)):
        part, inner, value = parts
        writes.append((composed(outer, inner, list(x.shape or ())), value))
    if not _is_part(part, x, outer) or any(k is None for k, _ in writes):
        return None
    for whole, value in reversed(writes):
        x = _assign(x, whole or [], value)
    return x


def _is_part(part: Tensor, x: Tensor, key: Key) -> bool:
    """Whether `part` is `x[key]`."""
    if (taken := full_key(part.node)) is None or None in taken:
        return False
    source: Tensor = wrap(part.node.args[0])
    if source.shape != x.shape or not all(map(_is_same, taken, key, x.shape or ())):
        return False
    return _before_writes(source, key).node is _before_writes(x, key).node


def _is_same(a: Any, b: Any, size: Dim) -> bool:
    if type(a) is not type(b):
        return False
    picks = _picks(a, size)
    return picks == _picks(b, size) if picks else _nodes(a) == _nodes(b)


def _nodes(item: Any) -> list[Any]:
    parts = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return [getattr(part, "node", part) for part in parts]


@RULES.add(
    lambda x, key, value, a, b: either(
        _assigned(x, key, value).permute(a), _assigned(x, key, value).transpose(a, b)
    )
)
def along_any_axis(x: Tensor, key: Any, value: Any, root: Tensor) -> Tensor | None:
    """ScatterND indexes the first axes, so exporters bring another to the front."""
    there, back = axis_order(x.node), axis_order(root.node)
    if not there or not back or [there[axis] for axis in back] != sorted(back):
        return None
    items = spelled_out(key, len(back))
    kept = [axis for axis, item in enumerate(items) if isinstance(item, slice)]
    if isinstance(value, Tensor):
        if value.rank is None or value.rank > len(kept):
            return None
        value = indexed(value, [None] * (len(kept) - value.rank) + [ALL] * value.rank)
        value = permuted(value, [kept.index(axis) for axis in back if axis in kept])
    return _assign(wrap(x.node.args[0]), [items[axis] for axis in back], value)
