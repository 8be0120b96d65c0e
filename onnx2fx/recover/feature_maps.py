"""Names feature maps as detectors do: `c3` has been halved three times on the way down,
and `p3` has that resolution on the way back up."""

import math
from collections.abc import Iterable

from torch import fx

from onnx2fx.ir.dims import Shape
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import info, layer, op_name, placeholders, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover import roles


class FeatureMaps:
    def __init__(self, root: Module) -> None:
        self.root = root
        self.levels: dict[Shape, int] = {}  # by height and width
        self.rising: set[fx.Node] = set()  # what lies after an upsampling
        reached: dict[fx.Node, int] = {}
        for node in root.calls[0].steps:
            operands = node.all_input_nodes
            level = max((reached.get(each, 0) for each in operands), default=0)
            if roles.is_spatial(node) and (size := _size(node)):
                self.levels.setdefault(_size(operands[0]), level)
                level = self.levels.setdefault(size, level + _halvings(node))
            reached[node] = level
            if _halvings(node) < 0 or not self.rising.isdisjoint(operands):
                self.rising.add(node)

    def name(self, module: Module, graph: fx.Graph) -> None:
        """Name the maps that stand beside one of another resolution."""
        nodes = [node for node in graph.nodes if self._level(node) is not None]
        inputs = placeholders(graph)
        given = zip(inputs, module.calls[0].inputs, strict=False)
        rising = {node for node, outer in given if outer in self.rising}
        for node in graph.nodes:
            if self._rises(node, module) or not rising.isdisjoint(node.all_input_nodes):
                rising.add(node)
        groups: list[Iterable[fx.Node]] = [inputs, results(graph)]
        for node in graph.nodes:
            if info(node).parts:
                groups.append(node.users)
            if node.op == "call_module" or info(node).containers:
                groups.append(node.all_input_nodes)
        for group in groups:
            maps = [node for node in group if self._level(node) is not None]
            if len(set(map(self._level, maps))) == len(maps) > 1:
                for node in maps:
                    self._assign(node, not rising.isdisjoint(maps))
        seen, changes, level = {}, 0, None  # how often the resolution has changed
        for node in graph.nodes:
            if self._level(node) not in (None, level):
                changes, level = changes + 1, self._level(node)
            seen[node] = changes
        for node in nodes:
            users = [user for user in node.users if not info(user).host]
            last = max(users, key=seen.__getitem__, default=node)
            # A strided block's shortcut reads its input late too, but is no skip.
            is_skip = module is self.root or has(last, Trait.JOIN | Trait.ARITHMETIC)
            if is_skip and len(users) > 1 and seen[last] - seen[node] > 1:
                self._assign(node, node in rising)

    def _level(self, node: fx.Node) -> int | None:
        return self.levels.get(size) if (size := _size(node)) else None

    def _rises(self, node: fx.Node, module: Module) -> bool:
        inner = module.find(notes(node).path) if node.op == "call_module" else None
        if isinstance(inner, Module) and inner.calls:
            return not self.rising.isdisjoint(inner.calls[0].outputs)
        return _halvings(node) < 0

    def _assign(self, node: fx.Node, rising: bool) -> None:
        level = self._level(node) or 0
        name = f"{'p' if rising else 'c'}{level}" if level > 0 else "skip"
        notes(node).role = notes(node).role or name


def _size(node: fx.Node) -> Shape:
    """Of an image; empty for anything else."""
    shape = info(node).shape or ()
    is_image = roles.is_float(node) and len(shape) == 4 and shape[2:] != (1, 1)
    return shape[2:] if is_image else ()


def _halvings(node: fx.Node) -> int:
    """Negative for a step that enlarges its image."""
    if not roles.is_spatial(node):
        return 0
    called, kind = layer(node), roles.kind(node)
    settings = called.arguments if called else node.kwargs
    resizes = "pool" not in kind and "conv" not in kind
    factor = settings.get("scale_factor", 2) if resizes else settings.get("stride")
    if factor is None and "pool" in kind and "adaptive" not in op_name(node):
        factor = settings.get("kernel_size") if called else node.args[1:2]
    while factor and isinstance(factor, tuple | list):
        factor = factor[-1]
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        return 0
    return round(math.log2(factor)) * (-1 if resizes or "transpose" in kind else 1)
