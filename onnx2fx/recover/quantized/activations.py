"""Floats take the place of the integers that pass from one quantised call to the next.

A float that lies on a grid holds its integer exactly, so no result changes.
"""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, op_name, read_stored
from onnx2fx.ir.nodes import replace as replace_node
from onnx2fx.ir.notes import create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.passes.pattern import arguments
from onnx2fx.recover.quantized.tensors import Grid
from onnx2fx.runtime import quantization

_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")


class Activations:
    """Visit the nodes in order, and then remove the integer calls that are dead."""

    def __init__(self) -> None:
        self.floats: dict[fx.Node, fx.Node] = {}  # what each integer tensor stands for
        self.grids: dict[fx.Node, Grid] = {}  # of the floats that lie on one

    def visit(self, node: fx.Node) -> None:
        name, x = op_name(node), node.args[0] if node.args else None
        if not isinstance(x, fx.Node):
            return
        if name == "quantization.quantize":
            self._quantize(node, x)
        elif name == "to" and op_name(x) in _POOLS:
            self._pool(node, x)
        elif x in self.floats:
            self._follow(node, x)
        elif x in self.grids and (name == "relu" or _only_picks(node, 0)):
            self.grids[node] = self.grids[x]

    def floats_of(self, codes: fx.Node, grid: Grid, user: fx.Node) -> fx.Node:
        if codes in self.floats and self.grids[self.floats[codes]] == grid:
            return self.floats[codes]
        floats = _convert(quantization.dequantize, codes, grid, user, _as_floats(codes))
        if codes.op != "placeholder" and codes not in self.floats:
            for node in (floats, *floats.all_input_nodes[1:]):
                codes.append(node)  # where every other user can reach it
            self.floats[codes], self.grids[floats] = floats, grid
        return floats

    def give_codes(self, old: fx.Node, floats: fx.Node, grid: Grid) -> None:
        """Replace `old` with the integers that `floats` stand for."""
        codes = _convert(quantization.quantize, floats, grid, old, info(old))
        replace_node(old, codes)
        self.floats[codes], self.grids[floats] = floats, grid

    def _quantize(self, node: fx.Node, x: fx.Node) -> None:
        grid = Grid.of_call(node, node)
        if grid and info(x).dtype == torch.float32:
            if self.grids.get(x) != grid:
                x = float_call(node, grid.quantizer(), x)
            self.floats[node], self.grids[x] = x, grid

    def _pool(self, node: fx.Node, pool: fx.Node) -> None:
        """Integers are cast to floats for a pool, perhaps padded, and cast back."""
        steps: list[Any] = [pool.args[0], pool]
        if op_name(steps[0]) == "pad" and steps[0].kwargs == {"value": -math.inf}:
            steps.insert(0, steps[0].args[0])
        cast = steps.pop(0)
        x = self.floats.get(cast.args[0]) if op_name(cast) == "to" else None
        if not x or info(cast).dtype != torch.float32 or not _only_picks(pool, 0):
            return
        if (grid := self.grids[x]).dtype == info(node).dtype:
            for step in steps:
                x = on_floats(step, x, step.kwargs)
            self.floats[node], self.grids[x] = x, grid

    def _follow(self, node: fx.Node, codes: fx.Node) -> None:
        name, floats = op_name(node), self.floats[codes]
        grid = self.grids[floats]
        if name == "size":
            node.update_arg(0, floats)
        elif name == "quantization.dequantize" and Grid.of_call(node, codes) == grid:
            replace_node(node, floats)
        elif _only_picks(node, grid.zero_point):
            self.floats[node] = on_floats(node, floats)
            self.grids[self.floats[node]] = grid


def float_call(like: fx.Node, layer: Layer, x: fx.Node) -> fx.Node:
    """A call of `layer` just before `like`, with its shape."""
    noted = notes(like).copy(type=_as_floats(like), values=(), member=layer)
    with like.graph.inserting_before(like):
        return create(like.graph, "call_module", "layer", (x,), noted=noted)


def on_floats(node: fx.Node, x: fx.Node, kept: Container[str] = ()) -> fx.Node:
    """The same move of elements, on `x`. It pads with zeros, unless "value" is kept."""
    args = (x, *node.args[1 : 3 if op_name(node) == "pad" else None])
    kwargs = {k: v for k, v in node.kwargs.items() if k != "value" or k in kept}
    noted = notes(node).copy(type=_as_floats(node), values=())
    with node.graph.inserting_before(node):
        return create(node.graph, node.op, node.target, args, kwargs, noted)


def _as_floats(node: fx.Node) -> Info:
    return replace(info(node), dtype=torch.float32, narrow=None)


def _convert(
    function: Any, x: fx.Node, grid: Grid, at: fx.Node, known: Info
) -> fx.Node:
    noted = notes(at).copy(type=known, values=())
    with at.graph.inserting_before(at):
        operands = [read_stored(at.graph, data) for data in grid.tensors().values()]
        return create(at.graph, "call_function", function, (x, *operands), noted=noted)


def _only_picks(node: fx.Node, zero: int) -> bool:
    """Whether each element of the result is one of the first operand's, or `zero`."""
    if not info(node).is_tensor:
        return False
    if op_name(node) == "pad" and (found := arguments(node)):
        _, _, mode, value = found
        return bool(mode != "constant" or (value or 0) == zero)
    if op_name(node) in _POOLS:
        return "dilation" not in node.kwargs  # or a window could hold only padding
    return has(node, Trait.SELECTS)
