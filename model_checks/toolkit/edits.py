"""Makes variants of an ONNX file that has no subgraphs."""

import onnx


def strip_names(path):
    """Leave only the inputs' and outputs' names, as some exporters do."""
    model = onnx.load(path)
    graph = model.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)}
    names[""] = ""

    def renamed(name):
        return names.setdefault(name, str(len(names)))

    for node in graph.node:
        for field in ("name", "doc_string", "metadata_props"):
            node.ClearField(field)
        node.input[:] = [renamed(name) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("t"):
                attribute.t.ClearField("name")
    for value in (*graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
    onnx.save(model, path)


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
