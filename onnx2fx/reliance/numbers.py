"""Follows the declared sizes that `Shape` and `Size` turned into plain numbers."""

import math

from onnx2fx.ir import dims
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Value
from onnx2fx.reliance.history import History, setting, shape_of
from onnx2fx.reliance.ledger import NOTHING, Label, Ledger
from onnx2fx.reliance.sites import Site

# A tensor that was made for one size fails to meet one of another, or broadcasts.
# These make such tables, from the operands at this position and after.
_MAKE_TABLES = {
    "ConstantOfShape": 0,
    "Range": 0,
    "Expand": 1,
    "Tile": 1,
    "Slice": 1,
    "Resize": 1,
    "Reshape": 1,
}
# A table's size needn't agree with anything in the operands from this position on.
_TAKE_ANY_TABLE = {"Concat": 0, "Gather": 1, "GatherElements": 1, "GatherND": 1}
_TAKE_SHAPES = ("Reshape", "Expand", "Split")
_MAX_LISTED = 64


class Numbers:
    def __init__(self, history: History, ledger: Ledger) -> None:
        self.history, self.ledger = history, ledger
        # By ONNX name: a label for each element, or one for them all.
        self.labels: dict[str, list[Label]] = {}
        self.tables: set[str] = set()

    def reach(self, step: Step) -> bool:
        return any(name in self.labels for name in step.node.inputs)

    def read(self, site: Site) -> None:
        """A `Shape` or a `Size`."""
        axes = site.axes(site.step.inputs[0])
        labels = [label if isinstance(size, int) else NOTHING for size, label in axes]
        if site.step.node.op == "Size":
            labels = [NOTHING.union(*labels)]
        start, end = site.attributes.get("start"), site.attributes.get("end")
        self._set(site.step, labels[start:end])

    def compute(self, step: Step) -> None:
        """A step that takes no tensor which comes from an input."""
        node = step.node
        given = [self._items(step, slot) for slot in range(len(node.inputs))]
        everything = NOTHING.union(*(label for each in given for label in each))
        count = _count(step.outputs[0])
        picking = not any(any(each) for each in given[1:]) and len(given[0]) > 1
        sized = node.op in _MAKE_TABLES and any(
            map(any, given[_MAKE_TABLES[node.op] :])
        )
        if node.op.startswith("Reduce") and set(shape_of(step.outputs[0])) <= {1}:
            labels = [everything]  # a number again, such as a table's sum
        elif sized or not self.tables.isdisjoint(node.inputs):
            self.tables.update(node.outputs)
            labels = [everything]
        elif node.op == "Concat":
            labels = [label for each in given for label in each]
        elif node.op in ("Gather", "Slice") and picking:
            labels = _picked(step, given[0]) or [everything]
        elif all(len(each) in (1, count) for each in given):
            columns = (each * (count // len(each)) for each in given)
            labels = [NOTHING.union(*row) for row in zip(*columns, strict=True)]
        else:
            labels = [everything]
        self._set(step, labels)

    def use(self, step: Step) -> None:
        """A step that takes such a tensor, and so fixes the numbers in the code."""
        op = step.node.op
        for slot, name in enumerate(step.node.inputs):
            labels = self.labels.get(name, [])
            meets = name in self.tables and slot < _TAKE_ANY_TABLE.get(op, math.inf)
            if meets or (slot and op in _TAKE_SHAPES):
                continue
            if op == "Resize":
                call = self.history.call(step, "interpolate")
                same = shape_of(step.inputs[0]) == shape_of(step.outputs[0])
                if same or (call and "scale_factor" in call.kwargs):
                    continue
                labels = labels[2:] or labels
            if op == "Slice" and slot == 2 and _keeps_end(step):
                continue
            self.ledger.rely(NOTHING.union(*labels))

    def finish(self) -> None:
        for name in self.history.outputs & self.labels.keys():
            self.ledger.rely(NOTHING.union(*self.labels[name]))

    def _set(self, step: Step, labels: list[Label]) -> None:
        if any(labels):
            whole = len(step.outputs) > 1
            found = [NOTHING.union(*labels)] if whole else labels
            self.labels.update(dict.fromkeys(step.node.outputs, found))

    def _items(self, step: Step, slot: int) -> list[Label]:
        labels = self.labels.get(step.node.inputs[slot], [NOTHING])
        count = _count(step.inputs[slot])
        return labels if len(labels) == count else [NOTHING.union(*labels)] * count


def _count(value: Value | None) -> int:
    """The number of elements, or 1 if they aren't told apart."""
    shape = dims.static(shape_of(value))
    count = math.prod(shape) if shape and len(shape) == 1 else 1
    return count if 0 < count <= _MAX_LISTED else 1


def _picked(step: Step, labels: list[Label]) -> list[Label]:
    if step.node.op == "Gather":
        picks = setting(step, 1) or []
        inside = all(
            isinstance(p, int) and -len(labels) <= p < len(labels) for p in picks
        )
        return [labels[pick] for pick in picks] if inside else []
    bounds = (
        setting(step, 1, "starts"),
        setting(step, 2, "ends"),
        setting(step, 4) or [1],
    )
    numbers = [each[0] for each in bounds if each and isinstance(each[0], int)]
    return labels[slice(*numbers)] if len(numbers) == len(bounds) else []


def _keeps_end(step: Step) -> bool:
    """Whether a slice ends where its axis does, and so is printed with no end."""
    shape, ends = shape_of(step.inputs[0]), setting(step, 2) or []
    axes = setting(step, 3) or range(len(ends))
    pairs = zip(axes, ends, strict=False)
    return bool(shape) and all(isinstance(a, int) and shape[a] == e for a, e in pairs)
