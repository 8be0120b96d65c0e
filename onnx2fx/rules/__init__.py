"""Stage 3: rewrites that simplify the FX graph and fuse its idioms."""

from onnx2fx.graph.nodes import all_graphs, remove_dead_code
from onnx2fx.graph.program import Program
from onnx2fx.options import Options
from onnx2fx.rules import (
    activations,
    attention,
    dropout,
    images,
    indexing,
    linear,
    norms,
    quantization,
    ranges,
    simplify,
    views,
)
from onnx2fx.rules.broadcasting import spell_out_broadcasts
from onnx2fx.rules.constants import fold_constants
from onnx2fx.rules.engine import Rules
from onnx2fx.rules.lowest import halve_lowest_masks
from onnx2fx.rules.phase import guard_phases
from onnx2fx.rules.precision import pin_positions
from onnx2fx.rules.sharing import separate_stored, share_subexpressions
from onnx2fx.rules.weights import adopt_layouts

_SIMPLIFY = Rules(simplify.RULES, views.RULES, indexing.RULES, ranges.RULES)
_FUSE = Rules(
    quantization.RULES,
    linear.RULES,
    norms.RULES,
    activations.RULES,
    images.RULES,
    dropout.RULES,
    _SIMPLIFY,
)
_FUSE_LATER = Rules(norms.LATER, attention.RULES, indexing.LATER, views.LATER, _FUSE)
_FINISH = Rules(linear.LEFTOVERS, ranges.LATER)


def rewrite(program: Program, options: Options) -> None:
    folded = 0
    for graph in all_graphs(program.graph):
        share_subexpressions(graph)
        _SIMPLIFY.apply(graph)
        folded = fold_constants(graph, folded)
        share_subexpressions(graph)
        _FUSE.apply(graph)
        _FUSE_LATER.apply(graph)
    remove_dead_code(program.graph)
    adopt_layouts(program.graph)
    for graph in all_graphs(program.graph):
        _FINISH.apply(graph)
        guard_phases(graph)
        if options.explicit_broadcast:
            spell_out_broadcasts(graph)
        share_subexpressions(graph)
        halve_lowest_masks(graph)
        attention.present_operands(graph)
        separate_stored(graph)
    pin_positions(program.graph)
