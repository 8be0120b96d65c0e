"""Makes variants of an ONNX file that has no subgraphs."""

import numpy as np
import onnx
from onnx.helper import make_node


def strip_names(path):
    """Leave only the inputs' and outputs' names, as some exporters do."""
    model = onnx.load(path)
    graph = model.graph
    number_values(graph, kept=[value.name for value in (*graph.input, *graph.output)])
    onnx.save(model, path)


def number_values(graph, kept=()):
    """Drop the nodes' names, and give values numbers. Returns each one's new name."""
    names = {name: name for name in (*kept, "")}

    def renamed(name):
        return names.setdefault(name, str(len(names)))

    pending = [graph]
    for graph in pending:
        for node in graph.node:
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
            node.input[:] = [renamed(name) for name in node.input]
            node.output[:] = [renamed(name) for name in node.output]
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    attribute.t.ClearField("name")
                pending += [attribute.g] * attribute.HasField("g")
        ports = (*graph.input, *graph.output)
        for value in (*graph.initializer, *graph.value_info, *ports):
            value.name = renamed(value.name)
    return names


def cut_at(path, *node_names):
    """Keep only what leads to these nodes, whose float results become the outputs."""
    model = onnx.load(path)
    graph = model.graph
    results = {node.name: node.output[0] for node in graph.node}
    graph.ClearField("output")
    for name in node_names:
        graph.output.append(
            onnx.helper.make_tensor_value_info(
                results[name], onnx.TensorProto.FLOAT, None
            )
        )
    extractor = onnx.utils.Extractor(model)
    inputs, outputs = (
        [v.name for v in values] for values in (graph.input, graph.output)
    )
    onnx.save(extractor.extract_model(inputs, outputs), path)


def erfc_as_erf(source, path):
    """tf2onnx writes Erfc, which is no ONNX operator, and onnxruntime refuses it."""

    def spelled(x, y, one):
        return [
            make_node("Erf", [x], [f"{y}_erf"]),
            make_node("Sub", [one, f"{y}_erf"], [y]),
        ]

    _respell(source, path, "Erfc", spelled)


def sigmoid_as_exp(source, path):
    """onnxruntime's Sigmoid is off by up to 1e-7, which is all of a tiny probability.

    Its Exp has the same relative precision everywhere.
    """

    def spelled(x, y, one):
        return [
            make_node("Neg", [x], [f"{y}_negated"]),
            make_node("Exp", [f"{y}_negated"], [f"{y}_odds"]),
            make_node("Add", [f"{y}_odds", one], [f"{y}_inverse"]),
            make_node("Reciprocal", [f"{y}_inverse"], [y]),
        ]

    _respell(source, path, "Sigmoid", spelled)


def without_int8_rounding(source, path):
    """With an `accuracy_level`, MatMulNBits may round its input. Weights are shared."""
    model = onnx.load(source, load_external_data=False)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    onnx.save(model, path)


def _respell(source, path, op, spelled):
    """Put `spelled(input, output, one)` in the place of each float32 node of a type."""
    model, one, nodes = onnx.load(source), "float32_one", []
    for node in model.graph.node:
        if node.op_type == op:
            *steps, last = spelled(*node.input, *node.output, one)
            last.name = node.name
            nodes += [*steps, last]
        else:
            nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), one))
    onnx.save(model, path)
