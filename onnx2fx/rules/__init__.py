"""Stage 3: rewrites that simplify the FX graph and fuse its idioms."""

from onnx2fx.graph.nodes import all_graphs, remove_dead_code
from onnx2fx.graph.program import Program
from onnx2fx.options import Options
from onnx2fx.rules import activations, linear, norms, simplify, views
from onnx2fx.rules.engine import Rules
from onnx2fx.rules.sharing import separate_stored, share_subexpressions
from onnx2fx.rules.weights import adopt_layouts

_SIMPLIFY = Rules(simplify.RULES, views.RULES)
_FUSE = Rules(linear.RULES, norms.RULES, activations.RULES, _SIMPLIFY)
_FUSE_LATER = Rules(norms.LATER, _FUSE)


def rewrite(program: Program, options: Options) -> None:
    for graph in all_graphs(program.graph):
        share_subexpressions(graph)
        _SIMPLIFY.apply(graph)
        share_subexpressions(graph)
        _FUSE.apply(graph)
        _FUSE_LATER.apply(graph)
    remove_dead_code(program.graph)
    adopt_layouts(program.graph)
    for graph in all_graphs(program.graph):
        linear.LEFTOVERS.apply(graph)
        share_subexpressions(graph)
        separate_stored(graph)
