"""Finds units and blocks along chains, and gives each block the steps that close it."""

from collections import Counter
from collections.abc import Hashable
from itertools import takewhile

from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.chains import Chain, Segment, branches, cut
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.blocks.steps import Kernel
from onnx2fx.recover.roles import is_norm

_MAX_PERIOD = 6
_MAX_CLOSERS = 6


def find_blocks(chains: list[Chain]) -> None:
    """Rewrites each segment as units, blocks and the steps that are left."""
    segments = [segment for chain in chains for segment in chain]
    _close_blocks(segments)
    for segment in segments:
        segment[:] = _pooled_pyramids(_open_concats(_layers(units(segment))))
    _close_concats(segments)


def _is_simple(part: Part) -> bool:
    return not part.kernels and len(part.inputs) == 1


def _close_blocks(segments: list[Segment]) -> None:
    """A step after a block is its own if it follows most of the blocks like it."""
    votes = Counter[Hashable]()
    closers: dict[Part, list[Hashable]] = {}
    for segment in segments:
        for index, part in enumerate(segment):
            if part.is_block:
                after = segment[index + 1 : index + 1 + _MAX_CLOSERS]
                forms = [each.form for each in _closers(part, after)]
                like = part.kind, part.attends, kernels_in(branches(part)[0])
                closers[part] = [(like, *forms[:end]) for end in range(len(forms) + 1)]
                votes.update(closers[part])
    lengths = {
        part: sum(2 * votes[key] > votes[like] for key in keys)
        for part, (like, *keys) in closers.items()
    }
    _extend(segments, lengths)


def _closers(block: Part, after: list[Part]) -> list[Part]:
    """Those that could be its own. If it begins with a norm, it needs no other."""
    opens_with_norm = is_norm(branches(block)[0][0].steps[0])

    def may_close(part: Part) -> bool:
        if not _is_simple(part) or has(part.last, Trait.INDEX):
            return False
        if has(part.last, Trait.VIEW):  # a shuffle of channels, or a turn for a norm
            return True
        if block.kind is Kind.CONCAT:
            return steps.activates(part.last)
        closes = is_norm(part.last) or steps.activates(part.last)
        return part.keeps_shape and not (closes and opens_with_norm)

    found = list(takewhile(may_close, after))
    while found and not _is_like(found[-1].last, block):
        found.pop()
    return found


def _is_like(result: fx.Node, block: Part) -> bool:
    """Whether it has the shape that the block takes or gives, but for the batch."""
    shapes = [(info(n).shape or ())[1:] for n in (result, block.source, block.last)]
    return shapes[0] in shapes[1:]


def units(segment: Segment) -> Segment:
    def continues(run: list[Part], part: Part) -> bool:
        is_kernel = bool(part.kernels) and not part.parts and len(part.inputs) <= 1
        if not kernels_in(run):
            return is_kernel and steps.pads(run[0].last)
        is_open = not any(each.parts for each in run[:1]) and len(run) < _MAX_CLOSERS
        return is_open and _is_simple(part) and _is_elementwise(part)

    runs: list[list[Part]] = []
    for part in segment:
        runs += [[]] * (not runs or not continues(runs[-1], part))
        runs[-1].append(part)
    return [
        Part.of(Kind.UNIT, run) if kernels_in(run) and not run[0].parts else run[0]
        for run in runs
    ]


def _is_elementwise(part: Part) -> bool:
    return part.keeps_shape and not steps.rearranges(part.last)


def _layers(segment: Segment) -> Segment:
    """Residuals that mix positions, with the feed-forward one after them."""
    found: Segment = []
    for run in cut(
        segment, lambda *pair: any(p.kind is not Kind.RESIDUAL for p in pair)
    ):
        period, start = _period(run), 0
        for end, part in enumerate(run, 1):
            if end % period == 0 if period else _feeds_forward(part):
                layer = run[start:end] if period else _last_mixers(run[start:end])
                found += run[start : end - len(layer)]
                found += [Part.of(Kind.LAYER, layer)] if layer[1:] else layer
                start = end
        found += run[start:]
    return found


def _feeds_forward(part: Part) -> bool:
    if part.kind is not Kind.RESIDUAL or part.attends or len(part.kernels) < 2:
        return False
    is_pointwise = set(part.kernels) == {Kernel.POINTWISE} and part.keeps_shape
    return is_pointwise and not any(map(steps.mixes_tokens, part.steps))


def _last_mixers(run: list[Part]) -> list[Part]:
    """The feed-forward at the end, with the attentions or the one mixer before it."""
    count = len(list(takewhile(lambda part: part.attends, reversed(run[:-1]))))
    return run[-1 - max(count, 1) :]


def _period(run: list[Part]) -> int | None:
    """The length of the layer that the run repeats, whatever its feed-forward is."""
    forms = [part.attends for part in run]
    for period in range(2, min(_MAX_PERIOD, len(run) // 2) + 1):
        pattern = forms[:period]
        ends_once = pattern == [*[True] * (period - 1), False]
        is_conformer = _feeds_forward(run[0]) and pattern.count(True) == 1
        if (ends_once or is_conformer) and forms == pattern * (len(run) // period):
            return period
    return None


def _is_pointwise(part: Part) -> bool:
    return part.kind is Kind.UNIT and part.kernels == (Kernel.POINTWISE,)


def _open_concats(segment: Segment) -> Segment:
    """A split-and-join block takes in the pointwise unit that makes its input."""
    found: Segment = []
    for part in segment:
        opens = part.kind is Kind.CONCAT and found and _is_pointwise(found[-1])
        if opens and _needs_opening(part):
            part = Part.of(Kind.CONCAT, [found.pop(), part])
        found.append(part)
    return found


def _close_concats(segments: list[Segment]) -> None:
    """And the one that mixes its results, unless most such blocks have none."""
    lengths: dict[Part, int] = {}
    for segment in segments:
        for index, part in enumerate(segment):
            if part.kind is Kind.CONCAT:
                after = segment[index + 1 : index + 3]
                gated = bool(after) and after[0].kind is Kind.GATE
                closed = len(after) > gated and _is_pointwise(after[gated])
                lengths[part] = (1 + gated) * closed
    if 2 * sum(map(bool, lengths.values())) >= len(lengths):
        _extend(segments, lengths)


def _extend(segments: list[Segment], lengths: dict[Part, int]) -> None:
    """Each of these blocks takes in so many of the parts after it."""
    for segment in segments:
        found, index = [], 0
        while index < len(segment):
            part = segment[index]
            taken = segment[index : index + 1 + lengths.get(part, 0)]
            found.append(Part.of(part.kind, taken) if taken[1:] else part)
            index += len(taken)
        segment[:] = found


def _needs_opening(block: Part) -> bool:
    """Unless each branch has a pointwise kernel of its own to start with."""
    region = block.core
    firsts = [kernels_in(branch)[:1] for branch in branches(region)]
    is_bare = region.inputs[0] in region.parts[-1].inputs
    splits = any(has(part.last, Trait.SPLIT | Trait.INDEX) for part in region.parts)
    return is_bare or splits or set(firsts) != {(Kernel.POINTWISE,)}


def _pooled_pyramids(segment: Segment) -> Segment:
    """Pools that are concatenated make a block with the unit before them."""
    found: Segment = []
    for part in segment:
        pools = part.kind is Kind.RUN and has(part.last, Trait.JOIN)
        pools = pools and any("pool" in steps.name_of(node) for node in part.steps)
        if pools and found and found[-1].kind is Kind.UNIT:
            part = Part.of(Kind.CONCAT, [found.pop(), part])
        found.append(part)
    return found
