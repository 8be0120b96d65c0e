"""One step of lowering, with the labels on the axes of its operands."""

from collections.abc import Sequence

from torch import fx

from onnx2fx.ir.dims import Dim
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Tensor, Value
from onnx2fx.reliance.history import History, is_elementwise, is_unary, shape_of
from onnx2fx.reliance.ledger import NOTHING, Label, Ledger

Labels = Sequence[Label]


class Site:
    def __init__(
        self,
        step: Step,
        history: History,
        ledger: Ledger,
        known: dict[fx.Node, Labels],
        reads_sizes: bool,
    ) -> None:
        self.step, self.history, self.ledger, self.known = step, history, ledger, known
        self.reads_sizes = reads_sizes  # an operand was computed from declared sizes
        self.attributes = step.node.attributes
        self.before, self.after = shape_of(step.inputs[0]), shape_of(step.outputs[0])
        self.x = self.labels(step.inputs[0])

    def labels(self, value: Value | None) -> list[Label]:
        found = self.known.get(value.node, ()) if isinstance(value, Tensor) else ()
        rank = len(shape_of(value))
        return list(found) if len(found) == rank else [NOTHING] * rank

    def axes(self, value: Value | None) -> list[tuple[Dim, Label]]:
        return list(zip(shape_of(value), self.labels(value), strict=True))

    def enforce(self, label: Label, layout: bool = False) -> None:
        """Not in a branch or a loop, which may not run."""
        result = self.step.outputs[0]
        if isinstance(result, Tensor) and result.node.graph is self.history.graph:
            self.ledger.enforce(label, layout)

    def equate(self, axes: Sequence[tuple[Dim, Label]], layout: bool = False) -> Label:
        """Torch demands that these sizes agree, so a fixed one enforces the others."""
        joined = NOTHING.union(*(label for _, label in axes))
        if any(isinstance(size, int) and not label for size, label in axes):
            self.enforce(joined, layout)
        return joined

    def broadcast(self, operands: Sequence[Sequence[tuple[Dim, Label]]]) -> list[Label]:
        result = []
        for axis in range(-max(map(len, operands)), 0):
            axes = [each[axis] for each in operands if len(each) >= -axis]
            long = [each for each in axes if each[0] != 1]
            ones = NOTHING.union(*(label for _, label in axes))
            result.append(self.equate(long, layout=True) if long else ones)
        return result

    def is_batch(self, axis: int) -> bool:
        first = (t.axis for t in self.x[axis] if t.axis[1] == 0)
        one = any(self.ledger.declared[each] == 1 for each in first)
        return one and self.before[axis] == 1 and len(self.before) > 1

    def goes_straight_out(self, *through: str, alone: bool = False) -> bool:
        """Whether only elementwise steps, or these, lie between it and the outputs.

        If `alone`, they must take no other tensor.
        """

        def passes(step: Step) -> bool:
            return (is_unary if alone else is_elementwise)(
                step
            ) or step.node.op in through

        return not any(self.history.ends(self.step.node.outputs[0], passes))
