"""Sees a plain `for` in a `while`, as TensorFlow writes every loop.

Such a loop carries its weights round unchanged, counts its own trips, and tests that
count against a limit, which may be the loop's own too.
"""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.coerce import literal
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.scalars import Proxy, value_of
from onnx2fx.ir.values import Host, Tensor, Value, info_of

_COUNTS = (torch.int32, torch.int64)
_HOLD_COUNTS = (*_COUNTS, torch.float32, torch.float64)


def is_unchanged(before: Value, after: Value) -> bool:
    node = _node(before)
    same_type = info_of(before) == info_of(after)
    return same_type and node is not None and node is _node(after)


def counts_trips(initial: Value, before: Value, after: Value) -> bool:
    """Whether a carried value starts at 0, and grows by 1 on each trip."""
    node = _node(after)
    if info_of(initial).dtype not in _COUNTS or literal(initial) != 0:
        return False
    return bool(node and op_name(node) == "add" and node.args == (_node(before), 1))


def is_implied(condition: Any, trip: Any, trips: Any) -> bool:
    """Whether `condition` holds whenever the limit allows the trip of this number."""
    number, limit = value_of(trip), value_of(trips)
    if number is None or limit is None or not isinstance(condition, Proxy):
        return False
    pending: list[Any] = [condition.node]
    seen = set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if op_name(node) == "and_":
            pending += [part for part in node.args if part is not True]
            continue
        low, high = map(_count, node.args if op_name(node) == "lt" else (None, None))
        if low is None or high is None:
            return False
        if dims.lowest(dims.sub(dims.sub(high, low), dims.sub(limit, number))) < 0:
            return False
    return True


def limit_in(start: Any, proceed: Any, trip: Any) -> Dim | None:
    """The `n` of a loop that starts if `0 < n`, and goes on while `trip + 1 < n`."""
    number, limit = _sides(proceed)
    if limit is None or number != value_of(trip + 1):
        return None
    starts = dims.lowest(limit) > 0 if start is True else _sides(start) == (0, limit)
    return limit if starts else None


def _sides(test: Any) -> tuple[Dim | None, ...]:
    is_less = isinstance(test, Proxy) and op_name(test.node) == "lt"
    return tuple(map(_count, test.node.args if is_less else (None, None)))


def _count(value: Any) -> Dim | None:
    """The whole number that `value` is, be it in a tensor or a float."""
    while op_name(value) in ("tensor", "to") and info(value).dtype in _HOLD_COUNTS:
        value = value.args[0]
    if stored(value):
        value = literal(Tensor(value))
    if isinstance(value, fx.Node):
        return info(value).value
    return int(value) if isinstance(value, int | float) and value % 1 == 0 else None


def _node(value: Value) -> fx.Node | None:
    is_number = isinstance(value, Host) and value.items.size == 1
    item = literal(value) if is_number else value
    return item.node if isinstance(item, Proxy) else None
