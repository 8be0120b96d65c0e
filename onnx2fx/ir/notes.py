"""What is known about a node, beyond its call and its arguments."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx

from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored

Path = tuple[str, ...]  # of attributes, such as ("encoder", "layer", "0")
# The paths of the modules around a node, outermost first.
Scope = tuple[Path, ...]


@dataclass(slots=True)
class Notes:
    """The only entry in a node's `meta`."""

    type: Info = field(default_factory=Info)
    origin: Node | None = None  # the ONNX node that it came from
    values: tuple[str, ...] = ()  # the ONNX values that it equals
    scope: Scope = ()

    # What `get_attr` reads or `call_module` calls, and the way to it from `self`.
    member: Stored | Layer | None = None
    path: Path = ()
    bodies: tuple[fx.Graph, ...] = ()  # of a branch or a loop; see `control`

    name: str | None = None  # of a variable that it must have
    role: str | None = None  # what to call it, if it gets a variable
    maker: Path = ()  # the last of the submodules whose calls it stands for

    keyword: bool = False  # an input that may be left out, and is then None
    random: bool = False  # two evaluations differ
    unshared: bool = False  # it must not be merged with an equal node
    keeps_layout: bool = False  # a view that must not move into its weight's recipe
    vacant: bool = False  # a sequence or optional that holds no tensor

    def copy(self, **changes: Any) -> Notes:
        return replace(self, **changes)


def notes(node: fx.Node) -> Notes:
    try:
        found: Notes = node.meta["notes"]
    except KeyError:
        found = node.meta["notes"] = Notes()
    return found


def create(
    graph: fx.Graph,
    op: str,
    target: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    noted: Notes | None = None,
) -> fx.Node:
    """A new node at the graph's insertion point."""
    # Naming the node spares FX a slow search for a name.
    node = graph.create_node(op, target, name="v")
    node.args, node.kwargs = args, kwargs or {}
    node.meta["notes"] = noted or Notes()
    if op == "placeholder":
        node.target = node.name
    return node
