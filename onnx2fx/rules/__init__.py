"""Rewrites that simplify the FX graph and fuse its idioms."""

from onnx2fx.rules import (
    activations,
    attention,
    biases,
    dropout,
    images,
    indexing,
    linear,
    norms,
    ranges,
    simplify,
    views,
)
from onnx2fx.rules.engine import Rules

SIMPLIFY = Rules(simplify.RULES, views.RULES, indexing.RULES, ranges.RULES)
FUSE = Rules(
    linear.RULES,
    norms.RULES,
    activations.RULES,
    images.RULES,
    dropout.RULES,
    SIMPLIFY,
)
FUSE_LATER = Rules(
    biases.RULES, norms.LATER, attention.RULES, indexing.LATER, views.LATER, FUSE
)
FINISH = Rules(linear.LEFTOVERS, ranges.LATER)
