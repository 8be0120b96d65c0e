"""Axis rules for products, norms, resampling and recurrent layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from onnx2fx.ir.axes.general import broadcast, in_place, measuring
from onnx2fx.ir.axes.routes import (
    Axes,
    Operand,
    Outcome,
    Route,
    Undecided,
    aligned,
    operands_in,
    position,
)
from onnx2fx.ir.infer import dim_of


def matmul(a: Operand, b: Operand, *_: Any, **__: Any) -> Axes:
    lead = max(a.rank, b.rank, 2) - 2
    rows = [lead] if a.rank > 1 else []
    columns = [lead + len(rows)] if b.rank > 1 else []
    routes = (
        Route(a, (*range(lead + 2 - a.rank, lead), *rows, None)),
        Route(b, (*range(lead + 2 - b.rank, lead), None, *columns)),
    )
    return Axes(lead + len(rows) + len(columns), routes)


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Axes:
    outputs = [x.rank - 1] if weight.rank > 1 else []
    rank = x.rank - 1 + len(outputs)
    routes = [Route(x, (*range(x.rank - 1), None)), Route(weight, (*outputs, None))]
    return Axes(
        rank, (*routes, *(aligned(b, rank - b.rank) for b in operands_in(bias)))
    )


def einsum(equation: str, *operands: Operand) -> Axes:
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "." + "".join(
            sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        )
    spans = [
        x.rank - len(t.replace(".", "")) for t, x in zip(terms, operands, strict=True)
    ]

    def labels(term: str, span: int) -> list[str | int]:
        before, dots, after = term.partition(".")
        return [*before, *(range(-span, 0) if dots else ()), *after]

    result, routes = labels(right, max(spans)), []
    for term, span, x in zip(terms, spans, operands, strict=True):
        own = labels(term, span)
        to = (
            result.index(c) if c in result and own.count(c) == 1 else None for c in own
        )
        routes.append(Route(x, tuple(to)))
    return Axes(len(result), tuple(routes))


def attention(*args: Any, enable_gqa: bool = False, **kwargs: Any) -> Axes:
    return broadcast(operands_in(args, kwargs), 3 if enable_gqa else 2)


def trailing_norm(x: Operand, shape: Any, *_: Any, **__: Any) -> Axes:
    if not isinstance(shape, list | tuple):
        raise Undecided
    return in_place(x, range(-len(shape), 0))


def per_channel(x: Operand, *args: Any, **kwargs: Any) -> Axes:
    """Pointwise in `x`, with vectors that have a value for each index of its axis 1."""
    vectors = operands_in(args, kwargs)
    routes = (aligned(v, min(1, x.rank - v.rank)) for v in vectors)
    return Axes(x.rank, (aligned(x), *routes))


def batch_norm(x: Operand, *args: Any, **kwargs: Any) -> Axes:
    if any(value is True for value in (*args[4:5], kwargs.get("training"))):
        return in_place(x, range(x.rank))
    return per_channel(x, *args, **kwargs)


def scaled(
    x: Operand, *args: Any, axis: int = 1, block_size: int = 0, **kwargs: Any
) -> Axes:
    """Quantisation, with scales and zero points: one in all, per index or per block."""
    others = operands_in(args, kwargs)
    if block_size:
        return Axes(x.rank, tuple(aligned(v, 0, x.axes(axis)) for v in [x, *others]))
    routes = (aligned(v, position(axis, x.rank)) for v in others if v.rank)
    return Axes(x.rank, (aligned(x), *routes))


def resize(
    x: Operand, axes: Any = (), scales: Any = (), sizes: Any = (), **options: Any
) -> Axes:
    listed, roi, amounts = (
        axes or range(x.rank),
        options.get("roi", ()),
        scales or sizes,
    )
    if "policy" in options or fx.Node in map(type, (listed, roi, amounts)):
        return in_place(x, listed)
    changed = []
    for index, (axis, amount) in enumerate(zip(listed, amounts, strict=True)):
        same = amount == 1 if scales else dim_of(amount) == x.shape[axis]
        if not same or tuple(roi[index :: len(listed)]) not in ((), (0, 1)):
            changed.append(axis)
    return in_place(x, changed)


def pad_axes(x: Operand, pads: Any, axes: Any = None, *_: Any, **__: Any) -> Axes:
    """`pads` has all the starts, then all the ends."""
    listed = range(x.rank) if axes is None else axes
    if isinstance(pads, list | tuple) and isinstance(listed, Sequence):
        amounts = zip(listed, pads, pads[len(listed) :], strict=False)
        listed = [axis for axis, *ends in amounts if ends != [0, 0]]
    return in_place(x, listed)


def only(x: Operand, axis: int, to: int) -> Route:
    """One axis of `x` is kept."""
    return Route(x, tuple(to if a == axis else None for a in range(x.rank)))


def per_sample(extra: int = 0, rank: int | None = None) -> Callable[..., Axes]:
    """Every tensor operand has the samples along its first axis, as the result does.

    The result has this `rank`, or `extra` more axes than the first operand.
    """

    def rule(*args: Any, **kwargs: Any) -> Axes:
        operands = operands_in(args, kwargs)
        routes = tuple(only(x, 0, 0) for x in operands)
        return Axes(rank or operands[0].rank + extra, routes)

    return rule


def loss(
    x: Operand, target: Operand, *_: Any, reduction: str = "mean", **__: Any
) -> Axes:
    if reduction != "none":
        return Axes(0)
    scores = Route(x, (0, None, *range(1, target.rank)))
    return Axes(target.rank, (scores, aligned(target)), broadcasts=False)


def rotary(x: Operand, cos: Operand, sin: Operand, **_: Any) -> Axes:
    tables = (only(table, 0, 0) for table in (cos, sin) if table.rank == 3)
    return Axes(4, (aligned(x, 0, [2, 3]), *tables))


def visible_keys(query: Operand, key: Operand, *args: Any, **kwargs: Any) -> Axes:
    limits = tuple(only(x, 0, 0) for x in operands_in(args, kwargs))
    return measuring(Axes(None, limits), query, key)


def linear_attention(*args: Any, history: bool = False, **kwargs: Any) -> Outcome:
    outputs = per_sample()(*args, **kwargs)
    return outputs, Axes(None) if history else per_sample(rank=4)(*args, **kwargs)


def recurrent_layer(
    x: Operand, states: Any = None, *, batch_first: bool = False, **_: Any
) -> Outcome:
    """`nn.LSTM`, `nn.GRU` and `nn.RNN`: the outputs, then the last states."""
    return _recurrence(x, int(not batch_first), operands_in(states), [])


def recurrent_helper(x: Operand, *_: Any, **given: Any) -> Outcome:
    states = operands_in(given.get("h0"), given.get("c0"))
    outputs, last = _recurrence(x, 1, states, operands_in(given.get("lengths")))
    # The outputs are [time, directions, batch, features].
    moved = (replace(r, to=tuple(a and 2 for a in r.to)) for r in outputs.routes)
    return Axes(4, tuple(moved), broadcasts=False), last, last


def _recurrence(
    x: Operand, axis: int, states: list[Operand], lengths: list[Operand]
) -> tuple[Axes, Axes]:
    def into(to: int) -> Axes:
        routes = [only(x, axis, to), *(only(state, 1, to) for state in states)]
        return Axes(3, (*routes, *(only(n, 0, to) for n in lengths)), broadcasts=False)

    return into(axis), into(1)


def reverse_prefixes(x: Operand, lengths: Operand, batch_first: bool) -> Axes:
    routes = aligned(x, 0, [int(batch_first)]), aligned(lengths, int(not batch_first))
    return Axes(x.rank, routes)
