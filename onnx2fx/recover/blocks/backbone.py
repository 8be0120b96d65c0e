"""Arranges a graph's outermost blocks as a stem, stages and what comes after them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

from torch import fx

from onnx2fx.ir.identifiers import singular, unique
from onnx2fx.ir.nodes import info
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.chains import Chain, cut, flattened, merges
from onnx2fx.recover.blocks.inside import list_blocks
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in, sequence
from onnx2fx.recover.blocks.steps import Kernel

_MIN_MLP = 3  # layers; two read as well one by one


def arrange_backbone(
    chains: list[Chain], order: Mapping[fx.Node, int], has_head: bool
) -> list[Part]:
    """A chain from an input is a trunk. The others branch off one."""
    lines = list(map(flattened, chains))
    taps = {segment[-1] for chain in chains for segment in chain}
    made = {node for line in lines for part in line for node in part.steps}
    main = max(lines, key=lambda line: len(kernels_in(line)), default=None)
    trunks = [
        line
        for line in lines
        if any(part.is_block for part in line)
        and (line is main or made.isdisjoint(line[0].inputs[:1]))
    ]
    names = iter(_trunk_names(trunks))
    taken: set[str] = set()
    before: list[Part] = []
    after: list[list[Part]] = []
    for line in lines:
        rest = line
        if any(line is trunk for trunk in trunks):
            start, stop = _span_of_stages(line)
            items, name = _stages_or_blocks(line[start:stop], taps)
            taken.add(name := unique(next(names) or name, taken))
            before += _with_stem(line[:start], taps)
            before += [item.called(name * _is_item(item), True) for item in items]
            rest = line[stop:]
        if line is main and not has_head:
            rest = _with_classifier(rest, taps, has_body=rest is not line)
        after.append(rest)
    later = "neck" if has_head else "decoder" if _goes_up(after) else "branches"
    parts = [part for line in after for part in _with_runs(line, taps, later)]
    parts = [*before, *sorted(parts, key=lambda part: order[part.last])]
    counts = Counter(part.name for part in parts)
    for part in parts:
        if part.listed and counts[part.name] == 1:
            part.called(singular(part.name))
    return parts


def _trunk_names(trunks: list[list[Part]]) -> list[str]:
    """`encoder` and `decoder`, if the blocks of one of two attend to the other."""
    made = [{node for part in trunk for node in part.steps} for trunk in trunks]
    attend = [
        any(part.attends and not other.isdisjoint(part.inputs) for part in trunk)
        for trunk, other in zip(trunks, reversed(made), strict=True)
    ]
    if sorted(attend) != [False, True]:
        return [""] * len(trunks)
    return ["decoder" if each else "encoder" for each in attend]


def _goes_up(lines: list[list[Part]]) -> bool:
    return any(steps.upsamples(n) for part in flattened(lines) for n in part.steps)


def _is_item(part: Part) -> bool:
    return part.is_block or part.sequential


def _span_of_stages(line: list[Part]) -> tuple[int, int]:
    """From the first block to the last before a merge, or before a run of kernels."""
    start = next(index for index, part in enumerate(line) if part.is_block)
    stop, loose = start + 1, 0
    for index, part in enumerate(line[stop:], stop):
        loose = 0 if part.is_block else loose + len(part.kernels)
        if merges(part) or loose > 2:
            break
        stop = index + 1 if part.is_block else stop
    # The last unit of the stem may be like those that open the later stages.
    openers = {a.form for a, b in pairwise(line[start:stop]) if _opens(a, b)}
    if kernels_in(line[: max(start - 1, 0)]) and _opens(*line[start - 1 : start + 1]):
        start -= line[start - 1].form in openers
    return start, stop


def _opens(unit: Part, block: Part) -> bool:
    return unit.kind is Kind.UNIT and block.is_block and unit.changes_resolution


def _stages_or_blocks(parts: list[Part], taps: set[Part]) -> tuple[list[Part], str]:
    stages = _stages(parts, taps)
    long = [stage for stage in stages if len(stage) > 1]
    few = 4 * len(long) <= len(stages) and all(p.is_block for p in flattened(long))
    if len(stages) == 1 or few:
        return flattened(stages), "layers" if parts[-1].kind is Kind.LAYER else "blocks"
    return [*map(_stage, stages)], "stages"


def _stages(parts: list[Part], taps: set[Part]) -> list[list[Part]]:
    """A change of resolution or of width starts a stage."""

    def between(before: Part, part: Part) -> bool:
        if not (before.is_block and part.is_block):
            return before.is_block or part.is_block or before in taps
        if before.kind is part.kind is Kind.CONCAT:  # each of those has its own width
            return part.changes_resolution
        return not part.keeps_shape

    runs = cut(parts, between)
    stages = [list(runs[0])]
    for before, run in pairwise(runs):
        is_closed = not before[0].is_block and stages[-1] != before
        if before[-1] not in taps and not is_closed and _join(before, run):
            stages[-1] += run
        else:
            stages.append(list(run))
    return [
        stage if any(p.is_block for p in stage) else [_between(stage)]
        for stage in stages
    ]


def _join(before: list[Part], run: list[Part]) -> bool:
    """Upsampling closes a stage. A pool opens one, and so may a lone unit."""
    if before[0].is_block:
        return not run[0].is_block and _goes_up([run])
    is_short = len(run) == 1 or run[0].kind is Kind.CONCAT
    opens = not kernels_in(before) or (is_short and before[0].kind is Kind.UNIT)
    return run[0].is_block and opens


def _between(parts: list[Part]) -> Part:
    """What lies between two stages is an item too, if it has weights."""
    return sequence(parts, "") if kernels_in(parts) else Part.of(Kind.RUN, parts)


def _stage(parts: list[Part]) -> Part:
    return sequence(list_blocks(parts), "") if parts[1:] else parts[0]


def _with_runs(parts: list[Part], taps: set[Part], name: str) -> Iterator[Part]:
    """Each run of blocks between two merges is an item of one list."""
    for run in cut(parts, lambda a, b: not (a.is_block and b.is_block) or a in taps):
        first = run[0]
        if first.is_block:
            yield _stage(run).called(name, listed=True)
        elif first.kind is Kind.UNIT and first.is_strided and name != "branches":
            yield sequence(run, "downsample")
        else:
            yield first


def _with_stem(parts: list[Part], taps: set[Part]) -> list[Part]:
    """The units before the first block, with the pools between and after them."""
    kinds = [part.kind for part in parts]
    if Kind.UNIT not in kinds or Kernel.LOOKUP in kernels_in(
        parts[: kinds.index(Kind.UNIT) + 1]
    ):
        return parts
    start = kinds.index(Kind.UNIT)
    rank, stop = info(parts[start].last).rank, start + 1
    for index, (before, part) in enumerate(pairwise(parts[start:]), start + 1):
        if before in taps or merges(part) or info(part.last).rank != rank:
            break
        stop = stop if steps.rearranges(part.last) else index + 1
    return [*parts[:start], sequence(parts[start:stop], "stem"), *parts[stop:]]


def _with_classifier(parts: list[Part], taps: set[Part], has_body: bool) -> list[Part]:
    """Several matrices in a row at the end are one module."""
    stop = max((i + 1 for i, part in enumerate(parts) if part.kernels), default=0)
    if not stop or parts[stop - 1].kind is not Kind.UNIT:
        return parts
    start = stop - 1
    while start and _is_matrix(parts[start]) and _is_matrix(parts[start - 1]):
        if parts[start - 1] in taps:
            break
        start -= 1
    has_body = has_body or bool(kernels_in(parts[:start]))
    if stop - start < (2 if has_body else _MIN_MLP):
        return parts
    head = sequence(parts[start:stop], "head" if has_body else "mlp")
    return [*parts[:start], head, *parts[stop:]]


def _is_matrix(part: Part) -> bool:
    is_unit = part.kind is Kind.UNIT and part.kernels == (Kernel.POINTWISE,)
    return is_unit and not part.is_convolution
