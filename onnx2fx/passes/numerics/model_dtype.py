"""What must follow the model's own float type when `.half()` and its kin replace it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from onnx2fx.ir.nodes import all_nodes, info, layer, op_name, placeholders, stored
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored

_FILLS = frozenset("masked_fill where full full_like clamp pad tensor".split())
_LARGEST_HALF = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Limit:
    """A number that stands for the end of a float type's range."""

    dtype: torch.dtype
    divisor: int | None  # None for a mask's "infinity", such as -1e9, that may overflow


def find_model_dtype(program: Program) -> None:
    program.dtype = model_dtype(program.graph)


def model_dtype(graph: fx.Graph) -> torch.dtype | None:
    """That of most of the weights or, with none, of the first float input."""
    weights: dict[Stored, None] = {}
    for node in all_nodes(graph):
        if owner := layer(node):
            weights.update(dict.fromkeys(owner.tensors.values()))
        elif (data := stored(node)) and data.learned:
            weights[data] = None
    sizes = Counter[torch.dtype | None]()
    for data in weights:
        sizes[data.dtype] += data.numel
    ranked = [dtype for dtype, size in sizes.most_common() if size]
    ranked += [info(node).dtype for node in placeholders(graph)]
    return next(
        (d for d in ranked if d and d.is_floating_point and d.itemsize > 1), None
    )


def limit_of(node: fx.Node, value: object) -> Limit | None:
    """What one of `node`'s arguments means, if it is too large for half precision."""
    if not isinstance(value, float) or not abs(value) > 6e4:
        return None
    if not (dtype := float_dtype([node, *node.all_input_nodes])):
        return None
    largest, name = torch.finfo(dtype).max, op_name(node)
    if abs(value) == largest or value == -largest / 2:
        return Limit(dtype, round(largest / abs(value)))
    masks = name in _FILLS or (value < 0 and name in ("mul", "add"))
    return (
        Limit(dtype, None) if masks and _LARGEST_HALF < abs(value) < largest else None
    )


def may_widen(pinned: torch.dtype) -> bool:
    """float16 and bfloat16 promote each other to float32, and so lose no digit."""
    return pinned.itemsize == 2


def float_dtype(nodes: Iterable[fx.Node]) -> torch.dtype | None:
    """That of the first float tensor among `nodes`."""
    dtypes = (info(node).dtype for node in nodes if not info(node).host)
    return next((d for d in dtypes if d and d.is_floating_point), None)


def has_default_dtype(node: fx.Node) -> bool:
    """A choice between two numbers doesn't follow the model when that is cast."""
    choices = (isinstance(arg, int | float) for arg in node.args[1:])
    return op_name(node) == "where" and all(choices)
