"""Stage 3: the passes over the FX graph, in order."""

from onnx2fx.graph.nodes import remove_dead_code
from onnx2fx.options import Options
from onnx2fx.passes.numerics import allow_other_dtypes
from onnx2fx.passes.numerics.attention_masks import halve_lowest_masks
from onnx2fx.passes.numerics.spectrum_angles import guard_phases
from onnx2fx.rules import FINISH, FUSE, FUSE_LATER, SIMPLIFY, attention
from onnx2fx.rules.broadcasting import spell_out_broadcasts
from onnx2fx.rules.constants import fold_constants
from onnx2fx.rules.runner import Pass, each_graph
from onnx2fx.rules.sharing import separate_stored, share_subexpressions
from onnx2fx.rules.weights import adopt_layouts


def passes(options: Options) -> list[Pass]:
    broadcasts = Pass("spell_out_broadcasts", each_graph(spell_out_broadcasts))
    return [
        Pass("lower", lambda program: None),  # to dump and check what lowering gave
        Pass("share", each_graph(share_subexpressions)),
        Pass("simplify", each_graph(SIMPLIFY.apply)),
        Pass("fold_constants", lambda program: fold_constants(program.graph)),
        Pass("share_folded", each_graph(share_subexpressions)),
        Pass("fuse", each_graph(FUSE.apply)),
        Pass("fuse_later", each_graph(FUSE_LATER.apply)),
        Pass("remove_dead_code", lambda program: remove_dead_code(program.graph)),
        Pass("adopt_layouts", lambda program: adopt_layouts(program.graph)),
        Pass("finish", each_graph(FINISH.apply)),
        Pass("guard_phases", each_graph(guard_phases)),
        *([broadcasts] if options.explicit_broadcast else []),
        Pass("share_fused", each_graph(share_subexpressions)),
        Pass("halve_lowest_masks", each_graph(halve_lowest_masks)),
        Pass("present_attention", each_graph(attention.present_operands)),
        Pass("separate_stored", each_graph(separate_stored)),
        Pass("allow_other_dtypes", lambda program: allow_other_dtypes(program.graph)),
    ]
