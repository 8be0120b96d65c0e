"""Chooses a class's constructor parameters from the sizes of its instances."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.module import Parameter, Size
from onnx2fx.recover.paths import MODULE_ATTRIBUTES

Column = tuple[Any, ...]  # one size, in each instance

# Settings that mean something of their own, so equal values are no reason to merge.
_SETTINGS = {
    "kernel_size": None,
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "repeats": None,
    "num_groups": None,
    "spatial_dims": 2,
    "num_embeddings": None,
}
_DEFAULTS = {**_SETTINGS, "groups": 1}


@dataclass(frozen=True)
class Hole:
    name: str  # the argument that it is given to; empty for a size in `forward`
    value: Any

    @property
    def role(self) -> str:
        name = self.name.rstrip("0123456789")
        return name if name in _DEFAULTS else "width"


def choose_parameters(
    holes: list[Hole], readable: Mapping[Column, Any], taken: Collection[str]
) -> tuple[dict[Parameter, Column], list[Any]]:
    """The parameters with their values, and what to write in each hole.

    That is its one value, a `Size`, or (in `forward`) an entry of `readable`.
    """
    varying = [hole for hole in holes if len(set(hole.value)) > 1]
    chooser = _Chooser({*taken, *MODULE_ATTRIBUTES})
    widths = [hole for hole in holes if hole.name and hole.role == "width"]
    outputs = [hole for hole in widths if not hole.name.startswith("in_")]
    if widths:
        chooser.add_ends(widths[0], (outputs or widths)[-1], varying)
    fillings = []
    for hole in holes:
        if len(set(hole.value)) == 1:
            fillings.append(hole.value[0])
        elif not hole.name and hole.value in readable:
            fillings.append(readable[hole.value])
        else:
            fillings.append(chooser.derive(hole) or Size(chooser.add(hole)))
    ordered = sorted(chooser.holes, key=lambda parameter: parameter.default is not None)
    return {
        parameter: chooser.holes[parameter].value for parameter in ordered
    }, fillings


class _Chooser:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.holes: dict[Parameter, Hole] = {}
        self.unit = "features"

    def add_ends(self, first: Hole, last: Hole, varying: list[Hole]) -> None:
        """The widths in and out stay free of each other, even if they keep a ratio."""
        if any("channels" in hole.name for hole in (first, last, *varying)):
            self.unit = "channels"
        if first.value == last.value or first.name in ("size", self.unit):
            ends = {self.unit: first}
        else:
            ends = {f"in_{self.unit}": first, f"out_{self.unit}": last}
        for name, hole in ends.items():
            if hole in varying:
                self.add(hole, name)

    def add(self, hole: Hole, name: str = "") -> Parameter:
        if not name:
            width = f"hidden_{self.unit}" if hole.name else "size"
            name = width if hole.role == "width" else hole.role
        parameter = Parameter(unique(name, self.taken))
        parameter.per_axis = not all(isinstance(value, int) for value in hole.value)
        if _DEFAULTS.get(hole.role) in hole.value:
            parameter.default = _DEFAULTS[hole.role]
        self.taken.add(parameter.name)
        self.holes[parameter] = hole
        return parameter

    def derive(self, hole: Hole) -> Size | None:
        """The simplest way to get `hole` from a parameter, in every instance."""
        found = []
        for parameter, base in self.holes.items():
            related = hole.role == base.role or (hole.role, base.role) == (
                "groups",
                "width",
            )
            if related and hole.value == base.value:
                return Size(parameter)
            if (
                not all(type(v) is int for v in (*hole.value, *base.value))
                or 0 in base.value
            ):
                continue
            halves = hole.value == tuple(value // 2 for value in base.value)
            if halves and (hole.role, base.role) == ("padding", "kernel_size"):
                return Size(parameter, over=2)
            ratios = set(map(Fraction, hole.value, base.value))
            if related and base.role == "width" and len(ratios) == 1:
                times, over = ratios.pop().as_integer_ratio()
                if times > 0 and (min(times, over) == 1 or max(times, over) <= 8):
                    found.append(Size(parameter, times, over))
        return min(reversed(found), key=lambda s: min(s.times, s.over), default=None)
