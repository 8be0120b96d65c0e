"""Arranges a graph's outermost blocks as a stem, stages, a decoder and a head."""

from collections import Counter
from collections.abc import Iterator

from torch import fx

from onnx2fx.ir.nodes import info, results
from onnx2fx.recover.blocks import motifs, steps
from onnx2fx.recover.blocks.arrange import arrange, list_block, sequence
from onnx2fx.recover.blocks.chains import Chain, Chains, cut, flattened, merges
from onnx2fx.recover.blocks.labels import Labels
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.blocks.steps import Kernel
from onnx2fx.recover.dataflow import Dataflow

_MIN_TOWERS = 3


def arrange_model(parts: list[Part], flow: Dataflow) -> list[Part]:
    """The same steps, under parts that have names."""
    returned: list[fx.Node] = []
    fx.map_arg(results(flow.graph), returned.append)
    chains = Chains(parts, set(returned))
    known = motifs.templates([each for part in parts for each in part.walk()])
    motifs.find_blocks(chains.all)
    labels = Labels(flow.steps)
    for chain in chains.all:
        own = motifs.templates(flattened(chain))
        for segment in chain:
            segment[:] = motifs.labelled_blocks(segment, labels)
            segment[:] = motifs.separable_pairs(motifs.like_blocks(segment, own))
    head = _take_head(chains, flow)
    _plain_blocks(chains.all)
    for part in [*flattened(map(flattened, chains.all)), *flattened(head)]:
        arrange(part, known)
    arranged = _Backbone(bool(head)).arrange([chain for chain in chains.all if chain])
    return [*arranged, *_head(head, flow)]


def _take_head(chains: Chains, flow: Dataflow) -> list[list[Part]]:
    """Removes the towers that make the predictions, and all that follows them."""
    segments = [segment for chain in chains.all for segment in chain]
    segments.sort(key=lambda segment: flow.position[segment[-1].last])
    home = {node: s[-1].last for s in segments for part in s for node in part.steps}
    later: dict[fx.Node, int] = {}  # the most kernels on any way on from a segment
    for segment in reversed(segments):
        own = later.get(segment[-1].last, 0) + len(kernels_in(segment))
        for node in Part.of(Kind.RUN, segment).inputs:
            if node in home:
                later[home[node]] = max(later.get(home[node], 0), own)

    def is_tower(segment: list[Part]) -> bool:
        kernels = [part for part in segment if part.kernels]
        plain = all(part.kind in (Kind.UNIT, Kind.PLAIN) for part in kernels)
        last = segment[-1].last
        follows = segment[0].inputs[:1] and segment[0].inputs[0] in home
        # Boxes may be decoded with one more kernel, once the towers are joined.
        joined = all(map(merges, chains.users[last]))
        return bool(kernels and plain and follows) and later.get(last, 0) <= joined

    taken: dict[fx.Node, list[Part]] = {}
    towers = 0
    for segment in segments:
        inputs = Part.of(Kind.RUN, segment).inputs
        if any(home.get(node) in taken for node in inputs):
            taken[segment[-1].last] = segment
        elif is_tower(segment) and not merges(segment[0]):
            taken[segment[-1].last] = segment
            towers += 1
    if towers < _MIN_TOWERS:
        return []
    for chain in chains.all:
        chain[:] = [segment for segment in chain if segment[-1].last not in taken]
    return list(taken.values())


def _head(segments: list[list[Part]], flow: Dataflow) -> list[Part]:
    if not segments:
        return []
    made = {segment[-1].last for segment in segments}
    towers, rest = [], []
    for segment in segments:
        count = max((i + 1 for i, p in enumerate(segment) if p.kernels), default=0)
        if count and made.isdisjoint(segment[0].inputs):
            for part in segment[:count]:
                part.called("blocks" * part.is_block, listed=True)
            towers.append(sequence(segment[:count], "towers", listed=True))
            segment = segment[count:]
        rest += segment
    return [Part.of(Kind.RUN, [*towers, *rest]).called("head")]


def _plain_blocks(chains: list[Chain]) -> None:
    """With no blocks in a chain, the units at each resolution make one, as in VGG."""
    for chain in chains:
        if any(part.is_block for part in flattened(chain)):
            continue
        cuts = [cut(segment, _ends_plain_block) for segment in chain]
        found = [run for runs in cuts for run in runs if _is_plain_block(run)]
        for segment, runs in zip(chain, cuts, strict=True) if found[1:] else ():
            segment.clear()
            for run in runs:
                plain = _is_plain_block(run)
                segment += [Part.of(Kind.PLAIN, run)] if plain else run
                segment[-1].sequential = plain


def _is_plain_block(run: list[Part]) -> bool:
    return (
        len(run) > 1 and run[0].kind is Kind.UNIT and Kernel.SPATIAL in run[0].kernels
    )


def _ends_plain_block(before: Part, part: Part) -> bool:
    if before.kind is not Kind.UNIT or part.kind is not Kind.UNIT:
        return True
    same = motifs.resolution(before.last) == motifs.resolution(part.last)
    return not same or before.kernels != part.kernels


class _Backbone:
    def __init__(self, has_head: bool) -> None:
        self.has_head = has_head
        self.trunks = Counter[str]()

    def arrange(self, chains: list[Chain]) -> list[Part]:
        made = {n for c in chains for part in flattened(c) for n in part.steps}
        main = max(chains, key=lambda c: len(kernels_in(flattened(c))), default=None)
        arranged: list[Part] = []
        for chain in chains:
            parts = flattened(chain)
            taps = {segment[-1] for segment in chain}
            is_source = made.isdisjoint(parts[0].inputs[:1])
            if not any(part.is_block for part in parts):
                arranged += parts
            elif is_source or chain is main:
                arranged += self._trunk(parts, taps, chain is main)
            else:
                arranged += _later_blocks(parts, taps, "branches")
        return arranged

    def _trunk(self, parts: list[Part], taps: set[Part], is_main: bool) -> list[Part]:
        first = next(i for i, part in enumerate(parts) if part.is_block)
        joins = (i for i in range(first, len(parts)) if merges(parts[i]))
        stop = next(joins, len(parts))
        last = max(i for i in range(first, stop) if parts[i].is_block) + 1
        first -= _first_transition(parts[:last], first)
        stages = _stages(parts[first:last], taps)
        if len(stages) == 1 or all(len(stage) == 1 for stage in stages):
            items = flattened(stages)
            name = "layers" if parts[last - 1].kind is Kind.LAYER else "blocks"
        else:
            items, name = [*map(_stage, stages)], "stages"
        self.trunks[name] += 1
        name += str(self.trunks[name]) * (self.trunks[name] > 1)
        for item in items:
            item.called(name * (item.is_block or item.sequential), listed=True)
        rest = _later_blocks(parts[last:], taps, "neck" if self.has_head else "decoder")
        if is_main and not self.has_head:
            rest = _with_classifier(rest, taps)
        return [*_with_stem(parts[:first], taps), *items, *rest]


def _first_transition(parts: list[Part], first: int) -> bool:
    """Whether the unit before the first block is like those before the others."""
    others = [
        before.form
        for before, part in zip(parts[first:], parts[first + 1 :], strict=False)
        if part.is_block and before.kind is Kind.UNIT
    ]
    has_stem = first > 0 and bool(kernels_in(parts[: first - 1]))
    return has_stem and parts[first - 1].form in others


def _stages(parts: list[Part], taps: set[Part]) -> list[list[Part]]:
    """A change of resolution or of width starts a stage."""

    def between(before: Part, part: Part) -> bool:
        if not (before.is_block and part.is_block):
            return before.is_block or part.is_block or before in taps
        if Kind.CONCAT in (before.kind, part.kind):  # each of those has its own width
            same = motifs.resolution(before.last) == motifs.resolution(part.last)
            return not same or (before.kind is not part.kind and not part.keeps_shape)
        return not part.keeps_shape

    stages: list[list[Part]] = []
    runs = cut(parts, between)
    for before, run in zip([[], *runs], runs, strict=False):
        joins = (
            bool(before) and before[-1] not in taps and _belong_together(before, run)
        )
        if joins and before[0].is_block == stages[-1][0].is_block:
            stages[-1] += run
        else:
            stages.append(list(run))
    for stage in stages:
        if not any(part.is_block for part in stage):
            stage[:] = [sequence(list(stage), "") if kernels_in(stage) else _run(stage)]
    return stages


def _run(parts: list[Part]) -> Part:
    return Part.of(Kind.RUN, list(parts))


def _belong_together(before: list[Part], run: list[Part]) -> bool:
    """Upsampling closes a stage. A pool opens one, and so may a lone unit."""
    if not run[0].is_block:
        upsamples = any(steps.upsamples(node) for part in run for node in part.steps)
        return before[0].is_block and upsamples
    if before[0].is_block:
        return False
    is_short = len(run) == 1 or run[0].kind is Kind.CONCAT
    return not kernels_in(before) or (is_short and before[0].kind is Kind.UNIT)


def _stage(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if part.is_block:
            list_block(part)
    return sequence(parts, "")


def _later_blocks(parts: list[Part], taps: set[Part], name: str) -> list[Part]:
    """Each run of blocks between two merges is an item of one list."""
    runs = cut(parts, lambda a, b: not (a.is_block and b.is_block) or a in taps)
    return [
        _stage(run).called(name, listed=True) if run[0].is_block else run[0]
        for run in runs
    ]


def _with_stem(parts: list[Part], taps: set[Part]) -> Iterator[Part]:
    for run in cut(parts, lambda before, part: before in taps or merges(part)):
        start = next((i for i, p in enumerate(run) if p.kind is Kind.UNIT), None)
        if start is None or Kernel.LOOKUP in kernels_in(run):
            yield from run
            continue
        rank = info(run[start].last).rank
        ends = (i for i in range(start, len(run)) if info(run[i].last).rank != rank)
        stop = next(ends, len(run))
        yield from (*run[:start], sequence(run[start:stop], "stem"), *run[stop:])


def _with_classifier(parts: list[Part], taps: set[Part]) -> list[Part]:
    """The last kernel is the head."""
    for index in reversed(range(len(parts))):
        if parts[index].kernels:
            if parts[index].kind is Kind.UNIT:
                kernel = next(part for part in parts[index].parts if part.kernels)
                kernel.called("head")
            break
    return parts
