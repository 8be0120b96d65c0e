"""Builds a loop node, and finds what stays true of its values on every trip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from onnx2fx.ir import control, dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import as_tensor
from onnx2fx.ir.containers import is_vacant, join, sequence_of
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import DEVICE
from onnx2fx.ir.notes import notes
from onnx2fx.ir.scalars import Scalar, lowest, read_size, value_of
from onnx2fx.ir.values import Host, Tensor, Value, call, info_of
from onnx2fx.ops.control.bodies import Body, add_control_node, host_numbers
from onnx2fx.ops.control.counting import counts_trips, is_unchanged, limit_in
from onnx2fx.runtime.sequences import stack_trips

Condition = bool | Scalar | Tensor
_CONDITION = Info()  # it may be a bool on one trip and a tensor on the next
# From the trip's number and the carried values: whether to go on, and the results.
Iteration = Callable[[Scalar, list[Value]], tuple[Condition, Sequence[Value]]]


@dataclass(frozen=True)
class Gathered:
    """The list of one result of every trip."""

    items: Tensor
    item: Info  # its sizes from outside the loop are the same on every trip
    count: Dim

    def stack(self, axis: int = 0, declared: Info | None = None) -> Tensor:
        """One tensor. `declared` shapes an empty one, if nothing better is known."""
        item, along = self.item, {"dim": axis} if axis else {}
        shape: list[Dim] | None = None if item.shape is None else list(item.shape)
        if dims.lowest(self.count) > 0:
            result = call(torch.stack, self.items, **along)
        else:
            outline = (declared or item).shape if shape is None else shape
            stated = declared and declared.shape
            if not stated or len(stated) != len(outline or ()):
                stated = (0,) * len(outline or ())
            sizes = tuple(map(_size_at_hand, outline or (), stated))
            if shape is not None:
                pairs = zip(shape, sizes, strict=True)
                shape = [d if value_of(s) == d else dims.fresh() for d, s in pairs]
            options = {"dtype": item.dtype, "device": DEVICE}
            result = call(stack_trips, self.items, sizes, **along, **options)
        if shape is not None:
            shape.insert(range(len(shape) + 1)[axis], self.count)
        return result.typed(item.dtype, shape, narrow=item.narrow)


@dataclass(frozen=True)
class _Assumption:
    """What a carried value is taken to be at the start of every trip."""

    known: Info
    varying: frozenset[int] = frozenset()  # axes whose size differs between trips
    low: float | None = None  # set for one host number: its lower bound
    vacant: bool = False

    @classmethod
    def of(cls, value: Value) -> "_Assumption":
        host = host_numbers(value)
        if host and host.items.size == 1:
            return cls(info_of(host), low=_bound(host))
        vacant = isinstance(value, Tensor) and is_vacant(value.node)
        return cls(info_of(value), vacant=vacant)

    def widened(self, value: Value) -> "_Assumption":
        """The least that must be given up for `value` to fit as well."""
        other = _Assumption.of(value)
        if self.low is not None and other.low is not None and self.known == other.known:
            return replace(self, low=min(self.low, other.low))
        shaped = [each.known for each in (self, other) if not each.vacant]
        known = join([self.known, other.known], shaped)
        if known.shape is None:
            return _Assumption(known, vacant=not shaped)
        before = shaped[0].shape or ()
        changed = {axis for axis, dim in enumerate(before) if dim != known.shape[axis]}
        return _Assumption(replace(known, shape=before), self.varying | changed)

    def new_info(self) -> Info:
        """An `Info` whose varying sizes equal no others."""
        if self.low is not None:
            whole = self.known.dtype == torch.int64
            value = dims.fresh(low=self.low) if whole else None
            return Info(self.known.dtype, (), host=True, value=value)
        if self.known.shape is None:
            return self.known
        axes = enumerate(self.known.shape)
        shape = (dims.fresh() if axis in self.varying else dim for axis, dim in axes)
        return replace(self.known, shape=tuple(shape))

    def pack(self, value: Value) -> Any:
        """`value` as the node carries it."""
        host = None if self.low is None else host_numbers(value)
        return host.items.item() if host else as_tensor(value)

    def unpack(self, carried: Tensor) -> Value:
        if self.low is None:
            return carried
        assert self.known.dtype
        shape = dims.static(self.known.shape) or ()
        return Host(np.full(shape, Scalar(carried.node), object), self.known.dtype)


def repeat(
    trips: Any, start: Condition, initial: Sequence[Value], step: Iteration
) -> tuple[list[Value], list[Gathered]]:
    """Run `step` up to `trips` times (None is for ever), while it says to go on.

    The body is lowered for the initial values, and again with fewer assumptions until
    its results fit them too. If some prove to stay the same or to count the trips, it
    is lowered once more in that knowledge, and so if its condition only counts trips.
    """
    horizon, warnings = dims.fresh().ages[0], active().warnings
    count = len(warnings)
    assumed = [_Assumption.of(value) for value in initial]
    conditional = start is not True
    unchanged: set[int] = set()
    counters: set[int] = set()
    is_counted = False
    while True:
        del warnings[count:]
        body = Body.new()
        with body.builder.activate():
            trip, carried = _parameters(body, conditional, assumed)
            given = [initial[i] if i in unchanged else v for i, v in enumerate(carried)]
            for i in counters:
                given[i] = _counter(trip, info_of(initial[i]))
            proceed, results = step(trip, given)
            limit = limit_in(start, proceed, trip) if trips is None else None
        proceed = is_counted or proceed
        kept, items = list(results[: len(assumed)]), results[len(assumed) :]
        for i in unchanged:
            kept[i] = carried[i]
        widened = [a.widened(value) for a, value in zip(assumed, kept, strict=True)]
        if widened == assumed and (conditional or proceed is True):
            if limit is not None and (size := _size_at_hand(limit, None)) is not None:
                trips, start, conditional, is_counted = size, True, False, True
                continue
            if unchanged or counters:
                break
            rows = list(enumerate(zip(initial, carried, kept, strict=True)))
            unchanged = {i for i, row in rows if is_unchanged(*row[1:])}
            counters = {i for i, row in rows if counts_trips(*row)}
            if not (unchanged or counters):
                break
            conditional, proceed = start is not True, True
        assumed, conditional = widened, conditional or proceed is not True

    with body.builder.activate():
        outgoing = [a.pack(value) for a, value in zip(assumed, kept, strict=True)]
        tensors = [as_tensor(item) for item in items]
    captures = body.finish([proceed] * conditional + outgoing + tensors)
    incoming = [a.pack(value) for a, value in zip(assumed, initial, strict=True)]
    infos = [_seen_from_outside(tensor.info, horizon) for tensor in tensors]
    parts = add_control_node(
        control.loop,
        (
            trips,
            conditional,
            [start] * conditional + incoming,
            len(items),
            [],
            captures,
        ),
        [body],
        [_CONDITION] * conditional
        + [each.new_info() for each in assumed]
        + [sequence_of(known) for known in infos],
    )[conditional:]
    finals = [each.unpack(part) for each, part in zip(assumed, parts, strict=False)]
    finals = [initial[i] if i in unchanged else v for i, v in enumerate(finals)]
    made = _trips_made(trips, start, conditional)
    lists = zip(parts[len(assumed) :], infos, strict=True)
    return finals, [Gathered(part, known, made) for part, known in lists]


def _parameters(
    body: Body, conditional: bool, assumed: Sequence[_Assumption]
) -> tuple[Scalar, list[Value]]:
    trip = body.builder.placeholder(
        Info(torch.int64, (), host=True, value=dims.fresh())
    )
    if conditional:
        body.builder.placeholder(_CONDITION)
    carried = []
    for each in assumed:
        node = body.builder.placeholder(each.new_info())
        notes(node).vacant = each.vacant
        carried.append(each.unpack(Tensor(node)))
    return Scalar(trip), carried


def _counter(trip: Scalar, known: Info) -> Host:
    assert known.dtype
    return Host(np.full(dims.static(known.shape) or (), trip, object), known.dtype)


def _bound(host: Host) -> float:
    """Only the sign is tracked, so that a counter settles at once."""
    return (
        0 if host.dtype == torch.bool or lowest(host.items.item()) >= 0 else -math.inf
    )


def _seen_from_outside(known: Info, horizon: int) -> Info:
    """`known` without the sizes that were born inside the loop."""
    if known.shape is None:
        return known
    shape = (
        dims.fresh() if isinstance(dim, Sym) and max(dim.ages) >= horizon else dim
        for dim in known.shape
    )
    return replace(known, shape=tuple(shape))


def _trips_made(trips: Any, start: Condition, conditional: bool) -> Dim:
    low = 1 if trips is None else lowest(trips)
    if isinstance(trips, int) and not conditional:
        return max(trips, 0)
    if not conditional and low >= 0 and (value := value_of(trips)) is not None:
        return value
    return dims.fresh(low=start is True and low >= 1)


def _size_at_hand(dim: Dim, default: Dim | None) -> Any:
    """The size if something outside the loop has it."""
    if isinstance(dim, int):
        return dim
    if origin := active().origin(dim):
        return read_size(dim, *origin)
    node = active().integer(dim)
    return Scalar(node) if node else default
