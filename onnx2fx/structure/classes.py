"""One class for each kind of module. Sizes that differ become its parameters."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from onnx2fx.graph import dims
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import info, op_name, placeholders
from onnx2fx.graph.notes import notes
from onnx2fx.structure import signature
from onnx2fx.structure.identifiers import unique
from onnx2fx.structure.kinds import ATTENTION
from onnx2fx.structure.layout import ClassDef, New, Path, Repeat, Size
from onnx2fx.structure.outline import merge_values
from onnx2fx.structure.parameters import Hole, choose_parameters
from onnx2fx.structure.tree import Tree

Fill = Callable[[Any, str], Any]  # from a size and what it is called


_MIN_ITEMS = 12


@dataclass
class Kind:
    """A class, and the modules that are its instances."""

    definition: ClassDef
    instances: list[Tree]


def make_classes(root: Tree) -> list[Kind]:
    """Each class comes after those that it uses."""
    levels: defaultdict[int, list[Tree]] = defaultdict(list)
    _height(root, levels)
    kinds: list[Kind] = []
    for height in sorted(levels):
        groups: defaultdict[Hashable, list[_Module]] = defaultdict(list)
        for module in map(_Module, levels[height]):
            groups[module.form].append(module)
        kinds += map(_make_class, filter(_needs_a_class, groups.values()))
    return _in_order_of_use(kinds)


def _height(tree: Tree, levels: dict[int, list[Tree]]) -> int:
    height = max(
        (_height(child, levels) for child in tree.children.values()), default=0
    )
    if tree.calls:
        levels[height].append(tree)
    return height + bool(tree.calls)


class _Module:
    """One module, as a form with holes and the sizes that fill them."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self.graph = tree, tree.calls[0].graph
        self.items, self.members = tree.contents()
        self.holes: list[Hole] = []
        constructor = self.filled(
            lambda size, name: self.holes.append(Hole(name, size))
        )
        for node in self.nodes:
            signature.map_sizes(node, lambda size: self.holes.append(Hole("", size)))
        forward = (
            None
            if tree.sequential
            else signature.of_graph(self.graph, without_sizes=True)
        )
        self.form = constructor, forward

    @property
    def nodes(self) -> list[fx.Node]:
        """Those that are printed: a Sequential has no `forward` of its own."""
        return [] if self.tree.sequential else list(self.graph.nodes)

    def filled(
        self, fill: Fill
    ) -> tuple[tuple[New | Repeat, ...], tuple[tuple[Path, New], ...]]:
        items = tuple(_filled(item, fill) for item in self.items)
        return items, tuple((path, _filled(new, fill)) for path, new in self.members)


def _needs_a_class(modules: list[_Module]) -> bool:
    """A Sequential is written out in place, unless that would be done many times."""
    first = modules[0]
    different = {tuple(module.items) for module in modules}
    written = len(different) * len(first.items)
    return not first.tree.sequential or (len(different) > 2 and written >= _MIN_ITEMS)


def _filled(value: Any, fill: Fill, name: str = "size") -> Any:
    if isinstance(value, Repeat):
        return Repeat(_filled(value.item, fill), fill(value.count, "repeats"))
    if isinstance(value, New):
        args = tuple(_filled(arg, fill) for arg in value.args)
        kwargs = tuple((key, _filled(arg, fill, key)) for key, arg in value.kwargs)
        return replace(value, args=args, kwargs=kwargs)
    numbers = value if isinstance(value, tuple) else (value,)
    is_size = numbers and all(type(number) is int for number in numbers)
    return fill(value, name) if is_size else value


def _make_class(modules: list[_Module]) -> Kind:
    first = modules[0]
    columns = [
        Hole(holes[0].name, tuple(hole.value for hole in holes))
        for holes in zip(*(module.holes for module in modules), strict=True)
    ]
    shapes = _argument_sizes(modules)
    taken = {path[0] for path, _ in first.members}
    parameters, fillings = choose_parameters(columns, shapes, taken)
    remaining = iter(fillings)
    items, members = first.filled(lambda *_: next(remaining))
    if not first.tree.sequential:
        merge_values([module.graph for module in modules])
    own_nodes = first.nodes
    sizes = _Sizes(first.graph, {*taken, *(p.name for p in parameters)})
    for node in own_nodes:
        node.args = signature.map_sizes(node, lambda _: sizes.fill(next(remaining)))
    definition = ClassDef(
        "", first.graph, [*sizes.kept, *members], list(items), list(parameters)
    )
    definition.sequential = first.tree.sequential
    anchors = [module.tree.anchors() for module in modules]
    definition.anchors = {
        dtype: path
        for dtype, path in anchors[0].items()
        if all(other.get(dtype) == path for other in anchors)
    }
    for index, module in enumerate(modules):
        given = tuple((p.name, values[index]) for p, values in parameters.items())
        module.tree.new = New(definition, (), given)
    return Kind(definition, [module.tree for module in modules])


def _argument_sizes(modules: list[_Module]) -> dict[Any, tuple[fx.Node, int]]:
    """The sizes that `forward` could read from an argument, by their value in each."""
    found: dict[Any, tuple[fx.Node, int]] = {}
    calls = [[placeholders(block.graph) for block in m.tree.calls] for m in modules]
    for index, node in enumerate(calls[0][0]):
        shapes = [{info(inputs[index]).shape for inputs in each} for each in calls]
        single = [shape for each in shapes if len(each) == 1 and (shape := each.pop())]
        alike = len(single) == len(modules) and len(set(map(len, single))) == 1
        if alike and info(node).is_tensor:
            for axis, column in enumerate(zip(*single, strict=True)):
                found.setdefault(column, (node, axis))
    return found


class _Sizes:
    """Gives `forward` the sizes that differ among instances."""

    def __init__(self, graph: fx.Graph, taken: set[str]) -> None:
        self.graph, self.taken = graph, taken
        self.nodes: dict[object, fx.Node] = {}
        self.kept: list[tuple[Path, Size]] = []

    def fill(self, filling: int | Size | tuple[fx.Node, int]) -> int | fx.Node:
        if isinstance(filling, int):
            return filling
        if filling not in self.nodes:
            with self.graph.inserting_after(placeholders(self.graph)[-1]):
                if isinstance(filling, Size):
                    node = self.graph.create_node("get_attr", "size")
                    notes(node).path = (self._keep(filling),)
                else:
                    node = self.graph.call_method("size", filling)
            notes(node).type = Info(torch.int64, (), host=True, value=dims.fresh())
            self.nodes[filling] = node
        return self.nodes[filling]

    def _keep(self, size: Size) -> str:
        name = size.parameter.name
        if size != Size(size.parameter):
            attends = any(op_name(node) == ATTENTION for node in self.graph.nodes)
            is_heads = attends and size.times == 1 and size.over >= 8
            name = unique("heads" if is_heads else "size", self.taken)
            self.taken.add(name)
        self.kept.append(((name,), size))
        return name


def _in_order_of_use(kinds: list[Kind]) -> list[Kind]:
    by_definition = {kind.definition: kind for kind in kinds}
    order: dict[ClassDef, Kind] = {}

    def visit(value: Any) -> None:
        if isinstance(value, Repeat):
            visit(value.item)
        elif isinstance(value, New):
            for inner in (value.target, *value.args, *(v for _, v in value.kwargs)):
                visit(inner)
        elif isinstance(value, ClassDef) and value not in order:
            for inner in (*value.items, *(new for _, new in value.members)):
                visit(inner)
            order[value] = by_definition[value]

    visit(kinds[-1].definition)
    return list(order.values())
