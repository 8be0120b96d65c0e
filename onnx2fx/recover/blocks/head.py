"""A head is the towers that make the predictions, with all that follows them."""

from collections import defaultdict

from torch import fx

from onnx2fx.ir.identifiers import singular
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.recover.blocks.chains import Chain, Segment, merges
from onnx2fx.recover.blocks.inside import list_blocks
from onnx2fx.recover.blocks.parts import Kind, Part, kernels_in, sequence
from onnx2fx.recover.dataflow import Dataflow

_MIN_TOWERS = 3


def take_head(chains: list[Chain], flow: Dataflow) -> list[Part]:
    """Removes it from the chains, if there is one."""
    segments = [segment for chain in chains for segment in chain]
    segments.sort(key=lambda segment: flow.position[segment[-1].last])
    made = {part.last for segment in segments for part in segment}
    later = _kernels_after(segments)
    towers: list[list[Part]] = []
    rest: list[Part] = []
    taken: set[fx.Node] = set()
    for segment in segments:
        before = [i for i, part in enumerate(segment, 1) if _precedes_towers(part)]
        start = max(before, default=0)
        operands = (n for p in segment for s in p.steps for n in s.all_input_nodes)
        if not taken.isdisjoint(operands):
            start = 0
            rest += segment
        elif _is_tower(segment[start:], made, later, flow):
            stop = max(i + 1 for i, part in enumerate(segment) if part.kernels)
            towers.append(segment[start:stop])
            rest += segment[stop:]
        else:
            continue
        taken.update(node for part in segment[start:] for node in part.steps)
    if len(towers) < _MIN_TOWERS:
        return []
    for chain in chains:
        kept = ([part for part in each if part.last not in taken] for each in chain)
        chain[:] = filter(None, kept)
    return [Part.of(Kind.RUN, [*_listed(towers, flow), *rest]).called("head")]


def _kernels_after(segments: list[Segment]) -> dict[fx.Node, int]:
    """The most on any way on from the end of each segment."""
    later: defaultdict[fx.Node, int] = defaultdict(int)
    for segment in reversed(segments):
        own = later[segment[-1].last] + len(kernels_in(segment))
        for node in Part.of(Kind.RUN, segment).inputs:
            later[node] = max(later[node], own)
    return later


def _precedes_towers(part: Part) -> bool:
    is_plain = not part.kernels or part.kind in (Kind.UNIT, Kind.PLAIN)
    return merges(part) or not is_plain


def _is_tower(
    parts: list[Part], made: set[fx.Node], later: dict[fx.Node, int], flow: Dataflow
) -> bool:
    if not kernels_in(parts) or made.isdisjoint(parts[0].inputs):
        return False
    # Boxes may be decoded with one more kernel, once the towers are joined.
    is_joined = all(has(user, Trait.JOIN) for user in flow.users(parts[-1].last))
    return later[parts[-1].last] <= is_joined


def _listed(towers: list[list[Part]], flow: Dataflow) -> list[Part]:
    """The towers whose results are joined make a list of their own."""
    joins = [_join_after(tower[-1].last, flow) for tower in towers]
    apart = None not in joins and 1 < len(set(joins)) < len(joins)
    names: dict[fx.Node | None, str] = {}
    for join in dict.fromkeys(joins):
        name = _list_name(join, flow) if join and apart else "towers"
        names[join] = "towers" if name in names.values() else name
    return [
        sequence(list_blocks(tower), names[join], listed=True)
        for tower, join in zip(towers, joins, strict=True)
    ]


def _only_user(node: fx.Node, flow: Dataflow) -> fx.Node | None:
    users = flow.users(node)
    return users[0] if len(users) == 1 else None


def _join_after(node: fx.Node, flow: Dataflow) -> fx.Node | None:
    user = _only_user(node, flow)
    while user and not has(user, Trait.JOIN):
        user = _only_user(user, flow)
    return user


def _list_name(join: fx.Node, flow: Dataflow) -> str:
    """`box_towers` for those that make the output `boxes`."""
    last = join
    while (user := _only_user(last, flow)) and has(user, Trait.VIEW | Trait.KEEPS_TYPE):
        last = user
    scores = "score" if op_name(last) == "sigmoid" else ""
    word = singular(notes(last).role or scores)
    return f"{word}_towers" if word else "towers"
