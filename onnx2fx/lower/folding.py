"""Computes a node now if its inputs are fixed and its outputs are small."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import MAX_HOST_ITEMS, fixed
from onnx2fx.ir.values import Host, Tensor, Value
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
    folder, known = active().root.folder, dict[fx.Node, Any]()
    if not all(folder.admits(x.node, limit, MAX_HOST_ITEMS) for x in tensors):
        return outputs
    folded = {x: folder.fold(x.node, known) for x in tensors}
    if None in folded.values():
        return outputs
    return [folded[v] if isinstance(v, Tensor) else v for v in outputs]


def _is_fixed(value: Value) -> bool:
    if isinstance(value, Host):
        return fixed(tuple(value.items.flat)) is not None
    return (
        isinstance(value, Stored) and value.foldable and value.numel <= MAX_FOLDED_ITEMS
    )
