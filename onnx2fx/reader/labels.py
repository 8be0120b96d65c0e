"""The class labels that a ZipMap attaches to an output's scores."""

from onnx2fx.reader.model import Graph

Labels = tuple[int, ...] | tuple[str, ...]


def score_labels(graph: Graph) -> dict[str, Labels]:
    """The label of each column, for every value that ONNX holds as a list of maps."""
    labels: dict[str, Labels] = {}
    for node in graph.nodes:
        found = None
        if (node.domain, node.op) == ("ai.onnx.ml", "ZipMap"):
            found = next(filter(None, node.attributes.values()), None)
        elif node.op == "Identity" and node.inputs:
            found = labels.get(node.inputs[0])
        if found:
            labels.update(dict.fromkeys(node.outputs, found))
    return labels
