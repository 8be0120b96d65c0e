"""Tells by their names and types which inputs and outputs are the layers' state."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product

from torch import fx

from onnx2fx.ir.cache import CachePorts, Layout
from onnx2fx.ir.identifiers import identifier, snake_case
from onnx2fx.ir.info import Info
from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program

_NUMBER = re.compile(r"(?<!\d)(0|[1-9]\d{0,2})(?!\d)")
_CACHE = r"past|present|caches?|cached|kv"
_KEYS = r"k|v|keys?|values?"
_STATE = (
    rf"{_CACHE}|states?|mems?|memory|buf|buffers?|history|carry|hidden|cell|h|c|new|next"
    r"|prev|previous"
)


@dataclass(frozen=True)
class Series:
    """The ports whose names differ only in a number."""

    pattern: str
    positions: tuple[int, ...]
    layers: tuple[int, ...]
    types: tuple[Info, ...]

    def mentions(self, words: str) -> bool:
        own = re.findall("[a-z]+", snake_case(self.pattern))
        return any(re.fullmatch(words, word) for word in own)


def find_cache(program: Program) -> CachePorts | None:
    if len(program.model.graph.outputs) < 2:  # one alone isn't returned in a tuple
        return None
    inputs, outputs = _all_series(program)
    pairs = _pairs(inputs, outputs)
    taken = _layout(_with_kin(inputs, [*pairs])) or _layout(pairs)
    renewed = [*pairs.values()]
    returned = _layout(_with_kin(outputs, renewed)) or _layout(renewed)
    if taken and returned and _can_be_starred(program, taken):
        return CachePorts(taken, returned)
    returned = _layout(series for series in outputs if series.mentions(_CACHE))
    return CachePorts(None, returned) if returned and len(returned.slots) > 1 else None


def _with_kin(series: list[Series], state: list[Series]) -> list[Series]:
    """`state`, and parts that are only read or only given, like an encoder's keys."""
    stems, layers = {_stem(each) for each in state}, {each.layers for each in state}
    return [
        each
        for each in series
        if each in state
        or (each.layers in layers and (_stem(each) in stems or each.mentions(_KEYS)))
    ]


def _can_be_starred(program: Program, cache: Layout) -> bool:
    """Some input must remain. After the cache, None stands for one that is missing."""
    inputs = placeholders(program.graph)[: len(program.model.graph.inputs)]
    later = (info(node).containers for node in inputs[cache.stop :])
    return len(cache.slots) < len(inputs) and not any("optional" in c for c in later)


def is_all_state(program: Program, ports: CachePorts) -> bool:
    """Whether the model gives each part anew. One that it only reads has no default."""
    assert ports.inputs
    renewed = {series.pattern for series in _pairs(*_all_series(program))}
    return renewed.issuperset(ports.inputs.parts)


def _all_series(program: Program) -> tuple[list[Series], list[Series]]:
    given = placeholders(program.graph)
    inputs = [identifier(notes(node).name or "x", "input") for node in given]
    outputs = [identifier(port.name) for port in program.model.graph.outputs]
    # A name that occurs twice gets a suffix in the file, which no pattern has.
    count = len(program.model.graph.inputs) * (len(set(inputs)) == len(inputs))
    return _series(inputs[:count], given[:count]), _series(
        outputs, results(program.graph)
    )


def _series(names: Sequence[str], nodes: Sequence[fx.Node]) -> list[Series]:
    choices = [
        {f"{name[: m.start()]}{{}}{name[m.end() :]}": int(m[0]) for m in matches}
        for name in names
        for matches in [_NUMBER.finditer(name)]
    ]
    # In `conv1_cache_7`, the layer's number is the one that takes the most values.
    counts = Counter(pattern for each in choices for pattern in each)
    members = defaultdict(list)
    for position, (each, node) in enumerate(zip(choices, nodes, strict=True)):
        if each and isinstance(node, fx.Node) and info(node).is_tensor:
            pattern = max(each, key=counts.__getitem__)
            members[pattern].append((position, each[pattern], info(node)))
    return [
        Series(pattern, *map(tuple, zip(*ports, strict=True)))
        for pattern, ports in members.items()
    ]


def _pairs(inputs: list[Series], outputs: list[Series]) -> dict[Series, Series]:
    """Each series of inputs that is state, and the outputs that renew it."""
    pairs: dict[Series, Series] = {}
    fitting = [pair for pair in product(inputs, outputs) if _renews(*pair)]
    for old, new in sorted(fitting, key=_likeness, reverse=True):
        if old not in pairs and new not in pairs.values():
            pairs[old] = new
    # Without a word for state, or with one layer, numbers may be mere counting.
    several = len({layer for series in pairs for layer in series.layers}) > 1
    words = _STATE if several else _CACHE
    named = any(series.mentions(words) for pair in pairs.items() for series in pair)
    return pairs if named else {}


def _likeness(pair: tuple[Series, Series]) -> float:
    return SequenceMatcher(None, pair[0].pattern, pair[1].pattern).ratio()


def _renews(old: Series, new: Series) -> bool:
    return old.layers == new.layers and all(map(_fits, old.types, new.types))


def _fits(old: Info, new: Info) -> bool:
    if old.shape is None or new.shape is None:
        return old.dtype == new.dtype
    sizes = zip(old.shape, new.shape, strict=False)
    fixed = [(a, b) for a, b in sizes if isinstance(a, int) and isinstance(b, int)]
    # A cache that was exported for one length comes back longer.
    longer = [a < b for a, b in fixed if a != b]
    return (old.dtype, old.rank) == (new.dtype, new.rank) and longer in ([], [True])


def _stem(series: Series) -> str:
    return series.pattern.partition("{}")[0]


def _layout(chosen: Iterable[Series]) -> Layout | None:
    """None unless the ports are adjacent, and ordered by layer or by part."""
    series = sorted(chosen, key=lambda each: each.positions)
    ports = sorted(
        (position, layer, each.pattern)
        for each in series
        for position, layer in zip(each.positions, each.layers, strict=True)
    )
    if not ports or any(sorted({*s.layers}) != [*s.layers] for s in series):
        return None
    for by_part in (False, True):
        layout = Layout(ports[0][0], {s.pattern: s.layers for s in series}, by_part)
        slots = enumerate(layout.slots.items(), layout.start)
        if [(position, layer, part) for position, ((layer, _), part) in slots] == ports:
            return layout
    return None
