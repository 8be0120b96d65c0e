"""Stage 3: the passes over the FX graph, in order."""

from torch import fx

from onnx2fx.ir.nodes import remove_dead_code
from onnx2fx.options import Options
from onnx2fx.passes.broadcasting import spell_out_broadcasts
from onnx2fx.passes.constants import fold_constants
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse import (
    activations,
    attention,
    attention_operands,
    batch_norms,
    biases,
    borders,
    dropout,
    images,
    linear,
    norms,
    rotary,
    selects,
    sequences,
    windows,
)
from onnx2fx.passes.fuse.frames import join_frames
from onnx2fx.passes.fuse.open_attention import name_open_attention
from onnx2fx.passes.fuse.recurrent import fuse_recurrences
from onnx2fx.passes.layout import choose_layouts, natives
from onnx2fx.passes.numerics import allow_other_dtypes
from onnx2fx.passes.numerics.attention_masks import halve_lowest_masks
from onnx2fx.passes.numerics.mps import warn_of_mps
from onnx2fx.passes.numerics.spectrum_angles import guard_phases
from onnx2fx.passes.runner import Pass, each_graph
from onnx2fx.passes.sharing import separate_stored, share_subexpressions
from onnx2fx.passes.simplify import (
    assignments,
    chains,
    elementwise,
    fused_operands,
    indexing,
    joins,
    masks,
    ranges,
    reductions,
    views,
)
from onnx2fx.passes.weights import adopt_layouts

SIMPLIFY = Rules(
    elementwise.RULES,
    views.RULES,
    indexing.RULES,
    ranges.RULES,
    assignments.RULES,
    joins.RULES,
    reductions.RULES,
    masks.RULES,
    fused_operands.RULES,
)
FUSE = Rules(
    linear.RULES,
    norms.RULES,
    activations.RULES,
    images.RULES,
    borders.RULES,
    dropout.RULES,
    windows.RULES,
    selects.RULES,
    SIMPLIFY,
)
FUSE_LATER = Rules(
    biases.RULES,
    norms.LATER,
    attention.RULES,
    attention_operands.RULES,
    masks.LATER,
    indexing.LATER,
    views.LATER,
    FUSE,
)
FINISH = Rules(
    linear.LEFTOVERS,
    elementwise.LATER,
    ranges.LATER,
    joins.LATER,
    windows.LATER,
    attention_operands.RULES,
)
BEFORE_LAYOUT = Rules(sequences.RULES, images.LATER, chains.RULES)
AFTER_LAYOUT = Rules(FUSE_LATER, natives.RULES, BEFORE_LAYOUT)


def _lay_out(graph: fx.Graph) -> None:
    """After the fusions, which look for an exporter's own permutes. More may follow."""
    shortened = BEFORE_LAYOUT.apply(graph)
    if choose_layouts(graph) or shortened:
        AFTER_LAYOUT.apply(graph)


def passes(options: Options) -> list[Pass]:
    broadcasts = Pass("spell_out_broadcasts", each_graph(spell_out_broadcasts))
    return [
        Pass("lower", lambda program: None),  # to dump and check what lowering gave
        Pass("share", each_graph(share_subexpressions)),
        Pass("batch_norms", each_graph(batch_norms.RULES.apply)),
        Pass("simplify", each_graph(SIMPLIFY.apply)),
        Pass("join_frames", each_graph(join_frames)),
        Pass("fuse_recurrences", fuse_recurrences),
        Pass("fold_constants", lambda program: fold_constants(program.graph)),
        Pass("share_folded", each_graph(share_subexpressions)),
        Pass("fuse", each_graph(FUSE.apply)),
        Pass("fuse_later", each_graph(FUSE_LATER.apply)),
        Pass("remove_dead_code", lambda program: remove_dead_code(program.graph)),
        Pass("choose_layouts", each_graph(_lay_out)),
        Pass("adopt_layouts", lambda program: adopt_layouts(program.graph)),
        Pass("finish", each_graph(FINISH.apply)),
        Pass("fuse_rotary", each_graph(rotary.RULES.apply)),
        Pass("guard_phases", each_graph(guard_phases)),
        *([broadcasts] if options.explicit_broadcast else []),
        Pass("share_fused", each_graph(share_subexpressions)),
        Pass("share_rotary_tables", each_graph(rotary.share_tables)),
        Pass("shape_rotary_tables", each_graph(rotary.shape_tables)),
        Pass("halve_lowest_masks", each_graph(halve_lowest_masks)),
        Pass("present_attention", each_graph(attention_operands.present_operands)),
        Pass("name_open_attention", each_graph(name_open_attention)),
        Pass("separate_stored", each_graph(separate_stored)),
        Pass("allow_other_dtypes", lambda program: allow_other_dtypes(program.graph)),
        Pass("warn_of_mps", warn_of_mps),
    ]
