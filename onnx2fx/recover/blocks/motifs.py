"""Finds units and blocks along chains, and gives each block the steps that close it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import takewhile

from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.chains import Chain, Segment, branches, cut
from onnx2fx.recover.blocks.labels import Labels
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in
from onnx2fx.recover.blocks.steps import Kernel

Template = tuple[Hashable, ...]  # of a run of units

_MAX_PERIOD = 6
_MAX_CLOSERS = 6


def find_blocks(chains: list[Chain]) -> None:
    """Rewrites each segment as units, blocks and the steps that are left."""
    segments = [segment for chain in chains for segment in chain]
    _close_blocks(segments)
    for segment in segments:
        segment[:] = _pooled_pyramids(_open_concats(_layers(units(segment))))
    _close_concats(segments)


def core(block: Part) -> Part:
    """A block's region, without the steps that it took in around that."""
    inner = [part for part in block.parts if part.kind is block.kind]
    has_join = len(block.parts[-1].inputs) > 1 and not block.parts[-1].parts
    return block if has_join or not inner else core(inner[0])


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
                forms = [each.form for each in takewhile(_may_close(part), after)]
                like = part.kind, part.attends, kernels_in(branches(part)[0])
                closers[part] = [(like, *forms[:end]) for end in range(len(forms) + 1)]
                votes.update(closers[part])
    lengths = {
        part: sum(2 * votes[key] > votes[like] for key in keys)
        for part, (like, *keys) in closers.items()
    }
    _extend(segments, lengths)


def _may_close(block: Part) -> Callable[[Part], bool]:
    opens_with_norm = steps.normalises(branches(block)[0][0].steps[0])

    def may_close(part: Part) -> bool:
        if not _is_simple(part):
            return False
        if block.kind is Kind.CONCAT:  # such as a shuffle of the channels
            return has(part.last, Trait.VIEW | Trait.ACTIVATION)
        closes = steps.normalises(part.last) or steps.activates(part.last)
        return part.keeps_shape and not (closes and opens_with_norm)

    return may_close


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
    return part.keeps_shape and not has(part.last, Trait.SELECTS)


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
    return set(part.kernels) == {Kernel.POINTWISE} and part.keeps_shape


def _last_mixers(run: list[Part]) -> list[Part]:
    """The feed-forward at the end, with the attentions or the one mixer before it."""
    count = len(list(takewhile(lambda part: part.attends, reversed(run[:-1]))))
    return run[-1 - max(count, 1) :]


def _period(run: list[Part]) -> int | None:
    """The length of a layer that has a feed-forward at both ends, as a Conformer's."""
    forms = [(part.attends, _feeds_forward(part)) for part in run]
    for period in range(3, min(_MAX_PERIOD, len(run) // 2) + 1):
        pattern = forms[:period]
        is_layer = _feeds_forward(run[0]) and any(attends for attends, _ in pattern)
        if is_layer and forms == pattern * (len(run) // period):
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
    region = core(block)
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
            branch = units(branches(core(part))[0])
            if all(each.kind in (Kind.UNIT, Kind.GATE) for each in branch):
                found.add(template_of(branch))
    return sorted((each for each in found if each[1:]), key=lambda t: (-len(t), str(t)))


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
    keys = {p: labels.block_of(p) for p in segment if p.kind is Kind.UNIT}
    spans: defaultdict[str | None, list[int]] = defaultdict(list)
    for index, part in enumerate(segment):
        spans[keys.get(part)].append(index)
    found: Segment = []
    index = 0
    while index < len(segment):
        key = keys.get(segment[index])
        run = segment[index : spans[key][-1] + 1] if key else []
        if key and not any(p.is_block for p in run) and labels.is_whole(key, run):
            found.append(Part.of(Kind.PLAIN, run))
            index += len(run)
        else:
            found.append(segment[index])
            index += 1
    return found


def resolution(node: fx.Node) -> Hashable:
    """The sizes of a feature map, but for its channels."""
    return (info(node).shape or ())[2:]
