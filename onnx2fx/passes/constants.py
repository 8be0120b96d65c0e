"""Folds computations on constants alone, such as a grid of anchors, into buffers."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.folding import Folder
from onnx2fx.ir.nodes import all_graphs, bodies, info, op_name, read_stored, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.edit import substitute
from onnx2fx.passes.relays import is_relay, spread_operands
from onnx2fx.passes.simplify.views import axis_order, is_reshape
from onnx2fx.reader.stored import Stored

_MAX_ITEMS = 2**18
# These cost little to run and say more than the buffer that they would fill.
_GROWING = Trait.EXPAND | Trait.REPEAT
_LIGHT = _GROWING | Trait.FILL | Trait.PATTERN | Trait.CAST | Trait.TRIANGLE


def fold_constants(root: fx.Graph) -> None:
    folder = Folder()
    for graph in all_graphs(root):
        with spread_operands(graph):
            _fold(graph, folder)


def _fold(graph: fx.Graph, folder: Folder) -> None:
    worth: dict[fx.Node, bool] = {}  # of each constant node: would folding save work?
    for node in graph.nodes:
        inputs = node.all_input_nodes
        constant = all(operand in worth for operand in inputs) and _may_fold(node)
        if constant and (is_relay(node) or folder.admits(node, _MAX_ITEMS)):
            worth[node] = _does_work(node) or any(worth[n] for n in inputs)
    known: dict[fx.Node, Any] = {}
    # From the end, so that only the values that the rest needs are stored.
    for node in reversed([node for node, saves in worth.items() if saves]):
        stays = node._erased or has(node, _GROWING) or is_relay(node)
        if not stays and (data := folder.fold(node, known)):
            with graph.inserting_before(node):
                substitute(node, read_stored(graph, data))


def _may_fold(node: fx.Node) -> bool:
    if info(node).narrow or info(node).dtype is None:
        return False
    if data := stored(node):
        return data.foldable and not _may_be_quantised(data)
    return bool(op_name(node)) and not (notes(node).random or bodies(node))


def _may_be_quantised(data: Stored) -> bool:
    if data.dtype.is_floating_point:
        return data.dtype.itemsize == 1
    return data.dtype not in (torch.bool, torch.int64)


def _does_work(node: fx.Node) -> bool:
    light = has(node, _LIGHT) or is_relay(node) or is_reshape(node) or axis_order(node)
    return bool(op_name(node)) and not light
