"""Chooses a class's constructor parameters from the sizes of its instances."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import repeat
from typing import Any

from torch import fx

from onnx2fx.ir.formulas import Formula, ratio
from onnx2fx.ir.identifiers import unique
from onnx2fx.ir.module import Condition, Parameter, Size
from onnx2fx.recover.paths import MODULE_ATTRIBUTES

Column = tuple[Any, ...]  # one size, in each instance

# Settings that mean something of their own, so equal values are no reason to merge.
_SETTINGS = {
    "kernel_size": None,
    "stride": 1,
    "padding": 0,
    "output_padding": 0,
    "dilation": 1,
    "depth": None,
    "growth": None,
    "num_groups": None,
    "num_windows": 1,
    "spatial_dims": 2,
    "bits": 4,
    "block_size": 32,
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
        if any(type(value) is bool for value in self.values):
            return self.name
        return name if name in _DEFAULTS else "width"

    @property
    def values(self) -> list[Any]:
        """Those of a column. An instance that lacks an optional member has None."""
        return [value for value in self.value if value is not None]


@dataclass(frozen=True)
class Read:
    """A size of one of `forward`'s arguments, along any of `axes`, over a divisor."""

    tensor: fx.Node
    axes: tuple[int, ...]
    over: int = 1


def choose_parameters(
    holes: list[Hole],
    readable: Mapping[Column, Read],
    taken: Collection[str],
    own_flags: Collection[str],
) -> tuple[dict[Parameter, Column], list[Any]]:
    """The parameters with their values, and what to write in each hole.

    That is its one value, a `Size`, or (in `forward`) a `Read`.
    """
    whole = [hole for hole in holes if None not in hole.value]
    varying = [hole for hole in whole if len(set(hole.value)) > 1]
    chooser = _Chooser({*taken, *MODULE_ATTRIBUTES})
    widths = [hole for hole in whole if hole.name and hole.role == "width"]
    outputs = [hole for hole in widths if not hole.name.startswith(("in_", "hidden_"))]
    if widths:
        chooser.add_ends(widths[0], (outputs or widths)[-1], varying)
    found: dict[Hole, Any] = {}
    # An optional layer's widths may be the block's, and so may its groups.
    tied = {h.value for h in holes if None in h.value and h.role == "width"}
    fixed = {hole.value[0] for hole in widths if hole not in varying}
    dilations = {hole.value for hole in varying if hole.role == "dilation"}
    # Widths may follow from a depth, and flags from any size.
    for hole in sorted(dict.fromkeys(holes), key=lambda hole: _turn(hole, dilations)):
        varies = len(set(hole.values)) > 1
        may_follow = hole.value in tied and hole.role in ("width", "groups")
        if not varies and not may_follow:
            found[hole] = hole.values[0]
        elif not hole.name and hole.value in readable:
            found[hole] = readable[hole.value]
        elif derived := chooser.derive(hole):
            # One instance fits any ratio, so a width that the class has is likelier.
            is_chance = not varies and derived.times != derived.over
            found[hole] = (
                hole.values[0] if is_chance and hole.values[0] in fixed else derived
            )
        elif not hole.name and (part := _part_of(hole, readable)):
            found[hole] = part
        elif hole.name in own_flags and (condition := chooser.condition(hole)):
            found[hole] = condition
        else:
            found[hole] = Size(chooser.add(hole)) if varies else hole.values[0]
    fillings = [found[hole] for hole in holes]
    ordered = sorted(chooser.holes, key=lambda parameter: parameter.default is not None)
    return {
        parameter: chooser.holes[parameter].value for parameter in ordered
    }, fillings


def _part_of(hole: Hole, readable: Mapping[Column, Read]) -> Read | None:
    """Such as the number of windows, which is `height // 7`."""
    for column, read in readable.items():
        if all(type(size) is int and size for size in (*column, *hole.value)):
            [factor, *others] = set(map(Fraction, column, hole.value))
            if not others and factor.denominator == 1:
                return replace(read, over=factor.numerator)
    return None


def _turn(hole: Hole, dilations: Collection[Column]) -> tuple[bool, ...]:
    is_flag, is_optional = type(hole.values[0]) is bool, None in hole.value
    follows = hole.role == "padding" and hole.value in dilations
    return is_flag, is_optional, hole.role != "depth", follows


class _Chooser:
    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self.holes: dict[Parameter, Hole] = {}
        self.unit = "features"

    def add_ends(self, first: Hole, last: Hole, varying: list[Hole]) -> None:
        """The widths in and out stay free of each other, even if they keep a ratio."""
        if any("channels" in hole.name for hole in (first, last, *varying)):
            self.unit = "channels"
        is_one = first.name in ("size", self.unit) and not last.name.startswith("out_")
        if first.value == last.value or is_one:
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
        [(usual, _)] = Counter(hole.values).most_common(1)
        if type(usual) is bool:
            parameter.is_flag, parameter.default = True, usual
        elif None in hole.value:
            usual = 1 if hole.role == "num_windows" else usual
            parameter.default = usual if isinstance(usual, int) else None
        hole = Hole(hole.name, tuple(usual if v is None else v for v in hole.value))
        parameter.per_axis = not all(isinstance(v, int | Formula) for v in hole.value)
        if not parameter.is_flag and _DEFAULTS.get(hole.role) in hole.value:
            is_padding = hole.role == "padding" and isinstance(usual, int)
            parameter.default = usual if is_padding else _DEFAULTS[hole.role]
        self.taken.add(parameter.name)
        self.holes[parameter] = hole
        return parameter

    def derive(self, hole: Hole) -> Size | None:
        """The simplest way to get `hole` from the parameters, in every instance."""
        found = []
        for parameter, base in self.holes.items():
            roles = hole.role, base.role
            related = hole.role == base.role or roles == ("groups", "width")
            own, given = hole.values, _where(hole, base.value)
            if (related or roles == ("padding", "dilation")) and own == given:
                return Size(parameter)
            if None in map(ratio, own, given):
                continue
            if roles == ("padding", "kernel_size") and own == [v // 2 for v in given]:
                return Size(parameter, over=2)
            if related and base.role == "width":
                for count, factors in self._factors(hole):
                    ratios = set(map(operator.truediv, map(ratio, own, given), factors))
                    times, over = min(ratios).as_integer_ratio()
                    # With a count too, nearly any two instances fit some fraction.
                    simple = max(times, over) <= 8 or (1 in (times, over) and not count)
                    if len(ratios) == 1 and times > 0 and simple:
                        found.append(Size(parameter, times, over, count))
        return min(
            reversed(found),
            key=lambda s: (bool(s.count), min(s.times, s.over)),
            default=None,
        )

    def condition(self, flag: Hole) -> Condition | None:
        found = (c for c, holds in self._conditions() if tuple(holds) == flag.value)
        return next(found, None)

    def _factors(self, hole: Hole) -> Iterator[tuple[Any, list[int]]]:
        """A join of all a list's results is as wide as `depth` and a few more."""
        yield None, [1] * len(hole.values)
        for parameter, base in self.holes.items():
            counts = base.role == "depth" and Formula not in map(type, base.value)
            for more in range(4) if counts else ():
                yield (parameter, more), [n + more for n in _where(hole, base.value)]

    def _conditions(self) -> Iterator[tuple[Condition, list[bool]]]:
        """What a residual sum or a padding usually depends on."""
        named = {parameter.name: parameter for parameter in self.holes}
        ends = named.get(f"in_{self.unit}"), named.get(f"out_{self.unit}")
        tests: list[tuple[Any, Any]] = [ends] if all(ends) else []
        columns = (self.holes[end].value for test in tests for end in test)
        # A keyword could make two widths equal that now differ.
        if any(
            a != b and Formula in (type(a), type(b))
            for a, b in zip(*columns, strict=True)
        ):
            tests = []
        tests += [(named["stride"], 1)] if "stride" in named else []
        for pairs in (
            [*([test] for test in tests), tests][: 2 * len(tests) - 1] if tests else ()
        ):
            equal = (
                map(operator.eq, self.holes[a].value, self._column(b)) for a, b in pairs
            )
            holds = list(map(all, zip(*equal, strict=False)))
            yield Condition(tuple(pairs)), holds
            yield Condition(tuple(pairs), negated=True), [not each for each in holds]

    def _column(self, size: Parameter | int) -> Iterable[Any]:
        return repeat(size) if isinstance(size, int) else self.holes[size].value


def _where(hole: Hole, column: Iterable[Any]) -> list[Any]:
    """The `column`'s values for the instances that have the `hole`."""
    return [v for v, own in zip(column, hole.value, strict=True) if own is not None]
