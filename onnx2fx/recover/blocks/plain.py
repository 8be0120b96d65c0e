"""Finds the blocks that have no fork: by their names, their like, or their repeats."""

from collections.abc import Hashable, Iterator
from itertools import takewhile

from onnx2fx.recover.blocks import motifs, steps
from onnx2fx.recover.blocks.chains import Chain, Segment, branches, cut, flattened
from onnx2fx.recover.blocks.labels import Labels
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.blocks.steps import Kernel

Template = tuple[Hashable, ...]  # of a run of units

_MAX_TEMPLATES = 16
_MAX_PERIOD = 32
_MIN_STEPS = 4  # of a run that is a block only because it repeats
_MIN_REPEATS = 3


def template_of(parts: list[Part]) -> Template:
    """Each unit's kernel, and whether it is activated. Gates are optional."""
    return tuple(
        (part.kernels, any(map(steps.activates, part.steps)))
        for part in parts
        if part.kind is not Kind.GATE
    )


def templates(parts: list[Part]) -> list[Template]:
    """What the residual blocks among these do beside their sums, longest first."""
    found = set()
    for part in parts:
        if part.kind is Kind.RESIDUAL and not part.attends:
            branch = motifs.units(branches(part.core)[0])
            if all(each.kind in (Kind.UNIT, Kind.GATE) for each in branch):
                found.add(template_of(branch))
    return sorted(
        (each for each in found if each[1:]), key=lambda t: (-len(t), str(t))
    )[:_MAX_TEMPLATES]


def like_blocks(segment: Segment, known: list[Template]) -> Segment:
    """Units that are a residual block but for its sum, as those with a stride are."""
    for template in known:
        segment = list(_matched(segment, template))
    return segment


def _matched(segment: Segment, template: Template) -> Iterator[Part]:
    index = 0
    while index < len(segment):
        window = segment[index : index + 2 * len(template)]
        window = list(takewhile(lambda p: p.kind in (Kind.UNIT, Kind.GATE), window))
        ends = [i + 1 for i, part in enumerate(window) if part.kind is Kind.UNIT]
        run = window[: ends[len(template) - 1]] if len(ends) >= len(template) else []
        if run and run[0].kind is Kind.UNIT and template_of(run) == template:
            yield Part.of(Kind.PLAIN, run)
            index += len(run)
        else:
            yield segment[index]
            index += 1


def separable_pairs(segment: Segment) -> Segment:
    """A depthwise unit and the pointwise one after it."""
    pairs: list[Template] = [
        (((Kernel.DEPTHWISE,), first), ((Kernel.POINTWISE,), second))
        for first in (False, True)
        for second in (False, True)
    ]
    return like_blocks(segment, pairs)


def labelled_blocks(segment: Segment, labels: Labels) -> Segment:
    """Units whose names, such as `block_3_expand`, put them in one block."""
    keys = [labels.block_of(p) if p.kind is Kind.UNIT else None for p in segment]
    stops = {key: index + 1 for index, key in enumerate(keys)}
    found: Segment = []
    index = 0
    while index < len(segment):
        key = keys[index]
        run = segment[index : stops.pop(key, 0)] if key else []
        if not (key and labels.is_whole(key, run)) or any(p.is_block for p in run):
            run = segment[index : index + 1]
        found.append(Part.of(Kind.PLAIN, run) if run[1:] else run[0])
        index += len(run)
    return found


def blocks_by_resolution(chain: Chain) -> None:
    """The convolutions in a row at one resolution, unless they are the stem."""

    def between(before: Part, part: Part) -> bool:
        if not (before.kind is part.kind is Kind.UNIT and before.is_convolution):
            return True
        activates = any(map(steps.activates, part.steps))
        is_last = not activates and part.kernels != before.kernels
        return is_last or part.changes_resolution

    def is_block(run: list[Part]) -> bool:
        least = 2 if run[0].kernels == (Kernel.SPATIAL,) else 3
        return len(run) >= least and run[0] not in stem

    line = flattened(chain)
    stem = set(takewhile(lambda part: not part.is_block, line))
    stem = stem if len(stem) < len(line) else set()
    cuts = [cut(segment, between) for segment in chain]
    # One short run may as well stay in the model's own `forward`.
    if sum(len(run) for runs in cuts for run in runs if is_block(run)) > 2:
        for segment, runs in zip(chain, cuts, strict=True):
            segment[:] = flattened([_sequential(r)] if is_block(r) else r for r in runs)


def _sequential(parts: list[Part]) -> Part:
    block = Part.of(Kind.PLAIN, parts)
    block.sequential = True
    return block


def repeated_runs(segment: Segment) -> Segment:
    """Steps that are done over again, one run right after the other."""
    numbers: dict[Hashable, int] = {}
    forms = [
        numbers.setdefault(part if part.is_block else part.form, len(numbers))
        for part in segment
    ]
    found: Segment = []
    index = 0
    while index < len(segment):
        period, count = _repeat_at(segment, forms, index)
        for _ in range(count):
            run = segment[index : index + period]
            found += [_sequential(run)] if count > 1 else run
            index += period
    return found


def _repeat_at(segment: Segment, forms: list[int], start: int) -> tuple[int, int]:
    """The length of the shortest run that repeats from `start`, and how many times."""
    for period in range(1, _MAX_PERIOD + 1):
        pattern, count = forms[start : start + period], 1
        if forms[start + period : start + 2 * period] != pattern:
            continue
        run = segment[start : start + period]
        if sum(len(part.steps) for part in run) < _MIN_STEPS or not kernels_in(run):
            break
        while forms[start + count * period : start + (count + 1) * period] == pattern:
            count += 1
        if count >= _MIN_REPEATS or len(kernels_in(run)) > 1:
            return period, count
    return 1, 1
