"""The steps of lowering that matter to an output, beside the calls that they left."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx

from onnx2fx.ir.coerce import as_host
from onnx2fx.ir.dims import Shape
from onnx2fx.ir.nodes import all_nodes, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Tensor, Value, info_of
from onnx2fx.reader.model import Node

BROADCASTING = frozenset(
    "Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Where PRelu Equal Less Greater"
    " LessOrEqual GreaterOrEqual BiasGelu".split()
)
ELEMENTWISE = BROADCASTING | frozenset(
    "Identity Cast CastLike Dropout Clip Not Neg Abs Sign Floor Ceil Round Sqrt Exp Log"
    " Erf Sin Cos Reciprocal Relu LeakyRelu Elu Selu Gelu Sigmoid HardSigmoid HardSwish"
    " Tanh Softplus QuantizeLinear DequantizeLinear".split()
)


class History:
    def __init__(self, program: Program) -> None:
        self.graph = program.graph
        self.outputs = {port.name for port in program.model.graph.outputs}
        self._inputs = {port.name for port in program.model.graph.inputs}
        needed = {p.name for each in program.model.graph.walk() for p in each.outputs}
        self.steps: list[Step] = []
        self.users: defaultdict[str, list[Step]] = defaultdict(list)
        for step in reversed(program.steps):
            if not needed.isdisjoint(step.node.outputs):
                self.steps.append(step)
                for name in filter(None, step.node.inputs):
                    needed.add(name)
                    self.users[name].append(step)
        self.steps.reverse()
        self._calls: defaultdict[Node | None, list[fx.Node]] = defaultdict(list)
        for node in all_nodes(program.graph):
            self._calls[notes(node).origin].append(node)

    def call(self, step: Step, *names: str) -> fx.Node | None:
        """The step's call of one of these, unless it was fused or dropped."""
        return next((n for n in self._calls[step.node] if op_name(n) in names), None)

    def ends(self, name: str, passes: Callable[[Step], bool]) -> Iterator[str]:
        """The operators that a value reaches past such steps; "" for an output."""
        pending, seen = [name], {name}
        while pending:
            if (name := pending.pop()) in self.outputs:
                yield ""
            for step in self.users[name]:
                if not passes(step):
                    yield step.node.op
                    continue
                pending += set(step.node.outputs) - seen
                seen.update(step.node.outputs)

    def sole_results(self, start: Step) -> list[Shape] | None:
        """The shapes of the outputs that follow from a step; None if other data joins
        it on the way."""
        own, other, shapes = set(start.node.outputs), set(self._inputs), []
        for step in self.steps:
            node = step.node
            if step is start or not own.isdisjoint(node.inputs):
                if step is not start and not other.isdisjoint(node.inputs):
                    return None
                own.update(filter(None, node.outputs))
                named = zip(node.outputs, step.outputs, strict=False)
                shapes += [shape_of(y) for name, y in named if name in self.outputs]
            elif not other.isdisjoint(node.inputs):
                other.update(filter(None, node.outputs))
        return shapes


def is_elementwise(step: Step) -> bool:
    return step.node.op in ELEMENTWISE


def is_unary(step: Step) -> bool:
    """Elementwise, on one tensor and perhaps some constants."""
    return is_elementwise(step) and sum(isinstance(x, Tensor) for x in step.inputs) == 1


def shape_of(value: Value | None) -> Shape:
    """Empty if the rank is unknown, or if the value is no tensor."""
    known = None if value is None else info_of(value)
    return (known.shape or ()) if known and known.is_tensor else ()


def setting(step: Step, slot: int, name: str = "") -> list[Any] | None:
    """The numbers in an operand, or in the attribute that older opsets have for it.

    Empty if there is neither, and None if they are in a run-time tensor.
    """
    if name in step.node.attributes:
        return list(step.node.attributes[name])
    if slot >= len(step.inputs) or step.inputs[slot] is None:
        return []
    host = as_host(step.inputs[slot])
    return list(host.items.flat) if host else None
