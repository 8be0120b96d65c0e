"""A flat layout as a runnable `torch.fx.GraphModule`."""

from typing import Any

import torch
from torch import fx, nn

from onnx2fx.codegen.checks import add_assertions
from onnx2fx.graph import control
from onnx2fx.graph.nodes import DEVICE, all_nodes, bodies, info, placeholders, results
from onnx2fx.graph.notes import notes
from onnx2fx.reader.stored import Stored
from onnx2fx.structure.identifiers import identifier, unique
from onnx2fx.structure.layout import Layout, Member

# What the source that FX prints may name, so that no parameter can.
_GLOBALS = (
    "self torch inf nan slice Ellipsis abs bool float getattr int len list max min"
    " round tuple".split()
)


def graph_module(layout: Layout) -> fx.GraphModule:
    [model] = layout.classes
    names = _attribute_names([name for (name,) in layout.members])
    attributes = {names[n]: _build(member) for (n,), member in layout.members.items()}
    graph, inputs = model.graph, placeholders(model.graph)
    for node in all_nodes(graph):
        if path := notes(node).path:
            notes(node).path = (names[path[0]], *path[1:])
    _name_inputs(graph)
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        add_assertions(graph, layout.program.required)
        tensors = [node for node in inputs if info(node).is_tensor]
        paths = [(names[first], *rest) for first, *rest in model.anchors.values()]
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


def _attribute_names(wanted: list[str]) -> dict[str, str]:
    """A GraphModule has attributes of its own, such as `graph`, `code` and `meta`."""
    own = set(dir(fx.GraphModule(nn.Module(), fx.Graph())))
    return {n: unique(f"{n}_", wanted) if n in own else n for n in wanted}


def _name_inputs(graph: fx.Graph) -> None:
    inputs, parameters = placeholders(graph), set[str]()
    for node in inputs:
        name = identifier(notes(node).name or "", "input")
        node.target = unique(name + "_" * (name in _GLOBALS), parameters)
        node.args = (None,) if notes(node).keyword else ()
        parameters.add(node.target)
    # FX copies each parameter to its node's name, which must not overwrite another.
    taken = parameters | {node.name for node in graph.nodes}
    for node in inputs:
        node.name = unique(f"{node.target}_in", taken)
        taken.add(node.name)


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
        if notes(node).path:
            node.target = ".".join(notes(node).path)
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
