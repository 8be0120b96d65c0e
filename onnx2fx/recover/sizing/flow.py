"""Follows static sizes along the data flow, and writes down what each call demands.

A size is fixed unless a rule shows how it can change. So is all that touches a loop,
or a call without a rule.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.axes import axes_of
from onnx2fx.ir.axes.routes import Axes, Undecided
from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, bodies, info, layer, op_name, stored
from onnx2fx.ir.ops import Trait, has, op_named
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.sizing.estimates import Estimates
from onnx2fx.recover.sizing.system import Size, System, Unknown, fix, is_free, unify

Sizes = list[Size]
# It is called as the op is, after the flow and the node. It may raise `Undecided`.
Rule = Callable[..., None]
RULES: dict[str, Rule] = {}
LAYER_RULES: dict[type, Rule] = {}

# These take any size along the axes that they mix or reduce.
_ANY_SIZE = frozenset(
    """softmax log_softmax cumsum normalize flip sum mean amax amin logsumexp any all
    norm linalg_vector_norm var std var_mean std_mean argmax argmin max min""".split()
)
# A call may have other arguments or ranks than its rule is for.
_NO_RULE = (
    Undecided,
    AttributeError,
    TypeError,
    ValueError,
    LookupError,
    StopIteration,
)
_MEASURE_ONLY_DTYPES = ("to", "type_as")


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update((op_named(name).name, function) for name in names.split())
        return function

    return register


@dataclass(frozen=True)
class Kernel:
    """A call that has a learned matrix, filter or table."""

    node: fx.Node
    kind: Trait
    operand: fx.Node  # what it is applied to
    inputs: Sizes  # the axes that it sums over, or a table's rows
    outputs: Sizes


class Flow:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph, self.system = graph, System()
        self.shapes: dict[fx.Node, list[Sizes | None]] = {}  # for each part of a tuple
        self.tensors: dict[Stored, Sizes] = {}
        # The arguments of calls and of layers, with unknowns for the sizes among them.
        self.calls: dict[fx.Node, tuple[Any, ...]] = {}
        self.settings: dict[fx.Node | Layer, dict[str, Any]] = {}
        self.kernels: list[Kernel] = []
        self.attentions: list[tuple[Size, Size]] = []  # the queries' and keys' heads
        self.weights: set[fx.Node] = set()  # learned tensors, and views of them
        self.labels: set[fx.Node] = set()  # each `labels[scores.argmax(dim=1)]`
        self.estimates = Estimates()
        self.visit(graph)

    def visit(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            self._visit(node)

    def __getitem__(self, node: Any) -> Sizes:
        """The sizes of a tensor."""
        if not isinstance(node, fx.Node) or not _is_tensor(info(node)):
            raise Undecided
        return self.part(node, 0)

    def part(self, node: fx.Node, index: int) -> Sizes:
        if (sizes := self.shapes[node][index]) is None:
            raise Undecided
        return sizes

    def parts(self, node: fx.Node) -> list[Sizes]:
        return [self.part(node, index) for index in range(len(self.shapes[node]))]

    def of(self, data: Stored) -> Sizes:
        if data not in self.tensors:
            self.tensors[data] = [Unknown(size) for size in data.shape]
        return self.tensors[data]

    def static(self, node: fx.Node) -> Sizes:
        """A tensor's sizes, less those that are only a factor of an axis."""
        pairs = zip(self.shapes[node][0] or (), info(node).shape or (), strict=False)
        return [size if isinstance(dim, int) else None for size, dim in pairs]

    def fix(self, *nodes: fx.Node, part: int | None = None) -> None:
        for node in nodes:
            shapes = self.shapes[node] if part is None else [self.shapes[node][part]]
            fix(*(size for sizes in shapes for size in sizes or ()))

    def set(self, key: fx.Node | Layer, **sizes: Any) -> None:
        """Say which sizes a call's keywords are, or a layer's."""
        for name, size in sizes.items():
            known = self.settings.setdefault(key, {}).setdefault(name, size)
            if known is not size and isinstance(size, Unknown):
                unify(known, size)

    def _visit(self, node: fx.Node) -> None:
        known = info(node)
        self.estimates.learn(node)
        self.shapes[node] = [*map(self._unknowns, known.parts or [known])]
        if data := stored(node):
            self.shapes[node] = [self.of(data)]
            if data.learned:
                self.weights.add(node)
            elif not all(map(scores_behind, node.users)):
                self.fix(node)
        elif node.op not in ("placeholder", "output"):
            try:
                self._call(node)
            except _NO_RULE:
                self.fix(node, *node.all_input_nodes)
                self._fix_members(node)

    def _unknowns(self, known: Info) -> Sizes | None:
        if known.shape is None or not _is_tensor(known):
            return None
        values = map(self.estimates.factor, known.shape)
        return [None if value is None else Unknown(value) for value in values]

    def _call(self, node: fx.Node) -> None:
        called = layer(node)
        found = LAYER_RULES.get(called.cls) if called else RULES.get(op_name(node))
        if found:
            found(self, node, *node.args, **node.kwargs)
        elif called or bodies(node):
            raise Undecided
        else:
            self.follow(node)
        is_view = has(node, Trait.SELECTS | Trait.SPLIT | Trait.CAST)
        if is_view and all(n in self.weights for n in node.all_input_nodes):
            self.weights.add(node)

    def _fix_members(self, node: fx.Node) -> None:
        for each in (node, *(n for body in bodies(node) for n in all_nodes(body))):
            called = layer(each)
            for data in called.tensors.values() if called else [stored(each)]:
                fix(*self.of(data) if data else ())

    def follow(self, node: fx.Node, besides: Iterable[fx.Node] = ()) -> None:
        """By the op's axis rule: an axis that is kept has the size that it had."""
        name = op_name(node)
        if not any(map(self._has_sizes, (node, *node.all_input_nodes))):
            return
        if not isinstance(axes := axes_of(node), Axes):
            raise Undecided
        routed = {*besides, *(route.operand.node for route in axes.routes)}
        if name not in _MEASURE_ONLY_DTYPES:
            self.fix(*(n for n in node.all_input_nodes if n not in routed))
        for result in self.parts(node):
            if axes.rank != len(result):
                raise Undecided
            sources: list[Sizes] = [[] for _ in result]
            for route in axes.routes:
                for axis, size in enumerate(self[route.operand.node]):
                    to = route.to[axis]
                    if route.kept(axis) is None and name not in _ANY_SIZE:
                        fix(size, None if to is None else result[to])
                    elif to is not None and not (
                        axis in route.mixed and _reduces(node)
                    ):
                        sources[to].append(size)
            for size, given in zip(result, sources, strict=True):
                broadcast(size, given)

    def _has_sizes(self, node: fx.Node) -> bool:
        return any(any(sizes or ()) for sizes in self.shapes[node])


def scores_behind(node: fx.Node) -> fx.Node | None:
    """The `argmax`, if `node` looks its result up in a list of labels."""
    table, index = node.args if op_name(node) == "getitem" else (None, None)
    data = stored(table)
    is_list = data and len(data.shape) == 1 and data.dtype in (torch.int32, torch.int64)
    return index if is_list and op_name(index) == "argmax" else None  # type: ignore[return-value]


def _reduces(node: fx.Node) -> bool:
    return op_name(node) not in (
        "softmax",
        "log_softmax",
        "cumsum",
        "normalize",
        "flip",
    )


def broadcast(result: Size, operands: Sizes) -> None:
    """An operand's 1 stays 1, unless the result is 1 too and may grow with it."""
    ones = [size for size in operands if size and size.value == 1]
    others = [size for size in operands if size not in ones]
    if not others:
        ones, others = [], [*filter(is_free, ones)]
    fix(*ones, None if others else result)
    for size in others:
        unify(result, size)


def same(a: Sizes, b: Sizes) -> None:
    if len(a) != len(b):
        raise Undecided
    for pair in zip(a, b, strict=True):
        unify(*pair)


def _is_tensor(known: Info) -> bool:
    return known.is_tensor or known.containers == ("optional",)
