"""Stage 4: one flat graph becomes the classes that a person would have written.

Until `outline`, a module is only a label on nodes, and a label that can't be honoured
is dropped. So no way of finding modules can change a result.
"""

from functools import partial

from onnx2fx.options import Options
from onnx2fx.passes.numerics.model_dtype import find_model_dtype
from onnx2fx.passes.runner import Pass
from onnx2fx.recover.affine import make_affines
from onnx2fx.recover.arguments import name_arguments
from onnx2fx.recover.batch_norms import restore_batch_norms
from onnx2fx.recover.blocks.dense import extend_concatenations
from onnx2fx.recover.cache import bundle_cache
from onnx2fx.recover.cache.edges import place_cache_edges
from onnx2fx.recover.class_names import name_classes
from onnx2fx.recover.classes import make_classes
from onnx2fx.recover.experts import make_expert_layers
from onnx2fx.recover.growing import lift_growing_joins
from onnx2fx.recover.instances import make_layers
from onnx2fx.recover.loops import return_tuples_whole, roll_loops
from onnx2fx.recover.outline import outline
from onnx2fx.recover.proposals import propose_groups
from onnx2fx.recover.quantized.dynamic import make_dynamic_layers
from onnx2fx.recover.quantized.static import make_static_layers
from onnx2fx.recover.scopes import read_scopes
from onnx2fx.recover.shared_masks import lift_shared_masks
from onnx2fx.recover.size_names import name_sizes
from onnx2fx.recover.sizing import find_keywords
from onnx2fx.recover.sizing.stacks import count_layers
from onnx2fx.recover.sizing.tidying import tidy_heads
from onnx2fx.recover.starts import choose_starts, settle_tables
from onnx2fx.recover.ties import note_results, settle_ties
from onnx2fx.recover.transposed import make_transposed_linears
from onnx2fx.recover.twins import weave_branches
from onnx2fx.recover.value_names import name_values

_ONLY_FOR_TREES = ("extend_concatenations", "propose_groups", "roll_loops")


def recovery_passes(options: Options) -> list[Pass]:
    flat, inputs = options.flat, options.batch_norm
    passes = [
        Pass("weave_branches", weave_branches),
        Pass("make_static_layers", make_static_layers),
        Pass("read_scopes", read_scopes),
        Pass("settle_ties", settle_ties),
        Pass("make_dynamic_layers", make_dynamic_layers),
        Pass("make_expert_layers", make_expert_layers),
        Pass("make_affines", make_affines),
        Pass("make_transposed_linears", make_transposed_linears),
        Pass("make_layers", make_layers),
        Pass("restore_batch_norms", partial(restore_batch_norms, inputs=inputs)),
        Pass("find_model_dtype", find_model_dtype),
        Pass("extend_concatenations", extend_concatenations),
        Pass("name_sizes", name_sizes),
        Pass("propose_groups", propose_groups),
        Pass("place_cache_edges", place_cache_edges),
        Pass("lift_shared_masks", lift_shared_masks),
        Pass("lift_growing_joins", lift_growing_joins),
        Pass("find_keywords", find_keywords),
        Pass("tidy_heads", tidy_heads),
        Pass("note_results", note_results),
        Pass("choose_starts", choose_starts),
        Pass("outline", partial(outline, flat=flat)),
        Pass("bundle_cache", bundle_cache),
        Pass("roll_loops", roll_loops),
        Pass("count_layers", count_layers),
        Pass("settle_tables", settle_tables),
        Pass("make_classes", make_classes),
        Pass("name_classes", name_classes),
        Pass("name_values", name_values),
        Pass("name_arguments", name_arguments),
        Pass("return_tuples_whole", return_tuples_whole),
    ]
    return [each for each in passes if not flat or each.name not in _ONLY_FOR_TREES]
