"""Runs the intermediate form as it is, at any stage, as a `torch.fx.GraphModule`."""

from collections import OrderedDict
from typing import Any

import torch
from torch import fx, nn
from torch.fx.proxy import GraphAppendingTracer

from onnx2fx.ir.identifiers import identifier, unique
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Member, Module
from onnx2fx.ir.nodes import DEVICE, all_nodes, info, placeholders
from onnx2fx.ir.notes import Path, create, notes
from onnx2fx.ir.program import Program
from onnx2fx.ir.requirements import demand
from onnx2fx.reader.stored import Stored

# What the source that FX prints may name, so that no parameter can.
_GLOBALS = (
    "self torch inf nan slice Ellipsis abs bool float getattr int len list max min"
    " round tuple".split()
)
_RESERVED = frozenset(dir(fx.GraphModule(nn.Module(), fx.Graph())))


def runnable(program: Program) -> fx.GraphModule:
    """Its nodes share their notes with the program's, and its layers their modes."""
    module = _Instance(program.root)
    graph, names = module.copy(program.graph), dict[str, None]()
    for node in placeholders(graph):
        name = identifier(notes(node).name or "", "input")
        node.target = unique(name + "_" * (name in _GLOBALS), names)
        node.args, names[node.target] = (None,) * notes(node).keyword, None
    # FX copies each parameter to its node's name, which must not overwrite another.
    for number, node in enumerate(placeholders(graph)):
        node.name = unique(f"input_{number}_", names)
    inputs = [fx.Proxy(n, GraphAppendingTracer(graph)) for n in placeholders(graph)]
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        for each in program.required:
            message = demand(each, [*names])
            graph.call_function(torch._assert, (each.holds(inputs).node, message))
    return module.wrap(graph)


class _Instance:
    """Builds one module's members, and graphs that read them."""

    def __init__(self, module: Module) -> None:
        self.module, self.bodies = module, dict[str, fx.GraphModule]()
        self.names = {
            n: unique(f"{n}_", module.members) if n in _RESERVED else n
            for n in module.members
        }
        self.built = {self.names[n]: _build(m) for n, m in module.members.items()}
        self.unplaced: dict[Member, str] = {}  # before the graph is outlined

    def copy(self, source: fx.Graph, device: bool = False) -> fx.Graph:
        """A body takes the device as its last parameter, if it has a use for it."""
        graph, copies = fx.Graph(), dict[Any, Any]()
        for node in placeholders(source):
            copies[node] = create(graph, "placeholder", "value", noted=notes(node))
        if device:
            copies[DEVICE] = create(graph, "placeholder", "device")

        def value(arg: Any) -> Any:
            if arg is DEVICE and arg not in copies:
                copies[arg] = graph.call_function(
                    getattr, (self._tensor(graph), "device")
                )
            return copies[arg] if arg is DEVICE or isinstance(arg, fx.Node) else arg

        for node in (node for node in source.nodes if node not in copies):
            args: Any = fx.node.map_aggregate(node.args, value)
            kwargs: Any = fx.node.map_aggregate(dict(node.kwargs), value)
            noted, target = notes(node), node.target
            if (
                node.op == "output"
                and len(args[0]) == 1
                and source is self.module.forward
            ):
                args = args[0]
            elif noted.bodies:
                args, kwargs = list(args), {"bodies": []}
                for index, body in enumerate(noted.bodies, -len(noted.bodies)):
                    extra = [value(DEVICE)] if _makes_tensors(body) else []
                    args[index] = [*args[index], *extra]
                    module = self.wrap(self.copy(body, bool(extra)))
                    self.bodies[name := unique("body", self.built, self.bodies)] = (
                        module
                    )
                    kwargs["bodies"].append(graph.create_node("get_attr", name))
            elif noted.type.is_module and node.op == "get_attr":
                copies[node] = self._items(graph, noted.path)
                continue
            elif noted.type.host and node.op == "get_attr":
                copies[node] = self.module.constants[noted.path[0]]
                continue
            elif node.op in ("get_attr", "call_module"):
                target = self._dotted(noted.path) if noted.path else self._place(node)
            copies[node] = create(graph, node.op, target, tuple(args), kwargs, noted)
        return graph

    def wrap(self, graph: fx.Graph) -> fx.GraphModule:
        root = nn.Module()
        for node in graph.nodes:
            if node.op in ("call_module", "get_attr"):
                name = str(node.target).partition(".")[0]
                setattr(root, name, self.bodies.get(name, self.built.get(name)))
        return fx.GraphModule(root, graph)

    def _items(self, graph: fx.Graph, path: Path) -> fx.Node:
        owner = self.module.at(path)
        indices = map(str, range(max(owner.indices, default=-1) + 1))
        items = [
            graph.create_node("get_attr", self._dotted((*path, name)))
            if name in owner.members
            else None
            for name in [*indices] or owner.item_names
        ]
        return graph.call_function(_container, (items, owner.sequential))

    def _dotted(self, path: Path) -> str:
        return ".".join((self.names[path[0]], *path[1:]))

    def _place(self, node: fx.Node) -> str:
        member = notes(node).member
        assert member
        if member not in self.unplaced:
            self.unplaced[member] = f"member_{len(self.unplaced)}"
            self.built[self.unplaced[member]] = _build(member)
        return self.unplaced[member]

    def _tensor(self, graph: fx.Graph) -> fx.Node:
        """Any that lies on the model's device."""
        for node in placeholders(graph):
            if info(node).is_tensor:
                return node
        for path, _ in self.module.tensors():
            return graph.create_node("get_attr", self._dotted(path))
        return graph.call_function(torch.empty, (0,))


def _container(items: list[Any], sequential: bool) -> Any:
    """As in the printed file, an Identity holds the place of a lost item."""
    filled = [nn.Identity() if item is None else item for item in items]
    return nn.Sequential(*filled) if sequential else filled


def _makes_tensors(graph: fx.Graph) -> bool:
    return any(DEVICE in (*n.args, *n.kwargs.values()) for n in all_nodes(graph))


def build_layer(layer: Layer) -> nn.Module:
    with torch.device("meta"):
        module = layer.cls(**layer.arguments)
    state = {name: data.copy() for name, data in layer.tensors.items()}
    module.load_state_dict(state, assign=True)
    return module


def _build(member: Member) -> nn.Module | torch.Tensor:
    if isinstance(member, Stored):
        return (nn.Parameter if member.learned else nn.Buffer)(member.copy())
    if isinstance(member, Layer):
        return build_layer(member).train(member.training)
    instance = _Instance(member)
    if member.sequential:
        items: Any = ((str(i), instance.built[str(i)]) for i in member.indices)
        return nn.Sequential(OrderedDict(items))
    module = nn.Module()
    if member.forward:
        module = instance.wrap(instance.copy(member.forward))
    for name, built in instance.built.items():
        setattr(module, name, built)
    return module
