"""Finds the nodes of a branch's two bodies that make the same call."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import control
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import bodies, info, layer, op_name, stored
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import signature
from onnx2fx.recover.dataflow import weights

_MIN_SHARED = 3  # calls with weights; fewer read better as two plain bodies
_MAX_COMPARED = 2**23  # items of a fixed tensor that each body has a copy of


def operands(node: fx.Node) -> list[fx.Node]:
    """With repeats, in an order that is the same for two equal calls."""
    found: list[fx.Node] = []
    fx.map_arg((node.args, sorted(node.kwargs.items())), found.append)
    return found


def picks_result(node: fx.Node) -> bool:
    return op_name(node) == "getitem" and info(operands(node)[0]).parts is not None


class Twins:
    def __init__(self, branch: fx.Node) -> None:
        self.branch, self.bodies = branch, bodies(branch)
        self.outer = {
            inner: outer
            for body in self.bodies
            for inner, outer in control.captures(branch, body).items()
        }
        self.calls = [
            [node for node in body.nodes if node.op.startswith("call")]
            for body in self.bodies
        ]
        self.twin: dict[fx.Node, fx.Node] = {}  # both ways
        self.key: Callable[[Stored | Layer], Hashable] = cache(self._key)

    def pair_up(self) -> bool:
        """Whether the bodies share most of their weights."""
        weighted = [defaultdict[Hashable, list[fx.Node]](list) for _ in self.bodies]
        for table, calls in zip(weighted, self.calls, strict=True):
            for node in calls:
                if not bodies(node) and (used := _weights(node)):
                    table[_form(node), *map(self.key, used)].append(node)
        for key, nodes in weighted[0].items():
            for first, second in zip(nodes, weighted[1].get(key, ()), strict=False):
                self._pair(first, second)
        fewest = min(sum(map(len, table.values())) for table in weighted)
        if len(self.twin) // 2 < max(_MIN_SHARED, fewest / 2):
            return False
        self._pair_equals()
        self._pair_operands()
        self._pair_equals()
        return True

    def identity(self, node: fx.Node) -> Hashable:
        """Equal for two bodies' nodes that become one value."""
        if data := stored(node):
            return self.key(data)
        if node.op == "placeholder":
            return self.outer.get(node)
        return self.twin.get(node, node) if node.graph is self.bodies[0] else node

    def _pair(self, first: fx.Node, second: fx.Node) -> None:
        self.twin[first], self.twin[second] = second, first

    def _unpaired(self, side: int) -> Iterator[fx.Node]:
        return (n for n in self.calls[side] if n not in self.twin and not bodies(n))

    def _call(self, node: fx.Node) -> Hashable:
        called = layer(node)
        return _form(node), called and self.key(called)

    def _pair_equals(self) -> None:
        """The same call on the same values."""

        def whole(node: fx.Node) -> Hashable:
            return self._call(node), *map(self.identity, operands(node))

        waiting = defaultdict[Hashable, list[fx.Node]](list)
        for node in self._unpaired(1):
            waiting[whole(node)].append(node)
        for node in self._unpaired(0):
            if others := waiting[whole(node)]:
                self._pair(node, others.pop(0))

    def _pair_operands(self) -> None:
        """The same call, on any values, for the same operand of a pair."""
        outputs = tuple(body.output_node() for body in self.bodies)
        pending: list[Any] = [
            (n, self.twin[n]) for n in self.calls[0] if n in self.twin
        ]
        pending += [outputs] * (_form(outputs[0]) == _form(outputs[1]))
        free = {*self._unpaired(0), *self._unpaired(1)}
        while pending:
            for pair in zip(*map(operands, pending.pop()), strict=True):
                if free.issuperset(pair) and self._may_pair(*pair):
                    self._pair(*pair)
                    free.difference_update(pair)
                    pending.append(pair)

    def _may_pair(self, first: fx.Node, second: fx.Node) -> bool:
        # An `if` can't choose between two tuples, nor well between two weights.
        if picks_result(first) or _weights(first) or _weights(second):
            return False
        if info(first).host or self._call(first) != self._call(second):
            return False
        # Sharing the call must not leave more values to choose between.
        pairs = zip(operands(first), operands(second), strict=True)
        differing = {
            pair
            for pair in pairs
            if self.identity(pair[0]) != self.identity(pair[1])
            and self._call(pair[0]) != self._call(pair[1])
        }
        return len(differing) < 2 or op_name(first) == "scaled_dot_product_attention"

    def _key(self, member: Stored | Layer) -> Hashable:
        """Equal for each body's own copy of one tensor or layer."""
        if isinstance(member, Layer):
            tensors = ((slot, self.key(data)) for slot, data in member.tensors.items())
            return member.cls, repr(member.arguments), member.training, *tensors
        if not member.foldable or not 0 < member.numel <= _MAX_COMPARED:
            return member.name, member.recipe
        data = member.read().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        name = member.name if member.initializer else ""
        return name, member.dtype, member.narrow, member.shape, data


def _weights(node: fx.Node) -> list[Stored | Layer]:
    """Learned tensors and layers, or else the integers of a quantised weight."""
    packed = (
        data
        for data in map(stored, node.all_input_nodes)
        if data and data.initializer and data.dtype.itemsize == 1 and data.shape[1:]
    )
    return weights(node) or list(packed)


def _form(node: fx.Node) -> Hashable:
    """The call without its operands."""
    *form, _ = signature.of_node(node, lambda _: None, False)  # less a shown rank
    return *form, info(node).rank
