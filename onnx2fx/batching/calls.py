"""Follows the batch through one call, by the call's axis rule."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from onnx2fx.batching.places import BatchError, KnownSizes, Place, State, Unclear
from onnx2fx.ir.axes.routes import Axes, Outcome, Reshaped, Undecided, regrouped

MIXES = "mixes the items of a batch"


def through(
    node: fx.Node, outcome: Outcome, places: Mapping[fx.Node, Place], sizes: KnownSizes
) -> State:
    """Where the result has the batch, given where the operands in `places` have it."""
    if isinstance(outcome, tuple):
        return tuple(through(node, part, places, sizes) for part in outcome)
    if isinstance(outcome, Reshaped):
        return _reshaped(node, outcome, places, sizes)
    found = _routed(node, outcome, places)
    if len(found) > 1:
        axes = {place.axis for place in found}
        raise (BatchError if len(axes) > 1 else Unclear)(MIXES, node)
    return next(iter(found), None)


def check_shared(
    node: fx.Node, outcome: Outcome, state: State, places: Mapping[fx.Node, Place]
) -> None:
    """An operand without the batch must give every item the same values."""
    if isinstance(outcome, tuple) and isinstance(state, tuple):
        for part in zip(outcome, state, strict=True):
            check_shared(node, *part, places)
    if not isinstance(outcome, Axes) or not isinstance(state, Place):
        return
    for route in outcome.routes:
        if route.operand.node not in places and state.axis in route.to:
            size = route.operand.shape[route.to.index(state.axis)]
            if size != 1 or not outcome.broadcasts:
                error = BatchError if isinstance(size, int) else Unclear
                raise error("has an operand that fits only one batch size", node)


def _routed(node: fx.Node, axes: Axes, places: Mapping[fx.Node, Place]) -> set[Place]:
    """Where the batch of each operand ends up."""
    uses: list[Any] = []
    fx.map_arg((node.args, node.kwargs), uses.append)
    for operand in (*axes.measured, *(route.operand for route in axes.routes)):
        uses.remove(operand.node)
    if any(use in places for use in uses):
        raise BatchError(MIXES, node)
    found = set()
    for route in axes.routes:
        if place := places.get(route.operand.node):
            if (axis := route.kept(place.axis)) is None:
                raise BatchError(MIXES, node)
            found.add(Place(axis, place.outer))
    return found


def _reshaped(
    node: fx.Node, outcome: Reshaped, places: Mapping[fx.Node, Place], sizes: KnownSizes
) -> Place | None:
    x, after = outcome.operand, sizes.shape(node)
    if (place := places.get(x.node)) is None:
        return None
    if after is None:
        raise Undecided
    if not (found := regrouped(x.shape, after, place.axis, place.outer, sizes.batch)):
        raise Unclear("has a shape that doesn't keep the items of a batch apart", node)
    return Place(*found)
