"""Recognises a weight that the model only slices and joins out of stored tensors."""

import itertools
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.ops import Trait, has
from onnx2fx.reader.recipes import MAX_DEPTH
from onnx2fx.reader.stored import Stored, concatenated

_LAYOUT = Trait.RESHAPE | Trait.PERMUTE | Trait.INDEX | Trait.SPLIT | Trait.JOIN


def as_stored(node: fx.Node) -> Stored | None:
    """None unless `node` holds nothing but rearranged elements of stored tensors."""
    found = _trace(node, [MAX_DEPTH])
    return found if isinstance(found, Stored) else None


def outermost(node: fx.Node) -> fx.Node:
    """The node that `node` captures from an enclosing graph, or else itself."""
    builder = active()
    while node.op == "placeholder" and builder.parent:
        node = builder.captured.get(node, node)
        builder = builder.parent
    return node


def _trace(node: fx.Node, budget: list[int]) -> Any:
    """A `Stored`, a list of them for a split, or None."""
    node = outermost(node)
    if data := stored(node):
        return data
    budget[0] -= 1
    if not has(node, _LAYOUT) or budget[0] < 0:
        return None
    known = info(node).parts or [info(node)]
    shapes = [dims.static(each.shape) for each in known]
    operands: dict[fx.Node, Any] = {n: _trace(n, budget) for n in node.all_input_nodes}
    if None in shapes or None in operands.values():
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
    return _rearranged(node, shapes, *args, **kwargs)


def _rearranged(
    node: fx.Node, shapes: list[Any], x: Any, *args: Any, **kwargs: Any
) -> Any:
    name = op_name(node)
    if has(node, Trait.RESHAPE):
        return x.reshaped(shapes[0])
    if has(node, Trait.PERMUTE):
        # Each size of this empty tensor is the number of its axis.
        axes = torch.empty(tuple(range(len(x.shape))), device="cpu")
        return x.permuted(getattr(axes, name)(*args, **kwargs).shape)
    if has(node, Trait.INDEX):
        return (
            _indexed(x, *args).reshaped(*shapes)
            if isinstance(x, Stored)
            else x[args[0]]
        )
    given = args[1:] if name in ("split", "chunk") else args
    axis = given[0] if given else kwargs.get("dim", 0)
    if name == "stack":
        shape = list(shapes[0])
        shape[axis] = 1
        x = [part.reshaped(shape) for part in x]
    if has(node, Trait.JOIN):
        return concatenated(x, axis)
    sizes = [1 if name == "unbind" else shape[axis] for shape in shapes]
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    parts = (x.sliced(axis, slice(*each)) for each in bounds)
    return list(map(Stored.reshaped, parts, shapes))


def _indexed(x: Stored, key: Any) -> Stored:
    """The items of `x[key]`, in their order but maybe not in their shape."""
    key = key if isinstance(key, tuple) else (key,)
    if not all(k is None or k is ... or isinstance(k, int | slice) for k in key):
        key = tuple(k.read() if isinstance(k, Stored) else k for k in key)
        positions = torch.arange(x.numel, device="cpu").reshape(x.shape)[key]
        return x.flattened.sliced(0, positions.flatten().tolist())
    axis, key = 0, [k for k in key if k is not None]
    for k in key:
        if k is not ...:
            x = x.sliced(axis, k if isinstance(k, slice) else slice(k, k + 1 or None))
        axis += len(x.shape) - len(key) + 1 if k is ... else 1
    return x
