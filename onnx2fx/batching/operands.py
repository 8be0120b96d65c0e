"""Puts the batch size into the operands that have the exported one written in.

These are guesses, which `follow` judges. None changes a result at the exported size.
"""

from collections.abc import Sequence
from typing import Any

import torch

from onnx2fx.batching.constants import Shrinker
from onnx2fx.batching.grids import for_every_item
from onnx2fx.batching.places import KnownSizes, Place
from onnx2fx.ir import dims
from onnx2fx.ir.axes.routes import regrouped
from onnx2fx.ir.coerce import as_host, as_tensor, fixed
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.nodes import DEVICE, op_name
from onnx2fx.ir.scalars import read_size, value_of
from onnx2fx.ir.values import Host, Tensor, Value, call, info_of
from onnx2fx.reader.model import Node

Inputs = list[Value | None]

_TO_THE_END = 2**63 - 1
_BROADCASTING = frozenset(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean Where PRelu And Or Xor Equal Less "
    "Greater LessOrEqual GreaterOrEqual BitwiseAnd BitwiseOr BitwiseXor "
    "BitShift".split()
)
# All their operands have the batch, unless they work along its axis. With that axis.
_ALIGNED = {"Concat": 1, "GatherElements": 0, "ScatterElements": 0, "GridSample": 1}


class Adapter:
    def __init__(self, batch: Sym, count: int) -> None:
        self.batch, self.count = batch, count  # `count` is the exported size
        self.sizes, self.shrinker = KnownSizes(batch), Shrinker(count)
        # Of each size that the batch was merged into, the factor outside the batch.
        self.outer: dict[Dim, Dim] = {}
        self.example: Tensor | None = None  # the first tensor that has the batch

    def adapt(self, node: Node, inputs: Inputs) -> Inputs:
        if node.domain:
            return inputs
        if node.op == "Reshape" and len(inputs) == 2:
            inputs = [_before_squeeze(*inputs), inputs[1]]
        found = [(v, a) for v in inputs if (a := self._axis(v)) is not None]
        if node.op == "Slice" and len(inputs) >= 3:
            return [*inputs[:2], self._slice(*inputs[:4]), *inputs[3:]]
        if node.op == "Loop":
            return [*inputs[:2], *map(self._initial, inputs[2:])]
        if not found:
            return inputs
        inputs, (x, axis) = list(inputs), found[0]
        assert isinstance(x, Tensor) and x.rank
        self.example = x if self.example is None else self.example
        if node.op in _BROADCASTING or (node.op == "MatMul" and axis < x.rank - 2):
            return [self._fitted(v, axis - x.rank, x, expand=False) for v in inputs]
        if node.op in _ALIGNED:
            along = x.axis(node.attributes.get("axis", _ALIGNED[node.op]))
            return [self._fitted(v, axis, x) if axis != along else v for v in inputs]
        if x is not inputs[0]:
            return inputs
        if node.op == "Reshape" and len(inputs) == 2:
            inputs[1] = self._reshape(x, axis, inputs[1])
        elif node.op == "Expand":
            inputs[1] = self._listed(x, axis, inputs[1], axis - x.rank)
        elif node.op == "ScatterND" and (rows := inputs[1]) is not None:
            grid = for_every_item(x, axis, as_tensor(rows), self.count)
            if grid and x.dim_at(axis) == self.batch:
                inputs[1:] = [grid[0], self._fitted(inputs[2], grid[1], x)]
        elif node.op == "AffineGrid":
            inputs[1] = self._listed(x, axis, inputs[1], 0)
        elif node.op == "Resize" and len(inputs) == 4:
            axes = [x.axis(a) for a in node.attributes.get("axes") or range(x.rank)]
            if axis in axes:
                inputs[3] = self._listed(x, axis, inputs[3], axes.index(axis))
        elif node.op == "Squeeze" and self.count > 1:
            return self._squeeze(x, node, inputs)
        elif node.op == "Gemm" and axis == node.attributes.get("transA", 0):
            inputs[2:] = [self._fitted(v, -2, x, expand=False) for v in inputs[2:]]
        elif node.op in ("LSTM", "GRU", "RNN"):
            inputs[4:5] = [self._lengths(v, axis, x) for v in inputs[4:5]]
            inputs[5:7] = [self._fitted(v, axis, x) for v in inputs[5:7]]
        return inputs

    def _axis(self, value: Value | None) -> int | None:
        """The axis that holds the batch, alone or merged with others."""
        shape = value.shape if isinstance(value, Tensor) else None
        return next(iter(self.sizes.batch_axes(shape)), None)

    def _exported(self, dim: Dim | None) -> Dim:
        """A size that holds the batch, as it was in the file."""
        return dims.mul(self.sizes.per_item(dim) or 0, self.count)

    def _reshape(self, x: Tensor, axis: int, target: Value | None) -> Value | None:
        sizes, before = _items(target), x.shape or ()
        total = self._exported(dims.product(before))
        if not sizes or not total:
            return target
        after: list[Any] = [
            before[i] if size == 0 else value_of(size) for i, size in enumerate(sizes)
        ]
        if any(map(self.sizes.has_batch, after)):
            return target
        if -1 in after:
            others = dims.product(dim for dim in after if dim != -1)
            after[after.index(-1)] = dims.floordiv(total, others)
        outer = self.outer.get(before[axis], 1)
        if self.count == 1:
            place = _place(after, dims.mul(dims.product(before[:axis]), outer))
        else:
            place = regrouped(before, tuple(after), axis, outer, self.count)
        if place is None:
            return target
        index, outer = place
        each = dims.floordiv(after[index], self.count)
        self.outer[dims.mul(each, self.batch)] = outer
        if sizes[index] != -1:
            size = x.size(index) if sizes[index] == 0 else sizes[index]
            sizes[index] = read_size(self.batch, x.node, axis) * (size // self.count)
        return Host.of(sizes)

    def _listed(
        self, x: Tensor, axis: int, target: Value | None, at: int
    ) -> Value | None:
        """A list of sizes, of which the one `at` is to be that of `x` along `axis`."""
        sizes, exported = _items(target), self._exported(x.dim_at(axis))
        if not -len(sizes) <= at < len(sizes) or value_of(sizes[at]) != exported:
            return target
        sizes[at] = x.size(axis)
        return Host.of(sizes)

    def _slice(
        self,
        x: Value | None,
        starts: Value | None,
        ends: Value | None,
        axes: Value | None = None,
    ) -> Value | None:
        """`x[0:1]` took all of a batch of 1, and `table[:batch]` all of a table."""
        stops, begins = _items(ends), _items(starts)
        numbers = range(len(stops)) if axes is None else fixed(tuple(_items(axes)))
        shape = None if x is None else info_of(x).shape
        if not shape or not len(begins) == len(stops) == len(numbers or ()):
            return ends
        whole = []
        for at, axis in enumerate(numbers or ()):
            stop, size = value_of(stops[at]), shape[axis]
            if begins[at] != 0 or stop is None:
                continue
            if self.sizes.has_batch(size) != self.sizes.has_batch(stop):
                stop, size = self._exported(stop) or stop, self._exported(size) or size
                whole += [at] * (dims.lowest(dims.sub(stop, size)) >= 0)
        stops = [_TO_THE_END if at in whole else stop for at, stop in enumerate(stops)]
        return Host.of(stops) if whole else ends

    def _squeeze(self, x: Tensor, node: Node, inputs: Inputs) -> Inputs:
        """With no axes given, it would also remove a batch of 1."""
        others = [dim for dim in x.shape or () if not self.sizes.has_batch(dim)]
        if any(v is not None for v in inputs[1:]) or "axes" in node.attributes:
            return inputs
        if 1 not in others or dims.static(tuple(others)) is None:
            return inputs
        return [x, Host.of([a for a, dim in enumerate(x.shape or ()) if dim == 1])]

    def _lengths(self, value: Value | None, axis: int, x: Tensor) -> Value | None:
        whole = {value_of(length) for length in _items(value)} == {x.dim_at(1 - axis)}
        return value if whole else self._fitted(value, 0, x)

    def _initial(self, value: Value | None) -> Value | None:
        """A loop's state, if its first axis seems to be the batch."""
        rank = None if value is None else info_of(value).rank
        if self.count == 1 or self.example is None or (rank or 0) < 2:
            return value
        return self._fitted(value, 0, self.example)

    def _fitted(
        self, value: Value | None, axis: int, like: Tensor, expand: bool = True
    ) -> Value | None:
        """A constant such as a class token, with the batch of `like` along `axis`.

        Unless `expand`, an axis of size 1 is left to broadcast.
        """
        shape, at = None if value is None else info_of(value).shape, self._axis(like)
        if value is None or not shape or not -len(shape) <= axis < len(shape):
            return value
        assert at is not None
        axis, dim = axis % len(shape), like.dim_at(at) or 0
        each, outer = self.sizes.per_item(dim), self.outer.get(dim, 1)
        if shape[axis] != self._exported(dim) or outer != 1:
            return value
        if self.count == each == 1 and not expand:
            return value
        if each == 1 and (step := _step(value, self.count)):
            numbers = call(torch.arange, like.size(at), device=DEVICE)
            numbers = numbers.typed(torch.int64, [dim]) * step
            return numbers.reshape(*_with(-1, axis, shape))
        item: Tensor | None = as_tensor(value)
        if self.count > 1 and item is not None:
            item = self.shrinker.shrink(item, Place(axis, outer))
        if item is None or (each == 1 and not expand):
            return value if item is None else item
        batch = read_size(self.batch, like.node, at)
        if each == 1:
            return item.expand(*_with(batch, axis, [-1] * len(shape)))
        sizes = _with(dim, axis, shape)
        return item.repeat(*_with(batch, axis, [1] * len(shape))).typed(
            item.dtype, sizes
        )


def _before_squeeze(x: Value | None, target: Value | None) -> Value | None:
    """What to reshape in place of `x`, since a squeeze may have dropped the batch."""
    sizes = fixed(tuple(_items(target)))
    if isinstance(x, Tensor) and op_name(x.node) == "squeeze" and sizes and all(sizes):
        return Tensor(x.node.all_input_nodes[0])
    return x


def _step(value: Value, count: int) -> int:
    """If this is `arange(count) * step`, by which each item indexes itself; else 0."""
    numbers = (
        fixed(tuple(_items(value))) if info_of(value).dtype == torch.int64 else None
    )
    if not numbers or count == 1 or len(numbers) != count:
        return 0
    return (
        int(numbers[1]) if numbers == tuple(n * numbers[1] for n in range(count)) else 0
    )


def _with(item: Any, at: int, items: Sequence[Any]) -> list[Any]:
    return [*items[:at], item, *items[at + 1 :]]


def _items(value: Value | None) -> list[Any]:
    host = None if value is None else as_host(value)
    return list(host.items.flat) if host else []


def _place(shape: list[Dim], outside: Dim) -> tuple[int, Dim] | None:
    """The axis that takes a batch of 1, and its factor that lies outside the batch.

    A reshape keeps the order of the elements, so the sizes that come before the batch
    must still multiply to `outside`.
    """
    for axis, dim in enumerate(shape):
        left = dims.exact_quotient(outside, dims.product(shape[:axis]))
        if left is None or dims.exact_quotient(dim, left) is None:
            continue
        following = shape[axis + 1 :]
        # Between two axes, it joins the later, unless that one holds the features.
        if left == 1 or left != dim or (len(following) < 2 and following != [1]):
            return axis, left
    return None
