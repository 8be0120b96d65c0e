"""One class for each kind of module. Sizes that differ become its parameters."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.formulas import Formula, Named, keywords_in, symbolic
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import (
    Either,
    Maybe,
    Module,
    ModuleClass,
    New,
    Parameter,
    Repeat,
    Size,
)
from onnx2fx.ir.nodes import info, placeholders
from onnx2fx.ir.notes import Notes, Path, create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.recover import constructors, signature
from onnx2fx.recover.constructors import Fill, filled
from onnx2fx.recover.optional_steps import add_optional_steps
from onnx2fx.recover.outline import merge_values
from onnx2fx.recover.parameters import Hole, Read, choose_parameters
from onnx2fx.recover.shared_masks import add_optional_tables
from onnx2fx.recover.sizing.reading import named_sizes, read_keywords

_MIN_ITEMS = 12
_MAX_MEMBERS = 32


def make_classes(program: Program) -> None:
    """From the leaves up, since modules are alike only if their members are."""
    levels: defaultdict[int, list[Module]] = defaultdict(list)
    _height(program.root, levels, {})
    for _, module in program.root.modules():
        module.starts = program.starts
    floors, levels = _floors(levels), defaultdict(list)
    _height(program.root, levels, floors)
    for height in sorted(levels):
        add_optional_tables(levels[height])
        alike = _alike(levels[height])
        variants = [[template.module for template in each] for each in alike]
        if len(alike) > 1 and add_optional_steps(variants, program.class_names):
            alike = _alike(levels[height])
        for templates in filter(_needs_a_class, alike):
            _make_class(templates, program.sizes)
    order: dict[ModuleClass, None] = {}
    _visit(program.root.cls, order)
    program.classes = list(order)
    assert program.root.cls
    offered = program.root.cls.parameters
    program.sizes = {each.name: program.sizes[each.name] for each in offered}
    for each in offered:
        each.default, each.is_keyword = program.sizes[each.name], True


def _height(
    module: Module, levels: dict[int, list[Module]], floors: dict[frozenset[str], int]
) -> int:
    inner = (m for m in module.members.values() if isinstance(m, Module))
    height = max((_height(each, levels, floors) for each in inner), default=0)
    if module.forward:
        height = max(height, floors.get(frozenset(module.members), 0))
        levels[height].append(module)
    return height + bool(module.forward)


def _floors(levels: dict[int, list[Module]]) -> dict[frozenset[str], int]:
    """A module waits for those that have one more member, which may be optional."""
    floors: dict[frozenset[str], int] = {}
    for height in sorted(levels):
        for names in {frozenset(m.members) for m in levels[height] if not m.indices}:
            if 2 < len(names) < _MAX_MEMBERS:
                floors.update((names - {name}, height) for name in names)
    return floors


class _Template:
    """One module, as a form with holes and the sizes that fill them."""

    def __init__(self, module: Module) -> None:
        assert module.forward
        self.module, self.graph = module, module.forward
        self.items, self.members = constructors.contents(module)
        reads = self.graph.find_nodes(op="get_attr")
        self.flags = [*dict.fromkeys(notes(n).path[0] for n in reads if info(n).host)]
        self.holes: list[Hole] = []
        constructor = self.filled(self._note)
        for node in self.nodes:
            signature.map_sizes(node, self._note)
        forward = (
            None
            if module.sequential
            else signature.of_graph(self.graph, without_sizes=True)
        )
        self.form = constructor, forward

    def _note(self, size: Any, name: str) -> None:
        self.holes.append(Hole(name, symbolic(size)))

    @property
    def nodes(self) -> list[fx.Node]:
        """Those that are printed: a Sequential has no `forward` of its own."""
        return [] if self.module.sequential else list(self.graph.nodes)

    def filled(
        self, fill: Fill
    ) -> tuple[tuple[Any, ...], tuple[tuple[Path, Any], ...]]:
        items = tuple(filled(item, fill) for item in self.items)
        members = [(path, filled(new, fill)) for path, new in self.members]
        flags = [
            ((name,), fill(self.module.constants[name], name)) for name in self.flags
        ]
        return items, (*members, *flags)


def _alike(modules: list[Module]) -> list[list[_Template]]:
    found: defaultdict[Hashable, list[_Template]] = defaultdict(list)
    for template in map(_Template, modules):
        found[template.form].append(template)
    return list(found.values())


def _needs_a_class(templates: list[_Template]) -> bool:
    """A Sequential is written out in place, unless that would be done many times."""
    first = templates[0]
    different = {tuple(template.items) for template in templates}
    written = len(different) * len(first.items)
    return not first.module.sequential or (len(different) > 2 and written >= _MIN_ITEMS)


def _make_class(templates: list[_Template], defaults: dict[str, int]) -> None:
    first, modules = templates[0], [template.module for template in templates]
    columns = [
        Hole(holes[0].name, tuple(hole.value for hole in holes))
        for holes in zip(*(template.holes for template in templates), strict=True)
    ]
    taken = {path[0] for path, _ in first.members}
    readable = _argument_sizes(modules, first.graph)
    shared = (hole.values[0] for hole in columns if len(set(hole.values)) == 1)
    reserved = keywords_in([*shared, *named_sizes(first.graph)])
    parameters, fillings = choose_parameters(
        columns, readable, {*taken, *reserved}, first.module.constants
    )
    remaining = iter(fillings)
    items, members = first.filled(lambda *_: next(remaining))
    if not first.module.sequential:
        merge_values([template.graph for template in templates])
    own_nodes = first.nodes
    sizes = _Sizes(first.graph, {*taken, *first.flags, *(p.name for p in parameters)})
    for node in own_nodes:
        sizes.seen.clear()
        node.args, node.kwargs = signature.map_sizes(
            node, lambda *_: sizes.fill(next(remaining))
        )
    kept = read_keywords(first.graph, sizes.taken) if own_nodes else {}
    for name in keywords_in([*fillings, *(Formula.keyword(n, 0) for n in kept)]):
        keyword = Formula.keyword(name, defaults[name])
        parameters[parameter := Parameter(name)] = (keyword,) * len(modules)
        sizes.kept += [((kept[name],), Size(parameter))] if name in kept else []
    parameters = dict(
        sorted(parameters.items(), key=lambda p: p[0].default is not None)
    )
    anchors, *others = map(constructors.anchors, modules)
    anchors = {d: p for d, p in anchors.items() if all(o.get(d) == p for o in others)}
    cls = ModuleClass(
        modules, [*parameters], [*items], [*sizes.kept, *members], anchors
    )
    for index, module in enumerate(modules):
        module.cls = cls
        module.sizes = {p.name: values[index] for p, values in parameters.items()}
        for (name,), size in sizes.kept:
            module.constants[name] = size.value(module.sizes)
        if not module.sequential:
            module.forward = first.graph


def _argument_sizes(modules: list[Module], graph: fx.Graph) -> dict[Any, Read]:
    """The sizes that `forward` could read from an argument, by their value in each."""
    found: dict[Any, Read] = {}
    for index, node in enumerate(placeholders(graph)):
        shapes = [{_shape(call.inputs[index]) for call in m.calls} for m in modules]
        single = [shape for each in shapes if len(each) == 1 and (shape := each.pop())]
        alike = len(single) == len(modules) and len(set(map(len, single))) == 1
        if alike and info(node).is_tensor:
            columns = list(zip(*single, strict=True))
            for column in columns:
                axes = (axis for axis, each in enumerate(columns) if each == column)
                found.setdefault(column, Read(node, tuple(axes)))
    return found


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(symbolic, info(node).shape or ()))


class _Sizes:
    """Gives `forward` the sizes that differ among instances."""

    def __init__(self, graph: fx.Graph, taken: set[str]) -> None:
        self.graph, self.taken = graph, taken
        self.nodes: dict[object, fx.Node] = {}
        self.kept: list[tuple[Path, Size]] = []
        self.seen = Counter[Read]()  # among the arguments of one call

    def fill(self, filling: int | Formula | Size | Read) -> int | fx.Node:
        if isinstance(filling, Formula):
            return Named.of(filling)
        if isinstance(filling, int):
            return filling
        if isinstance(filling, Size):
            if filling not in self.nodes:
                self.nodes[filling] = self._add("get_attr", "size")
                notes(self.nodes[filling]).path = (self._keep(filling),)
            return self.nodes[filling]
        # Of equal sizes, as in a square image, a call takes one after the other.
        read = filling.tensor, filling.axes[self.seen[filling] % len(filling.axes)]
        self.seen[filling] += 1
        if read not in self.nodes:
            self.nodes[read] = self._add("call_method", "size", *read)
        part = self.nodes[read], filling.over
        if filling.over > 1 and part not in self.nodes:
            self.nodes[part] = self._add("call_function", operator.floordiv, *part)
            part[0].append(self.nodes[part])
        return self.nodes.get(part, part[0])

    def _add(self, op: str, target: Any, *args: Any) -> fx.Node:
        noted = Notes(Info(torch.int64, (), host=True, value=dims.fresh()))
        with self.graph.inserting_after(placeholders(self.graph)[-1]):
            return create(self.graph, op, target, args, noted=noted)

    def _keep(self, size: Size) -> str:
        name = size.parameter.name
        if size != Size(size.parameter):
            attends = any(has(node, Trait.ATTENTION) for node in self.graph.nodes)
            is_heads = attends and size.times == 1 and size.over >= 8
            name = unique("heads" if is_heads else "size", self.taken)
            self.taken.add(name)
        self.kept.append(((name,), size))
        return name


def _visit(value: Any, order: dict[ModuleClass, None]) -> None:
    """Add each class that `value` makes, after those that it uses."""
    if isinstance(value, Repeat | Maybe):
        _visit(value.item, order)
    elif isinstance(value, Either):
        _visit(value.other, order)
        _visit(value.chosen, order)
    elif isinstance(value, New):
        for inner in (value.target, *value.args, *(v for _, v in value.kwargs)):
            _visit(inner, order)
    elif isinstance(value, ModuleClass) and value not in order:
        for inner in (*value.items, *(new for _, new in value.assignments)):
            _visit(inner, order)
        order[value] = None
