"""Modules pass tuples and lists of state, in place of its single tensors."""

import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import fx

from onnx2fx.ir import cache
from onnx2fx.ir.cache import CACHE, CACHES, Layout, Slot
from onnx2fx.ir.info import Info
from onnx2fx.ir.module import Module
from onnx2fx.ir.nodes import info, op_name, placeholders, results
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover import roles


@dataclass(frozen=True)
class Span:
    """Some layers' tuples as a list; or, with `places`, some parts of one layer."""

    layers: range
    places: range | None = None

    def __contains__(self, slot: Slot) -> bool:
        return slot[0] in self.layers and (not self.places or slot[1] in self.places)

    @property
    def type(self) -> Info:
        return CACHE if self.places else CACHES


@dataclass
class Opened:
    """One layer's tensors, where a module reads them from their bundle."""

    graph: fx.Graph
    reads: dict[Slot, fx.Node]  # each `cache[place]`


def _spans(slots: Collection[Slot], layout: Layout, module: Module) -> list[Span]:
    """The fewest bundles that hold just these."""
    widths, held = layout.widths, Counter(layer for layer, _ in slots)
    is_layer = any(name[-1].isdigit() for name in module.path)
    if len(slots) == len(layout.slots) and (len(held) > 1 or not is_layer):
        return [Span(range(len(widths)))]
    spans = []
    for whole, run in groupby(range(len(widths)), lambda i: held[i] == widths[i]):
        layers = [layer for layer in run if held[layer]]
        if whole and layers[1:]:
            spans.append(Span(range(layers[0], layers[-1] + 1)))
            continue
        for layer in layers:
            places = sorted(place for each, place in slots if each == layer)
            spans += (Span(range(layer, layer + 1), run) for run in _runs(places))
    return spans


def _runs(numbers: list[int]) -> Iterator[range]:
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        yield range(found[0], found[-1] + 1)


def add_call(
    graph: fx.Graph, target: Any, args: tuple[Any, ...], known: Info
) -> fx.Node:
    return create(graph, "call_function", target, args, noted=Notes(known))


def called_once(node: fx.Node, module: Module) -> Module | None:
    """The submodule that `node` calls, if nothing else does."""
    found = module.find(notes(node).path) if node.op == "call_module" else None
    return found if isinstance(found, Module) and len(found.calls) == 1 else None


def bundle_inputs(root: Module, layout: Layout) -> list[Opened]:
    assert root.forward
    graph = root.forward
    inputs = placeholders(graph)
    tensors = dict(zip(layout.slots, inputs[layout.start :], strict=False))
    layers: list[list[fx.Node]] = [[] for _ in layout.widths]
    for slot in sorted(tensors):
        layers[slot[0]].append(tensors[slot])
    with graph.inserting_after(inputs[-1]):
        past = add_call(graph, cache.grouped, (None, len(layers)), CACHES)
    notes(past).name = "past"
    opened = list(_hand_on(root, layout, tensors, {Span(range(len(layers))): past}))
    past.update_arg(0, layers)
    return opened


def _hand_on(
    module: Module,
    layout: Layout,
    tensors: dict[Slot, fx.Node],
    bundles: dict[Span, fx.Node],
) -> Iterator[Opened]:
    """Give the users of the `tensors` the `bundles` that hold them."""
    assert module.forward
    graph, slots = module.forward, {node: slot for slot, node in tensors.items()}

    def take(wanted: Span) -> fx.Node:
        slot = next(slot for slot in tensors if slot in wanted)
        span = next(span for span in bundles if slot in span)
        return _taken(bundles[span], span, wanted, layout)

    for call in graph.find_nodes(op="call_module"):
        inner = called_once(call, module)
        passed = {slots[n]: i for i, n in enumerate(call.args) if n in slots}
        others = (n for n in call.all_input_nodes if n not in slots)
        # An empty cache takes its batch and device from another argument.
        if not (inner and passed and any(info(n).is_tensor for n in others)):
            continue
        assert inner.forward
        spans, old = _spans(passed, layout, inner), placeholders(inner.forward)
        given, first, new = inner.calls[0].inputs, min(passed.values()), {}
        if all(span.places for span in spans):  # before what all layers share
            first = next(
                (i for i in range(1, first) if roles.is_shared(given[i])), first
            )
        for span in spans:
            with inner.forward.inserting_before(old[first]):
                noted = Notes(span.type, name="past")
                new[span] = create(inner.forward, "placeholder", "value", noted=noted)
        yield from _hand_on(inner, layout, {s: old[i] for s, i in passed.items()}, new)
        for index in (gone := passed.values()):
            inner.forward.erase_node(old[index])
        with graph.inserting_before(call):
            call.args = (*_spliced(call.args, gone, first, map(take, spans)),)
        given[:] = _spliced(given, gone, first, [given[min(gone)]] * len(spans))
    reads: defaultdict[int, dict[Slot, fx.Node]] = defaultdict(dict)
    for (layer, place), node in sorted(tensors.items()):
        if node.users:
            span = next(span for span in bundles if (layer, place) in span)
            places = span.places or range(layout.widths[layer])
            with graph.inserting_before(min(node.users)):
                args = take(Span(range(layer, layer + 1), places)), place - places[0]
                read = add_call(graph, operator.getitem, args, info(node))
            node.replace_all_uses_with(read)
            reads[layer][layer, place] = read
    yield from (Opened(graph, each) for each in reads.values())


def _spliced(
    items: Sequence[Any], gone: Collection[int], first: int, new: Any
) -> list[Any]:
    """`items` less those that are `gone`, with `new` from position `first` on."""
    kept = [x for i, x in enumerate(items) if i not in gone]
    return [*kept[:first], *new, *kept[first:]]


def _taken(node: fx.Node, span: Span, wanted: Span, layout: Layout) -> fx.Node:
    """What `wanted` spans, of a `node` that spans more."""
    if not wanted.places:
        return sliced(node, span.layers, wanted.layers)
    if not span.places:
        index = wanted.layers[0] - span.layers[0]
        node = add_call(node.graph, operator.getitem, (node, index), CACHE)
    places = span.places or range(layout.widths[wanted.layers[0]])
    return sliced(node, places, wanted.places)


def sliced(node: fx.Node, whole: range, part: range) -> fx.Node:
    if part == whole:
        return node
    stop = part.stop - whole.start if part.stop < whole.stop else None
    key = slice(part.start - whole.start or None, stop)
    return add_call(node.graph, operator.getitem, (node, key), info(node))


def bundle_outputs(root: Module, layout: Layout) -> None:
    assert root.forward
    graph, returned = root.forward, results(root.forward)
    types = tuple(map(info, returned[layout.start : layout.stop]))
    places = {slot: index for index, slot in enumerate(layout.slots, layout.start)}
    _return_bundles(root, layout, places)
    *others, present = results(graph)
    with graph.inserting_before(graph.output_node()):
        args = present, list(layout.slots)
        flat = add_call(graph, cache.ungrouped, args, Info(parts=types))
        picks = [
            add_call(graph, operator.getitem, (flat, i), t) for i, t in enumerate(types)
        ]
    others[layout.start : layout.start] = picks
    graph.output_node().args = (tuple(others),)


def _return_bundles(
    module: Module, layout: Layout, places: dict[Slot, int]
) -> list[Span]:
    """The results at these `places` give way to bundles, which come last."""
    assert module.forward
    graph, returned = module.forward, results(module.forward)
    uses, pieces = Counter(returned), dict[Span, fx.Node]()
    makers: defaultdict[fx.Node, dict[Slot, fx.Node]] = defaultdict(dict)
    for slot, index in places.items():
        node = returned[index]
        call = node.args[0] if op_name(node) == "getitem" else node
        is_result = call is node or info(call).parts is not None
        if (
            is_result
            and uses[node] == len(node.users) == 1
            and called_once(call, module)
        ):
            makers[call][slot] = node
    kept = [node for i, node in enumerate(returned) if i not in places.values()]
    loose = {slot: returned[index] for slot, index in places.items()}
    spans = _spans(places, layout, module)
    is_stack = not all(span.places for span in spans)
    for call, made in makers.items():
        if len(made) == len(info(call).parts or [call]):
            continue  # a module that makes nothing else, such as a projection
        for slot in made:
            del loose[slot]
        pieces |= _receive_bundles(call, module, layout, made, is_stack)
    for slot, node in loose.items():
        _name_part(node, layout.slots[slot])
    bundles = [_joined(span, layout, pieces, loose) for span in spans]
    for node in bundles:
        notes(node).name = "present"
    graph.output_node().args = ((*kept, *bundles),)
    for node in (node for made in makers.values() for node in made.values()):
        if not node.users:
            graph.erase_node(node)
    if module.path:
        outputs = module.calls[0].outputs
        firsts = [outputs[next(i for s, i in places.items() if s in x)] for x in spans]
        outputs[:] = [n for i, n in enumerate(outputs) if i not in places.values()]
        outputs += firsts
    return spans


def _name_part(node: fx.Node, part: str) -> None:
    """Keys and values that the layer goes on to use, as attention would call them."""
    word = re.search(r"(?<![a-z])(k(ey)?|v(alue)?)(?![a-z])(?!.*\{)", part)
    if word and any(
        op_name(user) == "matmul" or has(user, Trait.PERMUTE) for user in node.users
    ):
        notes(node).name = notes(node).name or word[0][0]


def _receive_bundles(
    call: fx.Node,
    module: Module,
    layout: Layout,
    made: dict[Slot, fx.Node],
    is_stack: bool,
) -> dict[Span, fx.Node]:
    inner = called_once(call, module)
    assert inner
    places: dict[Slot, Any] = {slot: node.args[1] for slot, node in made.items()}
    spans = _return_bundles(inner, layout, places)
    types = info(call).parts or ()
    kept = [index for index in range(len(types)) if index not in places.values()]
    for pick in list(call.users):
        if isinstance(index := pick.args[1], int) and index in kept:
            pick.update_arg(1, kept.index(index))
    parts = *(types[index] for index in kept), *(span.type for span in spans)
    notes(call).type, bundles = Info(parts=parts), {}
    for index, span in enumerate(spans, len(kept)):
        with call.graph.inserting_after(call):
            bundles[span] = add_call(
                call.graph, operator.getitem, (call, index), span.type
            )
        is_item = span.places and is_stack
        notes(bundles[span]).name = "cache" if is_item else "present"
    return bundles


def _joined(
    span: Span, layout: Layout, pieces: dict[Span, fx.Node], loose: dict[Slot, fx.Node]
) -> fx.Node:
    """One node for `span`, of the bundles and the single tensors that are at hand."""
    graph = next(iter([*pieces.values(), *loose.values()])).graph
    if span.places:
        layer, numbers = span.layers[0], span.places
        starts = {s.places[0]: s for s in pieces if s.places and layer in s.layers}
    else:
        numbers = span.layers
        starts = {s.layers[0]: s for s in pieces if not s.places}
    runs: list[fx.Node | list[fx.Node]] = []
    end = numbers.start
    for number in (number for number in numbers if number >= end):
        if piece := starts.get(number):
            runs.append(pieces[piece])
            end = (piece.places or piece.layers).stop
            continue
        if span.places:
            item = loose[layer, number]
        elif width := layout.widths[number]:
            one = Span(range(number, number + 1), range(width))
            item = _joined(one, layout, pieces, loose)
        else:
            item = _after(graph, cache.packed, (), CACHE)
        if not runs or not isinstance(runs[-1], list):
            runs.append([])
        runs[-1].append(item)
    nodes = [
        run if isinstance(run, fx.Node) else _written(run, span.type) for run in runs
    ]
    total = nodes[0]
    for node in nodes[1:]:
        total = _after(graph, operator.concat, (total, node), span.type)
    return total


def _written(items: list[fx.Node], known: Info) -> fx.Node:
    target, args = (cache.packed, (*items,)) if known == CACHE else (list, (items,))
    return _after(items[0].graph, target, args, known)


def _after(graph: fx.Graph, target: Any, args: tuple[Any, ...], known: Info) -> fx.Node:
    """A new node, as early as it can be."""
    operands = placeholders(graph)
    fx.map_arg(args, operands.append)
    with graph.inserting_after(max(operands) if operands else next(iter(graph.nodes))):
        return add_call(graph, target, args, known)
