"""Computes a node now if its inputs are fixed and its outputs are small."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.graph import dims
from onnx2fx.graph.builder import active
from onnx2fx.graph.coerce import MAX_HOST_ITEMS, fixed
from onnx2fx.graph.evaluate import evaluate
from onnx2fx.graph.values import Host, Tensor, Value
from onnx2fx.reader.limits import MAX_FOLDED_BYTES
from onnx2fx.reader.stored import Stored

MAX_FOLDED_ITEMS = 2**20


def fold(
    inputs: Sequence[Value | None], outputs: Sequence[Value | None]
) -> Sequence[Value | None]:
    """`outputs` as constants, unless that would grow a tensor or touch a parameter."""
    given = [value for value in inputs if value is not None]
    tensors = [value for value in outputs if isinstance(value, Tensor)]
    if not tensors or not all(map(_is_fixed, given)):
        return outputs
    total = sum(value.numel for value in given if isinstance(value, Stored))
    limit = min(max(total, MAX_HOST_ITEMS), MAX_FOLDED_ITEMS)
    if active().root.folded_bytes > MAX_FOLDED_BYTES:
        limit = MAX_HOST_ITEMS
    for tensor in tensors:
        shape = dims.static(tensor.shape)
        if shape is None or math.prod(shape) > limit or not tensor.info.is_tensor:
            return outputs
    known: dict[fx.Node, Any] = {}
    try:
        return [_folded(v, known) if isinstance(v, Tensor) else v for v in outputs]
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        # It may lie in a branch that is never taken; if not, it fails when run.
        return outputs


def _is_fixed(value: Value) -> bool:
    if isinstance(value, Host):
        return fixed(tuple(value.items.flat)) is not None
    return (
        isinstance(value, Stored) and value.foldable and value.numel <= MAX_FOLDED_ITEMS
    )


def _folded(tensor: Tensor, known: dict[fx.Node, Any]) -> Stored:
    if tensor.stored:
        return tensor.stored
    with torch.no_grad():
        result = Stored.of(evaluate(tensor.node, known))
    active().root.folded_bytes += result.numel * result.dtype.itemsize
    result.narrow = tensor.info.narrow
    return result
