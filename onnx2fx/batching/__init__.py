"""`--free-batch`: makes a model that was exported at one batch size take any.

The inputs get a symbolic first size, and the operands that have the exported size
written into them are changed as they are lowered (`operands`). The batch is then
followed through the graph, to show that no call mixes its items (`follow`). A run on a
few items is a second check (`trial`).
"""

from dataclasses import dataclass, replace

import torch

from onnx2fx.batching.follow import Follower
from onnx2fx.batching.operands import Adapter
from onnx2fx.batching.places import BatchError, KnownSizes, Unclear
from onnx2fx.batching.trial import Trial
from onnx2fx.errors import Error
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.program import Program
from onnx2fx.ir.types import declared_info
from onnx2fx.lower import lower
from onnx2fx.lower.support import check_support
from onnx2fx.reader.model import Model

_TRIAL_SIZE = 3
_PICK = ("getitem", "gather", "amax", "amin", "sum", "prod")


@dataclass(frozen=True)
class _Choice:
    count: int  # the exported batch size
    batched: list[int]  # the inputs that hold the batch


def free_batch(model: Model) -> Program:
    """Lowers the model once, or twice if the first choice of inputs is refused."""
    check_support(model)  # its refusal has nothing to do with the batch
    first, *others = _choices(list(map(declared_info, model.graph.inputs)))
    try:
        return _freed(model, first)
    except BatchError as error:
        if not others or _picks_an_integer(error):
            raise
        try:
            return _freed(model, others[0])
        except BatchError:
            raise error from error.__cause__


def _choices(types: list[Info]) -> list[_Choice]:
    """The likeliest first. A vector may also be a setting that serves all the items."""
    shapes = {index: each.shape for index, each in enumerate(types) if each.shape}
    # Some exporters write 0 for a size that isn't given.
    firsts = {i: s[0] if isinstance(s[0], int) else 0 for i, s in shapes.items()}
    larger = [index for index, shape in shapes.items() if len(shape) > 1]
    counts = [firsts[index] or 1 for index in larger or shapes]
    choices = []
    for count in sorted(dict.fromkeys(counts), key=lambda n: n != 1):
        able = [index for index, first in firsts.items() if first in (count, 0)]
        choices.append(_Choice(count, able))
        if able != (fewer := [index for index in able if index in larger]) and fewer:
            choices.append(_Choice(count, fewer))
    if not choices:
        raise BatchError("no input has an axis that could be the batch")
    return choices


def _picks_an_integer(error: BatchError) -> bool:
    """Whether an input such as a length or a speaker's id is made one number.

    Each item has its own. If it were shared, a call with one for each item would run,
    and give all of them the first or the largest.
    """
    if error.node is None or op_name(error.node) not in _PICK:
        return False
    operand = info(error.node.all_input_nodes[0])
    return operand.dtype in (torch.int32, torch.int64) and operand.rank == 1


def _freed(model: Model, choice: _Choice) -> Program:
    batch = dims.fresh("batch")
    types = list(map(declared_info, model.graph.inputs))
    for index in choice.batched:
        known = types[index]
        types[index] = replace(known, shape=(batch, *(known.shape or ())[1:]))
    try:
        program = lower(model, types, Adapter(batch, choice.count).adapt)
    except Error as error:
        raise BatchError(str(error)) from error
    follower, trial = Follower(KnownSizes(batch)), None
    try:
        follower.follow(program.graph, choice.batched)
    except Unclear:
        trial = Trial(program, choice.batched)
        follower = Follower(trial.sizes(batch))
        follower.follow(program.graph, choice.batched)
    trial = trial or Trial(program, choice.batched)
    for count in sorted({_TRIAL_SIZE, choice.count} - {1}):
        trial.check(count, follower.states)
    program.warnings += dict.fromkeys(follower.warnings)
    return program
