"""The list of checks. A recipe writes `model.onnx` at a path and returns its feeds.

Where onnxruntime can't run that file rightly, the recipe also writes `oracle.onnx`
beside it: the same function in other operators.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from model_checks.comparisons import Comparison, close
from model_checks.expectations import Expectation

Recipe = Callable[..., list[dict[str, Any]]]


@dataclass(frozen=True)
class Origin:
    """Where a model comes from, and what it takes to build it."""

    source: str
    weights: str  # published, pretrained, fitted or random
    size: str = "full"  # or reduced, or stand-in
    packages: str = ""  # pinned, and installed without their dependencies
    light: bool = False  # needs no more than the project's own environment
    exporter: str = ""  # another environment that the recipe calls: tensorflow or jax


@dataclass(frozen=True)
class Check:
    name: str
    family: str
    origin: Origin
    recipe: Recipe
    compare: Comparison
    expect: Sequence[Expectation]
    quick: bool
    base: str  # the check whose model this one is made from, if any


CHECKS: dict[str, Check] = {}


def check(
    name: str,
    origin: Origin,
    *expect: Expectation,
    compare: Comparison = close,
    quick: bool = False,
    base: str = "",
    **arguments: Any,
) -> Callable[[Recipe], Recipe]:
    """Register a recipe. Other keywords go to it, so that it can serve many checks.

    With a `base`, that check is built first, and the recipe gets its folder as `base`.
    """

    def register(recipe: Recipe) -> Recipe:
        family = recipe.__module__.rpartition(".")[2]
        bound = partial(recipe, **arguments)
        CHECKS[name] = Check(name, family, origin, bound, compare, expect, quick, base)
        return recipe

    return register
