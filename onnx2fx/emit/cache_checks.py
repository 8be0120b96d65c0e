"""The checks of the inputs, where some of those are the layers' caches."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

from onnx2fx.emit.checks import input_checks
from onnx2fx.emit.syntax import call, constant
from onnx2fx.ir.cache import Layout
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.requirements import Requirement, SameSize


def cache_checks(
    required: Iterable[Requirement], layout: Layout, names: list[str], past: str
) -> list[ast.stmt]:
    """`past` is the list's variable. What several layers need is checked in a loop."""
    slots = dict(enumerate(layout.slots, layout.start))
    parts = {position: layout.slots[slot] for position, slot in slots.items()}
    firsts = {part: position for position, part in reversed(parts.items())}
    checks: list[ast.stmt] = []
    common = defaultdict[Requirement, list[int]](list)
    for each in required:
        fields = ("input", "other") if isinstance(each, SameSize) else ("input",)
        own = {f: getattr(each, f) for f in fields if getattr(each, f) in slots}
        layers = {slots[position][0] for position in own.values()}
        if not layers:
            checks += input_checks([each], names)
        elif len(layers) == 1:
            like: dict[str, Any] = {f: firsts[parts[at]] for f, at in own.items()}
            common[replace(each, **like)] += layers
        else:
            spelt = {i: f"{past}[{layer}][{at}]" for i, (layer, at) in slots.items()}
            last = constant(max(layers))
            exists = ast.Compare(call("len", ast.Name(past)), [ast.Gt()], [last])
            given = ast.BoolOp(ast.And(), [exists, ast.Subscript(ast.Name(past), last)])
            inside = input_checks([each], _with(names, spelt), names)
            checks.append(ast.If(given, [*inside], []))
    item, loops = unique("given", names), defaultdict[str, list[ast.stmt]](list)
    spelt = {position: f"{item}[{place}]" for position, (_, place) in slots.items()}
    said = {position: part.format("*") for position, part in parts.items()}
    for each, numbers in common.items():
        for part in _slices(sorted(numbers), len(layout.widths)):
            inside = input_checks([each], _with(names, spelt), _with(names, said))
            loops[past + part] += inside
    for source, body in loops.items():
        step = ast.If(ast.Name(item), body, [])
        checks.append(ast.For(ast.Name(item), ast.Name(source), [step], []))
    return checks


def _with(names: list[str], changes: dict[int, str]) -> list[str]:
    return [changes.get(position, name) for position, name in enumerate(names)]


def _slices(numbers: list[int], count: int) -> Iterator[str]:
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        found = [number for _, number in run]
        stop = found[-1] + 1 if found[-1] + 1 < count else ""
        yield f"[{found[0] or ''}:{stop}]".replace("[:]", "")
