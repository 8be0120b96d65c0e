"""Folds computations on constants alone, such as a grid of anchors, into buffers."""

import math
from typing import Any

import torch
from torch import fx

from onnx2fx.graph import dims
from onnx2fx.graph.evaluate import evaluate
from onnx2fx.graph.nodes import all_graphs, bodies, info, op_name, read_stored, stored
from onnx2fx.graph.notes import notes
from onnx2fx.graph.ops import Trait, has
from onnx2fx.reader.limits import MAX_FOLDED_BYTES
from onnx2fx.reader.stored import Stored
from onnx2fx.rules.edit import substitute
from onnx2fx.rules.views import axis_order, is_reshape

_MAX_ITEMS = 2**18
# These cost little to run and say more than the buffer that they would fill.
_GROWING = Trait.EXPAND | Trait.REPEAT
_LIGHT = _GROWING | Trait.FILL | Trait.PATTERN | Trait.CAST | Trait.TRIANGLE


def fold_constants(root: fx.Graph) -> None:
    size = 0
    for graph in all_graphs(root):
        size = _fold(graph, size)


def _fold(graph: fx.Graph, size: int) -> int:
    """`size` counts the bytes folded so far, in all graphs. Returns the new count."""
    worth: dict[fx.Node, bool] = {}  # of each constant node: would folding save work?
    for node in graph.nodes:
        inputs = node.all_input_nodes
        if all(operand in worth for operand in inputs) and _may_fold(node):
            size += _bytes(node)
            if size > MAX_FOLDED_BYTES:
                break
            worth[node] = _does_work(node) or any(worth[n] for n in inputs)
    known: dict[fx.Node, Any] = {}
    # From the end, so that only the values that the rest needs are stored.
    for node in reversed([node for node, saves in worth.items() if saves]):
        if node._erased or has(node, _GROWING):
            continue
        try:
            with torch.no_grad():
                data = Stored.of(evaluate(node, known).clone())
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue  # it may lie in a branch that is never taken
        with graph.inserting_before(node):
            substitute(node, read_stored(graph, data))
    return size


def _may_fold(node: fx.Node) -> bool:
    known = info(node)
    shape = dims.static(known.shape)
    if shape is None or math.prod(shape) > _MAX_ITEMS or not known.is_tensor:
        return False
    if known.narrow or known.dtype is None:
        return False
    if data := stored(node):
        return data.foldable and not _may_be_quantised(data)
    if notes(node).random or bodies(node):
        return False
    return bool(op_name(node))


def _bytes(node: fx.Node) -> int:
    known = info(node)
    items = math.prod(dims.static(known.shape) or ())
    return items * (known.dtype or torch.float32).itemsize


def _may_be_quantised(data: Stored) -> bool:
    if data.dtype.is_floating_point:
        return data.dtype.itemsize == 1
    return data.dtype not in (torch.bool, torch.int64)


def _does_work(node: fx.Node) -> bool:
    light = has(node, _LIGHT) or is_reshape(node) or axis_order(node)
    return bool(op_name(node)) and not light
