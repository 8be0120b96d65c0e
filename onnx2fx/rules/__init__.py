"""Stage 3: rewrites that simplify the FX graph and fuse its idioms."""

from onnx2fx.graph.nodes import remove_dead_code
from onnx2fx.options import Options
from onnx2fx.rules import (
    activations,
    attention,
    biases,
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
from onnx2fx.rules.runner import Pass, each_graph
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
_FUSE_LATER = Rules(
    biases.RULES, norms.LATER, attention.RULES, indexing.LATER, views.LATER, _FUSE
)
_FINISH = Rules(linear.LEFTOVERS, ranges.LATER)


def passes(options: Options) -> list[Pass]:
    broadcasts = Pass("spell_out_broadcasts", each_graph(spell_out_broadcasts))
    return [
        Pass("lower", lambda program: None),  # to dump and check what lowering gave
        Pass("share", each_graph(share_subexpressions)),
        Pass("simplify", each_graph(_SIMPLIFY.apply)),
        Pass("fold_constants", lambda program: fold_constants(program.graph)),
        Pass("share_folded", each_graph(share_subexpressions)),
        Pass("fuse", each_graph(_FUSE.apply)),
        Pass("fuse_later", each_graph(_FUSE_LATER.apply)),
        Pass("remove_dead_code", lambda program: remove_dead_code(program.graph)),
        Pass("adopt_layouts", lambda program: adopt_layouts(program.graph)),
        Pass("finish", each_graph(_FINISH.apply)),
        Pass("guard_phases", each_graph(guard_phases)),
        *([broadcasts] if options.explicit_broadcast else []),
        Pass("share_fused", each_graph(share_subexpressions)),
        Pass("halve_lowest_masks", each_graph(halve_lowest_masks)),
        Pass("present_attention", each_graph(attention.present_operands)),
        Pass("separate_stored", each_graph(separate_stored)),
        Pass("pin_positions", lambda program: pin_positions(program.graph)),
    ]
