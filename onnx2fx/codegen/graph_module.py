"""A flat layout as a runnable `torch.fx.GraphModule`."""

from typing import Any

import torch
from torch import fx, nn

from onnx2fx.graph import control
from onnx2fx.graph.nodes import DEVICE, bodies, info, placeholders, results
from onnx2fx.reader.stored import Stored
from onnx2fx.structure.identifiers import identifier, unique
from onnx2fx.structure.layout import Layout, Member


def graph_module(layout: Layout) -> fx.GraphModule:
    [model] = layout.classes
    attributes = {name: _build(member) for (name,), member in layout.members.items()}
    graph = model.graph
    inputs, taken = placeholders(graph), {"self"}
    for node in inputs:
        node.target = unique(identifier(node.meta["name"], "input"), taken)
        taken.add(node.target)
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        tensors = [node for node in inputs if info(node).is_tensor]
        paths = list(model.anchors.values())
        if not tensors and paths:
            tensors = [graph.create_node("get_attr", ".".join(paths[0]))]
        device = (
            graph.call_function(getattr, (tensors[0], "device")) if tensors else None
        )
    _place(graph, device)
    if device and not device.users:
        graph.erase_node(device)
    if len(outputs := results(graph)) == 1:
        graph.output_node().args = outputs
    return _module(graph, attributes).eval()


def _build(member: Member) -> nn.Module | torch.Tensor:
    if isinstance(member, Stored):
        data = member.copy()
        return nn.Parameter(data) if member.learned else data
    with torch.device("meta"):
        module = member.cls(**member.arguments)
    state = {name: stored.copy() for name, stored in member.tensors.items()}
    module.load_state_dict(state, assign=True)
    return module


def _place(graph: fx.Graph, device: Any) -> None:
    """Put the node `device` where the graph says `DEVICE`."""

    def resolve(value: Any) -> Any:
        return device if value is DEVICE else value

    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), resolve
        )
        for body in bodies(node):
            _place(body, device and control.capture(node, body, device))


def _module(graph: fx.Graph, attributes: dict[str, Any]) -> fx.GraphModule:
    """Bodies become modules of their own, which share the layers that they use."""
    root = nn.Module()
    for node in graph.nodes:
        if "path" in node.meta:
            node.target = ".".join(node.meta["path"])
        if node.op in ("call_module", "get_attr"):
            name = str(node.target).partition(".")[0]
            value = attributes[name]
            is_buffer = type(value) is torch.Tensor
            setattr(root, name, nn.Buffer(value) if is_buffer else value)
    for node in list(graph.nodes):
        modules = []
        for body in bodies(node):
            for parameter in placeholders(body):
                parameter.target = parameter.name
            name = unique("body", dir(root), attributes)
            setattr(root, name, _module(body, attributes))
            with graph.inserting_before(node):
                modules.append(graph.create_node("get_attr", name))
        if modules:
            node.kwargs = {"bodies": modules}
    return fx.GraphModule(root, graph)
