"""Static sizes that follow from `Model`'s keywords, such as `num_classes + 4`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

# In the order in which constructors list them.
KEYWORDS = (
    "in_channels",
    "vocab_size",
    "num_layers",
    "hidden_size",
    "mlp_size",
    "num_heads",
    "num_kv_heads",
    "num_classes",
)


@dataclass(frozen=True)
class Formula:
    """`times * (sum of the terms + plus) // over`."""

    terms: tuple[tuple[int, str], ...]
    plus: int
    times: int
    over: int
    value: int  # for the sizes that the file has

    @classmethod
    def keyword(cls, name: str, value: int) -> Formula:
        return cls(((1, name),), 0, 1, 1, value)

    @classmethod
    def linear(
        cls, slopes: Mapping[str, Fraction], value: int, at: Mapping[str, int]
    ) -> Formula:
        """The one that has these slopes, and this `value` at the file's sizes."""
        names = [name for name in KEYWORDS if name in slopes]
        rest = value - sum(slopes[name] * at[name] for name in names)
        numbers = [*(slopes[name] for name in names), rest]
        over = math.lcm(*(number.denominator for number in numbers))
        times = math.gcd(*(int(number * over) for number in numbers))
        *factors, plus = (int(number * over) // times for number in numbers)
        return cls(tuple(zip(factors, names, strict=True)), plus, times, over, value)

    @property
    def names(self) -> list[str]:
        return [name for _, name in self.terms]

    def __call__(self, sizes: Mapping[str, Any]) -> Any:
        """The sizes may be anything that has arithmetic, such as FX proxies."""
        total, *others = (sizes[n] if f == 1 else f * sizes[n] for f, n in self.terms)
        for term in (*others, self.plus) if self.plus else others:
            total = total + term
        total = total if self.times == 1 else self.times * total
        return total if self.over == 1 else total // self.over


class Named(int):
    """A size with its formula. To any code that doesn't ask, it is a plain number."""

    formula: Formula

    @classmethod
    def of(cls, formula: Formula) -> Named:
        size = cls(formula.value)
        size.formula = formula
        return size


def symbolic(value: Any) -> Any:
    """A size's formula if it has one, which no number equals."""
    return value.formula if isinstance(value, Named) else value


def keywords_in(values: Iterable[Any]) -> list[str]:
    formulas = (each for each in map(symbolic, values) if isinstance(each, Formula))
    found = {name for formula in formulas for name in formula.names}
    return [name for name in KEYWORDS if name in found]


def ratio(a: Any, b: Any) -> Fraction | None:
    """`a / b`, if that is the same whatever the keywords are."""
    if isinstance(a, Formula) and isinstance(b, Formula):
        alike = (a.terms, a.plus) == (b.terms, b.plus)
        return Fraction(a.value, b.value) if alike else None
    return Fraction(a, b) if type(a) is type(b) is int and b else None


def sizes_of(
    named: Mapping[str, Sequence[int]], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """The keywords that a state dict's `shapes` tell, given those with `Named` sizes.

    The first tensor to tell a keyword decides; the others may still not fit.
    """
    known = [
        (size.formula, length)
        for key, shape in named.items()
        if len(shapes.get(key, ())) == len(shape)
        for size, length in zip(shape, shapes[key], strict=True)
        if isinstance(size, Named)
    ]
    sizes: dict[str, int] = {}
    for formula, length in known * 2:  # a sum of two keywords waits for one of them
        missing = [term for term in formula.terms if term[1] not in sizes]
        if len(missing) == 1:
            [(factor, name)] = missing
            rest = sum(f * sizes.get(n, 0) for f, n in formula.terms) + formula.plus
            value = (Fraction(length * formula.over, formula.times) - rest) / factor
            if value.denominator == 1 and value > 0:
                sizes[name] = int(value)
    return sizes
