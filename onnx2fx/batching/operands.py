"""Puts the batch size into the operands that have a 1 in its place."""

from collections.abc import Sequence
from typing import Any

import torch

from onnx2fx.graph import dims
from onnx2fx.graph.coerce import as_host, as_tensor, fixed
from onnx2fx.graph.dims import Dim, Sym
from onnx2fx.graph.scalars import read_size, value_of
from onnx2fx.graph.values import Host, Tensor, Value, info_of
from onnx2fx.reader.model import Node

Inputs = list[Value | None]

_TO_THE_END = 2**63 - 1


class Adapter:
    def __init__(self, batch: Sym) -> None:
        self.batch = batch
        # Of each size that the batch was merged into, the factor outside the batch.
        self.outer: dict[Dim, Dim] = {}

    def adapt(self, node: Node, inputs: Inputs) -> Inputs:
        axes = [self._axis(value) for value in inputs]
        if node.domain or all(axis is None for axis in axes):
            return inputs
        inputs, x, axis = list(inputs), inputs[0], axes[0]
        if node.op == "Concat":
            return self._concat(inputs, node.attributes.get("axis", 1))
        if not isinstance(x, Tensor) or x.shape is None or axis is None:
            return inputs
        if node.op == "Reshape" and len(inputs) == 2:
            inputs[1] = self._reshape(x, axis, inputs[1])
        elif node.op == "Resize" and len(inputs) == 4:
            inputs[3] = self._resize(x, axis, inputs[3], node.attributes.get("axes"))
        elif node.op == "Slice" and len(inputs) >= 3:
            inputs[2] = self._slice(x, axis, *inputs[1:4])
        elif node.op in ("LSTM", "GRU", "RNN"):
            states = slice(5, 7)
            inputs[states] = [self._expanded(v, axis, x) for v in inputs[states]]
        return inputs

    def _has_batch(self, dim: Dim | None) -> bool:
        terms = dim.terms if isinstance(dim, Sym) else ()
        return any(self.batch.atom in atoms for atoms, _ in terms)

    def _axis(self, value: Value | None) -> int | None:
        """The axis that holds the batch, alone or merged with others."""
        shape = (value.shape or ()) if isinstance(value, Tensor) else ()
        return next((i for i, dim in enumerate(shape) if self._has_batch(dim)), None)

    def _reshape(self, x: Tensor, axis: int, target: Value | None) -> Value | None:
        sizes, before = _items(target), x.shape or ()
        each = dims.exact_quotient(dims.product(before), self.batch)
        if not sizes or each is None:
            return target
        after: list[Any] = [
            before[i] if size == 0 else value_of(size) for i, size in enumerate(sizes)
        ]
        if any(map(self._has_batch, after)):
            return target
        if -1 in after:
            others = dims.product(dim for dim in after if dim != -1)
            after[after.index(-1)] = dims.floordiv(each, others)
        outside = dims.mul(dims.product(before[:axis]), self.outer.get(before[axis], 1))
        if (place := _place(after, outside)) is None:
            return target
        index, outer = place
        self.outer[dims.mul(after[index], self.batch)] = outer
        if sizes[index] != -1:
            size = after[index] if sizes[index] == 0 else sizes[index]
            sizes[index] = read_size(self.batch, x.node, axis) * size
        return Host.of(sizes)

    def _resize(
        self, x: Tensor, axis: int, target: Value | None, axes: Sequence[int] | None
    ) -> Value | None:
        sizes = _items(target)
        listed = [x.axis(each) for each in axes or range(len(sizes))]
        if axis not in listed or self._per_item(x, axis) != sizes[listed.index(axis)]:
            return target
        sizes[listed.index(axis)] = x.size(axis)
        return Host.of(sizes)

    def _slice(
        self,
        x: Tensor,
        axis: int,
        starts: Value | None,
        ends: Value | None,
        axes: Value | None = None,
    ) -> Value | None:
        """`x[0:1]` took the whole batch."""
        stops, begins = _items(ends), _items(starts)
        numbers = range(len(stops)) if axes is None else fixed(tuple(_items(axes)))
        listed = [x.axis(each) for each in numbers or ()]
        if axis not in listed or not len(begins) == len(stops) == len(listed):
            return ends
        at = listed.index(axis)
        if begins[at] != 0 or stops[at] != self._per_item(x, axis):
            return ends
        stops[at] = _TO_THE_END
        return Host.of(stops, torch.int64)

    def _concat(self, parts: Inputs, along: int) -> Inputs:
        """Such as a class token, which was stored with a batch of 1."""
        for like in parts:
            axis = self._axis(like)
            if isinstance(like, Tensor) and axis not in (None, like.axis(along)):
                assert axis is not None
                return [self._expanded(part, axis, like) for part in parts]
        return parts

    def _expanded(self, value: Value | None, axis: int, like: Tensor) -> Value | None:
        shape = None if value is None else info_of(value).shape
        if value is None or not shape or len(shape) != like.rank or shape[axis] != 1:
            return value
        sizes = [like.size(axis) if i == axis else -1 for i in range(len(shape))]
        return as_tensor(value).expand(*sizes)

    def _per_item(self, x: Tensor, axis: int) -> Dim | None:
        return dims.exact_quotient(x.dim_at(axis) or 0, self.batch)


def _items(value: Value | None) -> list[Any]:
    host = None if value is None else as_host(value)
    return list(host.items.flat) if host else []


def _place(shape: list[Dim], outside: Dim) -> tuple[int, Dim] | None:
    """The axis that takes the batch, and its factor that lies outside the batch.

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
