"""Spells out each broadcast, for `--explicit-broadcast`."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.dims import Shape
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import Editor, before, wrap
from onnx2fx.passes.predicates import broadcasts_into
from onnx2fx.runtime.broadcasting import broadcast_batches


def spell_out_broadcasts(graph: fx.Graph) -> None:
    editor = Editor(graph)
    with editor.activate():
        for node in list(graph.nodes):
            editor.note(node)
            with before(node):
                if has(node, Trait.ATTENTION):
                    _expand_mask(node)
                elif has(node, Trait.BROADCASTS) or op_name(node) == "matmul":
                    _expand_operands(node)


def _expand_operands(node: fx.Node) -> None:
    name = op_name(node)
    operands = [Tensor(n) for n in node.all_input_nodes if info(n).is_tensor]
    # A tensor of rank 0 acts as a number where it is a fill, or of another dtype.
    if name == "masked_fill":
        operands = [x for x in operands if x.node in node.args[:2]]
    elif len({x.info.dtype for x in operands} - {torch.bool}) > 1:
        operands = [x for x in operands if x.rank != 0]
    if len(operands) < 2 or not info(node).is_tensor:
        return
    expanded = _to_one_batch(*operands) if name == "matmul" else _to_one_shape(operands)
    for old, new in zip(operands, expanded, strict=True):
        node.replace_input_with(old.node, new.node)


def _expand_mask(node: fx.Node) -> None:
    q, k = wrap(node.args[:2])
    mask = wrap(node.kwargs.get("attn_mask"))
    if mask is None or not q.shape or not k.shape:
        return
    if not broadcasts_into(mask.shape and mask.shape[:-2], q.shape[:-2]):
        return
    if mask.shape != (*q.shape[:-1], k.shape[-2]):
        sizes = [q.size(axis) for axis in range(q.rank - 1)]
        node.update_kwarg("attn_mask", mask.expand(*sizes, k.size(-2)).node)


def _to_one_shape(operands: list[Tensor]) -> list[Tensor]:
    shapes = [x.shape for x in operands if x.shape is not None]
    target = _proven_broadcast(shapes) if len(shapes) == len(operands) else None
    if target is None:
        known = dims.broadcast_shapes(shapes) if len(shapes) == len(operands) else None
        parts = call(torch.broadcast_tensors, *operands).unpack(len(operands))
        return [
            part.typed(x.info.dtype, known)
            for part, x in zip(parts, operands, strict=True)
        ]
    largest = [x for x in operands if x.shape == target]
    if largest:
        return [x if x.shape == target else x.expand_as(largest[0]) for x in operands]
    return [_expanded(x, operands, target, len(target)) for x in operands]


def _to_one_batch(a: Tensor, b: Tensor) -> list[Tensor]:
    if 1 in (a.rank, b.rank):  # a vector has no batch, and torch treats it apart
        return [a, b]
    if a.shape is not None and b.shape is not None:
        target = _proven_broadcast([a.shape[:-2], b.shape[:-2]])
        if target is not None:
            return [_expanded(x, [a, b], target, len(target) + 2) for x in (a, b)]
    parts = call(broadcast_batches, a, b).unpack(2)
    return [parts[0].typed(a.info.dtype), parts[1].typed(b.info.dtype)]


def _proven_broadcast(shapes: list[Shape]) -> Shape | None:
    """The common shape, if it is known for each axis whose size that is."""
    target: list[dims.Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        fixed: list[dims.Dim] = [size for size in sizes if isinstance(size, int)]
        if len(sizes) > 1 and len(fixed) != 1:
            result = dims.broadcast_shapes([(size,) for size in sizes])[0]
            # Sizes that merely share a name may differ; a broadcast covers its parts.
            if result not in sizes or isinstance(result, int) or result.name:
                return None
            fixed = [result]
        target.append(next(iter(fixed or sizes), 1))
    return tuple(target)


def _expanded(x: Tensor, operands: list[Tensor], target: Shape, rank: int) -> Tensor:
    """`x` with `rank` axes, of which the first have the sizes in `target`."""
    sizes: list[Any] = [-1] * rank
    for axis, dim in enumerate(target, -rank):
        if not _has(x, axis, dim):
            sizes[axis] = next(y for y in operands if _has(y, axis, dim)).size(axis)
    return x if all(size == -1 for size in sizes) else x.expand(*sizes)


def _has(x: Tensor, axis: int, dim: dims.Dim) -> bool:
    return (x.rank or 0) >= -axis and x.dim_at(axis) == dim
