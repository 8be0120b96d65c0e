"""`--dequantize`: rewrites a quantised model as a float one, before it is lowered.

Each quantised operator becomes a float one between a dequantisation and a quantisation
(`operators`). Each dequantisation is traced back to a stored weight or to the float
value that was quantised (`values`). The quantised nodes are left without users.
"""

from dataclasses import replace

from onnx2fx.dequantize.draft import Draft
from onnx2fx.dequantize.operators import REWRITES
from onnx2fx.ops.microsoft.experts import PREPACKED
from onnx2fx.reader.model import Graph, Model, Node

_QUANTISED = {*REWRITES, "QuantizeLinear", "DynamicQuantizeLinear"} - {"Add", "Mul"}
_QUANTISED |= {"MatMulInteger", "ConvInteger"}


def dequantize(model: Model) -> tuple[Model, list[str]]:
    """The float model, and a warning if some of it had to stay quantised."""
    graph = _rewrite(Draft(model.graph))
    left = [n for n in graph.all_nodes() if _is_quantised(n) and not _is_edge(n, graph)]
    warnings = [
        f"{len(left)} of the nodes can't be dequantised, such as {node}; "
        "no gradient passes through them"
        for node in left[:1]
    ]
    if any(_may_be_prepacked(node, model.graph) for node in model.graph.nodes):
        warnings.append(PREPACKED)
    return replace(model, graph=graph), warnings


def has_quantised_nodes(model: Model) -> bool:
    return any(map(_is_quantised, model.graph.all_nodes()))


def _rewrite(draft: Draft) -> Graph:
    for original in draft.graph.nodes:
        attributes = {
            name: _rewrite(Draft(value, draft)) if isinstance(value, Graph) else value
            for name, value in original.attributes.items()
        }
        inputs = [draft.resolve(name) for name in original.inputs]
        node = replace(original, inputs=inputs, attributes=attributes)
        rewrite = REWRITES.get(node.op) if _is_standard(node) else None
        if not (rewrite and any(node.outputs) and rewrite(draft, node)):
            draft.keep(node)
    return draft.finish()


def _is_standard(node: Node) -> bool:
    return node.domain in ("", "com.microsoft")


def _is_quantised(node: Node) -> bool:
    return node.op in _QUANTISED and _is_standard(node)


def _may_be_prepacked(node: Node, graph: Graph) -> bool:
    """Lowering, which warns of this, never sees a QMoE that is dequantised."""
    if node.op != "QMoE" or node.attributes.get("weights_prepacked") == 0:
        return False
    scales = map(graph.constants.get, node.inputs[3:4])
    return any(each and each.dtype.itemsize == 2 for each in scales)


def _is_edge(node: Node, graph: Graph) -> bool:
    """The model's own inputs and outputs keep their types."""
    if node.op == "DequantizeLinear":
        return any(port.name in node.inputs[:1] for port in graph.inputs)
    is_output = any(port.name in node.outputs for port in graph.outputs)
    return node.op == "QuantizeLinear" and is_output
