"""Static sizes as unknowns, and what must hold among them for the model to run."""

from __future__ import annotations

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

_MAX_RAISES = 16  # of one size; more means that it must grow because it has grown


class Unknown:
    """One static size. Those that must be equal are one, as in union-find."""

    __slots__ = ("_parent", "fixed", "value")

    def __init__(self, value: int, fixed: bool = False) -> None:
        self.value, self.fixed, self._parent = value, fixed or not value, self

    @property
    def root(self) -> Unknown:
        found = self
        while found._parent is not found:
            found._parent = found._parent._parent
            found = found._parent
        return found


Size = Unknown | None  # None is a size that is known only at run time
Growth = dict[Unknown, Fraction]  # how much each size grows; only roots are keys


def is_free(size: Size) -> bool:
    return size is not None and not size.root.fixed


def fix(*sizes: Size) -> None:
    for size in filter(None, sizes):
        size.root.fixed = True


def unify(a: Size, b: Size) -> None:
    if a is None or b is None or a.value != b.value:
        return fix(a, b)
    a, b = a.root, b.root
    a.fixed, b._parent = a.fixed or b.fixed, a


@dataclass(eq=False)
class _Equation:
    """The sums of the two sides are equal, or else their products are."""

    sides: tuple[list[Unknown], list[Unknown]]
    is_product: bool

    def weight(self, size: Unknown) -> Fraction:
        """A product grows in proportion to a factor."""
        return Fraction(1, size.value if self.is_product else 1)

    def grown(self, side: list[Unknown], growth: Growth) -> Fraction:
        terms = (growth[size] * self.weight(size) for size in side if size in growth)
        return sum(terms, Fraction())


class System:
    def __init__(self) -> None:
        self._equations: list[_Equation] = []
        self._pieces: list[tuple[Unknown, int, int, Unknown]] = []
        self._uses = defaultdict[Unknown, list[_Equation]](list)
        # The stretches between the places where an axis is split or joined.
        self.segments: dict[Unknown, list[Unknown]] = {}

    def product(self, left: Sequence[Size], right: Sequence[Size]) -> None:
        """Among several factors, a 1 stays 1."""
        a, b = ([*filter(None, side)] for side in (left, right))
        if len(a) + len(b) < len(left) + len(right) or not 0 < count(a) == count(b):
            return fix(*a, *b)
        for side in (a, b):
            fix(*(size for size in side if size.value == 1 and side[1:]))
        if len(a) == len(b) == 1:
            unify(*a, *b)
        else:
            self._equations.append(_Equation((a, b), True))

    def multiple(self, size: Size, of: int) -> None:
        if size:
            self.product([size], [Unknown(of, True), Unknown(size.value // of)])

    def piece(self, whole: Size, start: int, part: Size) -> None:
        """`part` is the length of a stretch of `whole`."""
        if whole and part and part.value and 0 <= start <= whole.value - part.value:
            self._pieces.append((whole, start, start + part.value, part))
        else:
            fix(whole, part)

    def pieces(self, whole: Size, parts: Sequence[Size]) -> None:
        known, start = [*filter(None, parts)], 0
        if not whole or len(known) < len(parts):
            return fix(whole, *parts)
        for part in (part for part in known if part.value):
            self.piece(whole, start, part)
            start += part.value

    def close(self) -> None:
        """After the last equation, and before `grow`."""
        self._cut()
        for equation in self._equations:
            for side in equation.sides:
                side[:] = (size.root for size in side)
                for size in side:
                    self._uses[size].append(equation)
        pending = list(self._equations)
        while pending:
            sides = pending.pop().sides
            if any(all(size.fixed for size in side) for side in sides):
                for size in (size for side in sides for size in side if not size.fixed):
                    size.fixed = True
                    pending += self._uses[size]

    def _cut(self) -> None:
        """An axis that is split where it was joined gives back the same parts."""
        by_axis = defaultdict[Unknown, list[tuple[int, int, Unknown]]](list)
        for whole, start, stop, part in self._pieces:
            by_axis[whole.root].append((start, stop, part))
        found = []
        for whole, pieces in by_axis.items():
            cuts = sorted({0, whole.value, *(c for p in pieces for c in p[:2])})
            number = {cut: index for index, cut in enumerate(cuts)}
            segments = [Unknown(stop - start) for start, stop in pairwise(cuts)]
            for start, stop, part in [*pieces, (0, whole.value, whole)]:
                covered = segments[number[start] : number[stop]]
                if covered[1:]:
                    self._equations.append(_Equation(([part], covered), False))
                else:
                    unify(part, *covered)
            found.append((whole, segments))
        self.segments = {whole.root: segments for whole, segments in found}

    def grow(
        self,
        seeds: Mapping[Unknown, Fraction],
        held: Collection[Unknown] = (),
        others: Collection[Unknown] = (),
    ) -> Growth | None:
        """The least that must grow with the `seeds`; None if that is in doubt.

        The `others` grow for another reason. No product may have two such factors.
        """
        growth = {size.root: amount for size, amount in seeds.items()}
        if any(size.fixed or size in held for size in growth):
            return None
        given, raises = set(growth), Counter[Unknown]()
        pending = deque(each for size in growth for each in self._uses[size])
        unclear: dict[_Equation, None] = {}  # until another equation settles them
        while pending:
            equation = pending.popleft()
            unclear.pop(equation, None)
            a, b = (equation.grown(side, growth) for side in equation.sides)
            if a == b:
                continue
            side = equation.sides[a > b]
            free = {s for s in side if not (s.fixed or s in held or s in given)}
            if equation.is_product:
                free = {s for s in free if s in growth or s in others} or free
            if len(free) != 1:
                unclear[equation] = None
                continue
            [size] = free
            more = abs(a - b) / equation.weight(size) / side.count(size)
            growth[size] = growth.get(size, 0) + more
            raises[size] += 1
            if raises[size] > _MAX_RAISES + len(side) + len(equation.sides[a < b]):
                return None
            pending += self._uses[size]
        products = {e for size in growth for e in self._uses[size] if e.is_product}
        sides = (side for each in products for side in each.sides)
        linear = all(sum(s in growth or s in others for s in x) < 2 for x in sides)
        return growth if linear and not unclear else None


def count(sizes: Iterable[Unknown]) -> int:
    return math.prod(size.value for size in sizes)
