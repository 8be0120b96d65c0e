"""Puts the parts of a quantised tensor together, since they may share its scales."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch

from onnx2fx.reader.recipes import (
    Concat,
    Opaque,
    Recipe,
    Slice,
    Source,
    ingredients,
    merged,
    rebuilt,
    steps,
)
from onnx2fx.updating.claims import Claim


def assembled(claims: Sequence[Claim]) -> dict[Claim, list[Claim]]:
    """For each claim on a part of a computed tensor, claims on the whole ones."""
    parts: defaultdict[Recipe, list[Claim]] = defaultdict(list)
    for claim in claims:
        is_part = any(isinstance(step, Slice | Concat) for step in steps(claim.recipe))
        for whole in _wholes(claim.recipe) if is_part and claim.is_computed else ():
            parts[whole].append(claim)
    result: defaultdict[Claim, list[Claim]] = defaultdict(list)
    for whole, group in parts.items():
        changed = [claim for claim in group if claim.changed]
        values = Source(whole.dtype, whole.shape, "", partial(_joined, whole, group))
        uses = set().union(*(claim.uses for claim in group))
        joint = Claim((changed or group)[0].key, whole, values, uses, bool(changed))
        for claim in group:
            result[claim].append(joint)
    return result


def _wholes(recipe: Recipe) -> list[Recipe]:
    if isinstance(recipe, Opaque | Source):
        return [recipe]
    return list(dict.fromkeys(w for each in ingredients(recipe) for w in _wholes(each)))


def _joined(whole: Recipe, claims: list[Claim]) -> torch.Tensor:
    stand_ins: dict[Recipe, Source] = {}

    def stand_in(step: Recipe) -> Recipe:
        """Inverting stops at a source."""
        if not isinstance(step, Opaque):
            return step
        source = Source(step.dtype, step.shape, str(step), partial(Opaque.read, step))
        return stand_ins.setdefault(step, source)

    target = rebuilt(whole, stand_in)
    assert isinstance(target, Source)
    found = (rebuilt(c.recipe, stand_in).invert(c.values())[target] for c in claims)
    return merged((target, patch) for patch in found)[target].over(whole.read())
