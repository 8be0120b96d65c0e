"""Chooses the layouts that leave the fewest permutes.

Convolutions and products need their axes in certain places. The calls between them
form regions that work in any layout, and each takes the one that saves most.
"""

from collections import Counter

from torch import fx

from onnx2fx.ir.nodes import all_nodes, stored
from onnx2fx.passes.edit import Editor
from onnx2fx.passes.layout.plan import Border, Plan
from onnx2fx.passes.layout.regions import regions

# Regions join as the permutes between them go, and the larger one may gain again.
_MAX_ROUNDS = 4
_MAX_ORDERS = 4


def choose_layouts(graph: fx.Graph) -> bool:
    """Whether anything changed."""
    changed = False
    for _ in range(_MAX_ROUNDS):
        if not _improve(graph):
            break
        changed = True
    return changed


def _improve(graph: fx.Graph) -> bool:
    changed, found = False, regions(graph)
    nodes = all_nodes(graph) if found else ()
    uses = Counter(data for n in nodes if (data := stored(n)) for _ in n.users)
    with Editor(graph).activate():
        for region in found:
            border = Border(region, uses)
            plans = [Plan(border, order) for order in border.orders()[:_MAX_ORDERS]]
            gains = {plan: gain for plan in plans if (gain := plan.gain()) > (0, 0)}
            if gains:
                max(gains, key=gains.__getitem__).carry_out()
                changed = True
    return changed
