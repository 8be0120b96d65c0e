"""Recognises a weight that the model only slices and joins out of stored tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.nodes import info, stored
from onnx2fx.ir.ops import Trait, has
from onnx2fx.reader.stored import Stored

_LAYOUT = Trait.RESHAPE | Trait.PERMUTE | Trait.INDEX | Trait.SPLIT | Trait.JOIN
_MAX_CALLS = 64


@dataclass(frozen=True)
class Recipe:
    """How to compute a tensor later, when the graph may have changed."""

    key: Hashable  # equal for the same calls on the same stored tensors
    sources: tuple[Stored, ...]
    read: Callable[[], Any]


def recipe_of(node: fx.Node) -> Recipe | None:
    """None unless `node` holds nothing but rearranged elements of stored tensors."""
    if dims.static(info(node).shape) is None:
        return None
    return _trace(node, [_MAX_CALLS])


def outermost(node: fx.Node) -> fx.Node:
    """The node that `node` captures from an enclosing graph, or else itself."""
    builder = active()
    while node.op == "placeholder" and builder.parent:
        node = builder.captured.get(node, node)
        builder = builder.parent
    return node


def _trace(node: fx.Node, budget: list[int]) -> Recipe | None:
    node = outermost(node)
    if data := stored(node):
        return Recipe(data, (data,), data.read)
    budget[0] -= 1
    if not has(node, _LAYOUT) or budget[0] < 0:
        return None
    parts: dict[fx.Node, Recipe] = {}
    for operand in node.all_input_nodes:
        if (part := _trace(operand, budget)) is None:
            return None
        parts[operand] = part
    target, operands = node.target, (node.args, node.kwargs)

    def read() -> Any:
        args, kwargs = fx.map_arg(operands, lambda operand: parts[operand].read())
        function = target if callable(target) else getattr(torch.Tensor, target)
        return function(*args, **kwargs)

    keys: list[Hashable] = []
    layout = repr(fx.map_arg(operands, lambda operand: keys.append(parts[operand].key)))
    sources = tuple(source for part in parts.values() for source in part.sources)
    return Recipe((target, layout, *keys), sources, read)
