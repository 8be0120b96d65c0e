"""Follows a wrong output back to the first ONNX value that the module missed."""

import difflib
import re
from collections.abc import Collection, Iterable

from onnx2fx.emit.locations import locations
from onnx2fx.pipeline import Translation
from onnx2fx.reader.model import Graph
from onnx2fx.verification.report import Divergence


def downstream(graph: Graph, sources: Iterable[str]) -> set[str]:
    """These values, and all that are computed from them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.reads):
            reached.update(filter(None, node.outputs))
    return reached


def first_missed(
    graph: Graph, wrong: Collection[str], seen: Collection[str], missed: Collection[str]
) -> str | None:
    """The earliest missed value that leads to a `wrong` output by no right value.

    A value that was missed, but is followed by right ones, was only refactored away.
    """
    suspects, first = set(wrong), None
    for node in reversed(graph.nodes):
        if found := [name for name in node.outputs if name in suspects]:
            suspects.update(name for name in node.reads if name not in seen)
            first = next((n for n in found if n in missed or n in wrong), first)
    return first


def locate(graph: Graph, value: str, translation: Translation, code: str) -> Divergence:
    """Where `value` comes from, in the graph and in `code`, which may be edited."""
    node = next(node for node in graph.nodes if value in node.outputs)
    location = locations(translation.printed).get(value)
    if location and code != translation.code:
        location = _moved(location, translation.code, code)
    return Divergence(node.label, node.op, value, location)


def _moved(location: str, generated: str, edited: str) -> str | None:
    """The same place in an edited file; None if little is left of it."""
    found = re.search(r"line (\d+)", location)
    if not found:
        return None
    old, new, index = generated.splitlines(), edited.splitlines(), int(found[1]) - 1
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if start <= index < end:
            span = new[new_start:new_end]
            if tag == "equal":
                line = new_start + index - start
            elif close := difflib.get_close_matches(old[index], span, n=1):
                line = new_start + span.index(close[0])
            else:
                return None
            return f"{location[: found.start()]}line {line + 1}: {new[line].strip()}"
    return None
