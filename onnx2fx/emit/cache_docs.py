"""The docstring's lines for the layers' caches: a few, for any number of layers."""

import re
from collections import defaultdict
from itertools import groupby

from onnx2fx.ir.cache import Layout
from onnx2fx.ir.identifiers import identifier

Entry = tuple[str, str]  # a name and a type


def abridged(
    entries: list[Entry], layout: Layout | None, optional: bool
) -> list[Entry]:
    """With `past_{0..5}_{key,value}` in place of twelve entries."""
    if not layout:
        return entries
    own, parts = (
        entries[layout.start : layout.stop],
        defaultdict[str, list[Entry]](list),
    )
    for ((layer, _), part), (name, text) in zip(layout.slots.items(), own, strict=True):
        parts[part].append((_pattern(name, part, layer), text))
    lines = []
    for part, found in parts.items():
        name, text = found[0]
        if all(other == name and _agrees(text, each) for other, each in found):
            lines.append((name.replace("\0", _braced(layout.parts[part])), text))
    if len(lines) < len(parts):
        lines = own
    elif lines[1:] and not layout.by_part:
        lines = _merged(lines)
    lines = [(name, text + ", optional" * optional) for name, text in lines]
    return [*entries[: layout.start], *lines, *entries[layout.stop :]]


def _pattern(name: str, part: str, layer: int) -> str:
    """The file's own spelling of `part`, with a null for the number."""
    for number in re.finditer(r"\d+", name):
        before, after = name[: number.start()], name[number.end() :]
        if identifier(f"{before}{layer + 1}{after}") == part.format(layer + 1):
            return f"{before}\0{after}"
    return name


def _agrees(first: str, other: str) -> bool:
    """Whether they differ only in how much is known of the sizes that vary."""
    return re.findall(r"^\w+|\b\d+\b|,", first) == re.findall(r"^\w+|\b\d+\b|,", other)


def _braced(layers: tuple[int, ...]) -> str:
    if not layers[1:]:
        return str(layers[0])
    if layers[-1] - layers[0] == len(layers) - 1:
        return f"{{{layers[0]}..{layers[-1]}}}"
    return f"{{{','.join(map(str, layers))}}}"


def _merged(lines: list[Entry]) -> list[Entry]:
    """The parts of one layer come together, as a shell would expand the braces."""
    merged = []
    for (stem, text), run in groupby(lines, lambda e: (_stem(e[0]), e[1])):
        ends = [name.removeprefix(stem) for name, _ in run]
        merged.append((stem + (f"{{{','.join(ends)}}}" if ends[1:] else ends[0]), text))
    note = ", layer by layer" * (len(merged) > 1)
    return [(name, text + note) for name, text in merged]


def _stem(name: str) -> str:
    """`name` without the word at its end."""
    return re.sub(r"[A-Za-z]*$", "", name)
