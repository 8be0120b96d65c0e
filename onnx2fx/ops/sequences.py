"""Sequences, as lists that are never changed in place, and optionals."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir import containers, dims
from onnx2fx.ir.coerce import Int, as_number, as_numbers, as_tensor, items_of
from onnx2fx.ir.containers import is_vacant, item_of, join, sequence_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import host_call, value_of
from onnx2fx.ir.types import to_info
from onnx2fx.ir.values import Host, Tensor, Value, call, info_of
from onnx2fx.ops.registry import op
from onnx2fx.reader.dtypes import narrow_type, torch_dtype
from onnx2fx.runtime import sequences

_MAX_UNPACKED = 16


def known_as(value: Tensor, known: Info) -> Tensor:
    notes(value.node).type = known
    return value


def length_of(sequence: Tensor) -> Any:
    items = _items(sequence)
    return host_call(len, sequence, low=0) if items is None else len(items)


def _items(sequence: Tensor) -> list[Tensor] | None:
    """The items of a list that is written out, which then need not be built."""
    item_of(sequence.info)
    nodes = containers.written_items(sequence.node)
    return None if nodes is None else list(map(Tensor, nodes))


def _listed(items: Sequence[Tensor], empty: Info) -> Tensor:
    known = join([item.info for item in items]) if items else empty
    return known_as(call(list, list(items)), sequence_of(known))


def _checked(position: int, length: int, end: int) -> int:
    if not -length <= position < end:
        raise InvalidModelError(f"a sequence of {length} has no position {position}")
    return position + length if position < 0 else position


@op("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Tensor:
    return _listed([], Info(torch_dtype(dtype), narrow=narrow_type(dtype)))


@op("SequenceConstruct")
def construct(first: Tensor, *others: Tensor) -> Tensor:
    return _listed([first, *others], first.info)


@op("SequenceLength")
def length(sequence: Tensor) -> Host:
    return Host.of(length_of(sequence))


@op("SequenceAt")
def at(sequence: Tensor, position: Int) -> Tensor:
    items = _items(sequence)
    if items is not None and isinstance(position, int):
        return items[_checked(position, len(items), len(items))]
    return known_as(sequence[position], item_of(sequence.info))


@op("SequenceInsert")
def insert(sequence: Tensor, item: Tensor, position: Int | None = None) -> Tensor:
    items = _items(sequence)
    if items is not None and (position is None or isinstance(position, int)):
        count = len(items)
        place = count if position is None else _checked(position, count, count + 1)
        items.insert(place, item)
        return _listed(items, item.info)
    both = [item_of(sequence.info), item.info]
    known = sequence_of(join(both, both[1:] if is_vacant(sequence.node) else both))
    if position is None:
        result = call(operator.concat, sequence, [item])
    elif position == 0:
        result = call(operator.concat, [item], sequence)
    else:
        before, after = sequence[:position], sequence[position:]
        head = call(operator.concat, before.like(sequence), [item])
        result = call(operator.concat, known_as(head, known), after.like(sequence))
    return known_as(result, known)


@op("SequenceErase")
def erase(sequence: Tensor, position: Int = -1) -> Tensor:
    items = _items(sequence)
    if items is not None and isinstance(position, int):
        del items[_checked(position, len(items), len(items))]
        return _listed(items, item_of(sequence.info))
    if position in (0, -1):
        return (sequence[:-1] if position else sequence[1:]).like(sequence)
    return call(sequences.without_item, sequence, position).like(sequence)


@op("ConcatFromSequence")
def concat(sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    items, item = _items(sequence), item_of(sequence.info)
    function = torch.stack if new_axis else torch.cat
    result = call(function, items or sequence, **({"dim": axis} if axis else {}))
    if result.rank is not None:
        return result
    item = join([each.info for each in items]) if items else item
    if item.shape is None:
        return known_as(result, item)
    shape: list[dims.Dim] = list(item.shape)
    rank = len(shape) + bool(new_axis)
    if not -rank <= axis < rank:
        raise InvalidModelError(f"axis {axis} is out of range for rank {rank}")
    if new_axis:
        shape.insert(axis % rank, len(items) if items else dims.fresh())
    else:
        shape[axis] = dims.fresh()
    return known_as(result, replace(item, shape=tuple(shape)))


@op("SplitToSequence")
def split(
    x: Tensor, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    total = x.dim_at(axis)
    along = {"dim": axis} if axis else {}

    def part(size: dims.Dim | None) -> Info:
        if x.shape is None:
            return x.info
        shape = list(x.shape)
        kept = [dims.fresh() if size is None else size]
        at = x.axis(axis)
        shape[at : at + 1] = kept if keepdims or split is not None else []
        return replace(x.info, shape=tuple(shape))

    if split is not None and info_of(split).rank is None:
        result = call(sequences.split_by, x, as_tensor(split), axis)
        return known_as(result, sequence_of(part(None)))
    lengths: list[dims.Dim | None] | None = None
    if split is not None and info_of(split).rank:
        sizes, each = as_numbers(split), None
        if (numbers := items_of(sizes)) is not None:
            lengths = list(map(value_of, numbers))
        parts = x.split(list(sizes) if isinstance(sizes, tuple) else sizes, **along)
    else:
        size = 1 if split is None else as_number(split)
        each = 1 if size == 1 else None
        if isinstance(size, int) and size < 1:
            raise InvalidModelError(f"can't split into parts of size {size}")
        if isinstance(total, int) and isinstance(size, int):
            starts = range(0, total, size)[: _MAX_UNPACKED + 1]
            lengths = [min(size, total - start) for start in starts]
        if split is None and not keepdims:
            parts = x.unbind(**along)
        elif total is not None and dims.lowest(total) > 0:
            parts = x.split(size, **along)
        else:
            result = call(sequences.split_evenly, x, size, axis)
            return known_as(result, sequence_of(part(each)))
    if lengths is not None and len(lengths) <= _MAX_UNPACKED:
        parts.typed(parts=tuple(map(part, lengths)))
        return _listed(parts.unpack(len(lengths)), part(each))
    known = sequence_of(part(each))
    return known_as(call(list, known_as(parts, known)), known)


@op("Optional")
def optional(x: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    if x is not None:
        return x
    if type is None:
        raise InvalidModelError("an empty optional needs its type")
    known = to_info(type, lambda _: dims.fresh())
    known = replace(known, shape=None, containers=("optional", *known.containers))
    return known_as(call(containers.absent), known)


@op("OptionalHasElement")
def has_element(x: Value | None = None) -> Host:
    if not isinstance(x, Tensor) or x.info.containers[:1] != ("optional",):
        return Host.of(x is not None, torch.bool)
    if x.node.target is containers.absent:
        return Host.of(False, torch.bool)
    return Host.of(host_call(operator.is_not, x, None, dtype=torch.bool), torch.bool)


@op("OptionalGetElement")
def get_element(x: Value) -> Value:
    if not isinstance(x, Tensor) or x.info.containers[:1] != ("optional",):
        return x
    if x.node.target is containers.absent:
        raise InvalidModelError("the optional is empty")
    known = replace(x.info, containers=x.info.containers[1:])
    return known_as(call(containers.present, x), known)
