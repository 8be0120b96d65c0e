"""Attribute paths: the original ones from a model's names, made safe to print."""

import re
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from onnx2fx.ir.identifiers import identifier
from onnx2fx.ir.notes import Path, Scope
from onnx2fx.reader.stored import Stored

MAX_DEPTH = 32
MODULE_ATTRIBUTES = frozenset(dir(nn.ModuleList()))

_INDEX = re.compile(r"0|[1-9][0-9]{0,2}")
# What quantisers add to the name of a weight or a bias.
QUANTISED = re.compile(r"_(quantized|Q\d(G\d+)?)$")

Item = TypeVar("Item")


def atom(text: str) -> str:
    """One step of a path: an index, or an attribute that `nn.Module` leaves free."""
    if _INDEX.fullmatch(text):
        return text
    name = identifier(text, "item")
    return f"{name}_" if name in MODULE_ATTRIBUTES else name


def parse(dotted: str) -> Path:
    return tuple(map(atom, dotted.split(".")[:MAX_DEPTH])) if dotted else ()


def original_path(stored: Stored) -> Path | None:
    """Where the tensor was in the source model, if its name still says so."""
    return parse(stored.name) if stored.is_named else None


def attribute_path(stored: Stored) -> Path | None:
    """The original path, if it is one through modules, unlike Paddle's `fc_0.w_0`."""
    path = original_path(stored) or ()
    return path if path[1:] and not re.fullmatch(r"[wb]_\d+", path[-1]) else None


def is_below(path: Path, ancestor: Path) -> bool:
    return len(path) > len(ancestor) and path[: len(ancestor)] == ancestor


def common_prefix(sequences: Iterable[tuple[Item, ...]]) -> tuple[Item, ...]:
    first, *others = sequences
    length = len(first)
    for other in others:
        pairs = zip(first[:length], other, strict=False)
        length = next(
            (i for i, (a, b) in enumerate(pairs) if a != b), min(length, len(other))
        )
    return first[:length]


def innermost(scope: Scope) -> Path:
    return scope[-1] if scope else ()
