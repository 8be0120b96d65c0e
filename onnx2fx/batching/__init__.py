"""`--free-batch`: makes a model that was exported for one item take a batch.

The inputs get a symbolic first size, and the operands that have a batch of 1 written
into them are changed as they are lowered (`operands`). That involves guesses, so the
result is run on a batch and held against the original, item by item (`trial`).
"""

from collections.abc import Callable
from dataclasses import replace

from onnx2fx.batching.operands import Adapter
from onnx2fx.batching.trial import BatchError, run_trial
from onnx2fx.errors import Error
from onnx2fx.graph import dims
from onnx2fx.graph.program import Program
from onnx2fx.graph.types import declared_info
from onnx2fx.lower import lower
from onnx2fx.reader.model import Model, Port


def free_batch(model: Model, finish: Callable[[Program], Program]) -> Program:
    """`finish` applies the stages after lowering, so that the trial covers them."""
    failures = []
    for batched in _choices(model.graph.inputs):
        try:
            original = finish(lower(model))
            run_trial(original, finish(_lower_freed(model, batched)), batched)
        except BatchError as error:
            failures.append(error)
        else:
            # The trial used its program up.
            return finish(_lower_freed(model, batched))
    raise failures[0]


def _choices(ports: list[Port]) -> list[list[int]]:
    """The inputs that may hold the batch. One number may also serve all the items."""
    shapes = [port.type.tensor_type.shape.dim for port in ports]
    # A first size of 1, or one that isn't given.
    able = [i for i, shape in enumerate(shapes) if shape and shape[0].dim_value <= 1]
    if not able:
        raise BatchError("no input has a first size of 1, or a dynamic one")
    larger = [i for i in able if len(shapes[i]) > 1]
    return [able, larger] if larger and larger != able else [able]


def _lower_freed(model: Model, batched: list[int]) -> Program:
    batch = dims.fresh("batch")
    types = list(map(declared_info, model.graph.inputs))
    for index in batched:
        known = types[index]
        types[index] = replace(known, shape=(batch, *(known.shape or ())[1:]))
    try:
        return lower(model, types, Adapter(batch).adapt)
    except Error as error:
        raise BatchError(str(error)) from error
