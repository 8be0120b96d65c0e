"""Finds where a declared rank, or a size's declared name, decided what is printed."""

from collections.abc import Iterator

from torch import fx

from onnx2fx.ir.dims import Sym
from onnx2fx.ir.nodes import info
from onnx2fx.ir.requirements import Rank, SameSize
from onnx2fx.ir.scalars import value_of
from onnx2fx.ir.steps import Step
from onnx2fx.ir.values import Tensor
from onnx2fx.reliance.history import (
    History,
    is_elementwise,
    is_unary,
    setting,
    shape_of,
)

_KEEP_RANK = ("MatMul", "Softmax", "LogSoftmax", "LayerNormalization")
_ENFORCE_RANK = ("Conv", "BatchNormalization", "LSTM", "GRU", "RNN")


def ranks(history: History, inputs: dict[int, fx.Node]) -> Iterator[Rank]:
    sources = {node: {index} for index, node in inputs.items()}
    relied, enforced = set[int](), set[int]()
    for step in history.steps:
        operands = [
            x for x in step.inputs if isinstance(x, Tensor) and x.node in sources
        ]
        if not operands:
            continue
        x, result = step.inputs[0], step.outputs[0]
        if is_elementwise(step) or step.node.op in _KEEP_RANK:
            if isinstance(result, Tensor):
                deciding = (sources[o.node] for o in operands if o.rank == result.rank)
                sources.setdefault(result.node, set().union(*deciding))
        elif x is operands[0] and x.rank is not None:
            if step.node.op in _ENFORCE_RANK or history.call(step, "permute"):
                enforced |= sources[x.node]
            elif _counts_on(step, x.rank):
                relied |= sources[x.node]
    for index in sorted(relied - enforced):
        if (rank := info(inputs[index]).rank) is not None:
            yield Rank(index, rank)


def _counts_on(step: Step, rank: int) -> bool:
    """Whether the operator takes any rank, but its lowering just this one."""
    op, axis = step.node.op, step.node.attributes.get("axis", 0)
    if op in ("Size", "Shape"):
        return op == "Size" or not rank
    if op.startswith("Reduce"):  # over all of its axes, which aren't then listed
        return 0 < len(setting(step, 1, "axes") or ()) == rank
    if op == "Concat":
        return bool(axis == -rank)
    axes = setting(step, 3, "axes") if op == "Slice" else [axis] * (op == "Gather")
    # From the third axis on, an index is printed after an ellipsis.
    return any(isinstance(a, int) and a < 0 and a + rank < 2 for a in axes or ())


def shared_names(history: History, inputs: dict[int, fx.Node]) -> Iterator[SameSize]:
    """An `Expand` between two sizes of one name is left out, which matters unless the
    next step broadcasts anyway."""
    places = {
        size: (index, axis)
        for index, node in inputs.items()
        for axis, size in enumerate(info(node).shape or ())
        if isinstance(size, Sym) and size.name
    }
    for step in history.steps:
        if step.node.op != "Expand":
            continue
        wanted = map(value_of, (setting(step, 1) or [])[::-1])
        for had, size in zip(shape_of(step.inputs[0])[::-1], wanted, strict=False):
            if not (isinstance(had, Sym) and isinstance(size, Sym)) or had == size:
                continue
            if had in places and size in places and had.name == size.name:
                ends = set(history.ends(step.node.outputs[0], is_unary))
                if ends & {"", "Concat"}:
                    yield SameSize(*places[had], *places[size])
