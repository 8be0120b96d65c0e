"""Sizes that are known only at run time, as polynomials over opaque atoms.

They exist to tell when two sizes are equal and when one can't be negative. They are
never printed: the generated code reads its sizes from real tensors.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

_AGES = itertools.count()
_MAX_TERMS = 8


@dataclass(eq=False)
class Atom:
    low: float = 0
    name: str | None = None  # as a graph input declares it
    broadcast_of: frozenset[Sym] = frozenset()
    age: int = field(default_factory=lambda: next(_AGES))
    derived: dict[Hashable, Sym] = field(default_factory=dict, repr=False)


Term = tuple[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Sym:
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, atom: Atom) -> Sym:
        return cls((((atom,), 1),))

    @property
    def atom(self) -> Atom | None:
        """The atom, if this is nothing more."""
        (atoms, coefficient), *rest = self.terms
        return atoms[0] if not rest and coefficient == 1 and len(atoms) == 1 else None

    @property
    def name(self) -> str | None:
        return self.atom.name if self.atom else None

    @property
    def by_name(self) -> Counter[Hashable]:
        """The terms, with no difference between the atoms of one name."""
        total: Counter[Hashable] = Counter()
        for atoms, coefficient in self.terms:
            powers = Counter(atom.name or atom for atom in atoms)
            total[frozenset(powers.items())] += coefficient
        return total

    @property
    def ages(self) -> tuple[int, ...]:
        return tuple(atom.age for atoms, _ in self.terms for atom in atoms)


Dim = int | Sym
Shape = tuple[Dim, ...]


def fresh(name: str | None = None, low: float = 0) -> Sym:
    """A size that equals no other."""
    return Sym.of(Atom(low, name))


def opaque(function: Hashable, *operands: Dim, low: float = 0) -> Sym:
    """A size that equals only the same `function` of the same operands."""
    symbols = [operand for operand in operands if isinstance(operand, Sym)]
    if not symbols:
        return fresh(low=low)
    known = symbols[0].terms[-1][0][0].derived
    if (function, operands) not in known:
        known[function, operands] = fresh(low=low)
    return known[function, operands]


def lowest(dim: Dim) -> float:
    """A lower bound, which may be minus infinity."""
    total = 0.0
    for atoms, coefficient in _terms(dim):
        lows = [atom.low for atom in atoms]
        if (atoms and coefficient < 0) or (len(lows) > 1 and min(lows) < 0):
            return -math.inf
        total += coefficient * math.prod(lows)
    return total


def add(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    terms = [*_terms(a), *_terms(b)]
    if len(terms) > _MAX_TERMS:
        return opaque("add", a, b, low=lowest(a) + lowest(b))
    return _collect(terms)


def sub(a: Dim, b: Dim) -> Dim:
    return add(a, mul(b, -1))


def mul(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    terms = [(x + y, c * d) for x, c in _terms(a) for y, d in _terms(b)]
    if len(terms) > _MAX_TERMS or any(len(atoms) > _MAX_TERMS for atoms, _ in terms):
        signed = min(lowest(a), lowest(b)) < 0
        return opaque("mul", a, b, low=-math.inf if signed else 0)
    return _collect(terms)


def product(shape: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in shape:
        total = mul(total, dim)
    return total


def floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int) and b:
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    low = lowest(a)
    if isinstance(b, int) and b > 0 and low > -math.inf:
        return opaque("floordiv", a, b, low=low // b)
    return opaque("floordiv", a, b, low=0 if min(low, lowest(b)) >= 0 else -math.inf)


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, if the division provably leaves nothing over."""
    if b == 0 or len(_terms(b)) != 1:
        return 1 if a == b != 0 else None
    [(divisors, divisor)] = _terms(b)
    terms = []
    for atoms, coefficient in _terms(a):
        left = Counter(atoms)
        left.subtract(divisors)
        if coefficient % divisor or any(count < 0 for count in left.values()):
            return None
        terms.append((tuple(left.elements()), coefficient // divisor))
    return _collect(terms)


def meet(a: Dim | None, b: Dim | None) -> bool:
    """Whether two sizes that come together in one call can be taken as equal.

    Inputs that declare a size under one name promise that.
    """
    if isinstance(a, Sym) and isinstance(b, Sym):
        return a.by_name == b.by_name
    return a is not None and a == b


def all_meet(a: Shape | None, b: Shape) -> bool:
    return a is not None and len(a) == len(b) and all(map(meet, a, b))


def broadcast(a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members: dict[object, Sym] = {}
    for member in sorted(_members(a) | _members(b), key=lambda sym: sym.ages):
        # Sizes declared under one name are taken to be equal only where they meet.
        members.setdefault(frozenset(member.by_name.items()), member)
    if len(members) == 1:
        return next(iter(members.values()))
    result = opaque("broadcast", *members.values())
    assert result.atom
    result.atom.broadcast_of = frozenset(members.values())
    return result


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            result[axis] = broadcast(result[axis], dim)
    return tuple(result)


def static(shape: Shape | None) -> tuple[int, ...] | None:
    """`shape`, if all of it is known now."""
    sizes = tuple(dim for dim in shape or () if isinstance(dim, int))
    return sizes if shape is not None and len(sizes) == len(shape) else None


def _members(sym: Sym) -> frozenset[Sym]:
    return (sym.atom and sym.atom.broadcast_of) or frozenset([sym])


def _terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Sym) else (((), dim),)


def _collect(terms: Iterable[Term]) -> Dim:
    total: Counter[tuple[Atom, ...]] = Counter()
    for atoms, coefficient in terms:
        total[tuple(sorted(atoms, key=lambda atom: atom.age))] += coefficient
    kept = [term for term in total.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return total[()]
    return Sym(tuple(sorted(kept, key=lambda term: [atom.age for atom in term[0]])))
