"""Reading and editing FX nodes."""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from torch import fx

from onnx2fx.ir.info import Info
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.notes import Notes, create, notes
from onnx2fx.reader.stored import Stored

_TORCH_AND_OPERATORS = ("torch", "_operator")


class Placement(Enum):
    DEVICE = "device"


# Pass `device=DEVICE` to any call that makes a tensor from nothing. It prints as the
# device of a tensor that is at hand.
DEVICE = Placement.DEVICE


def info(node: fx.Node) -> Info:
    return notes(node).type


def stored(value: object) -> Stored | None:
    """The tensor that a `get_attr` node reads. Each use has a node of its own."""
    member = notes(value).member if isinstance(value, fx.Node) else None
    return member if isinstance(member, Stored) else None


def layer(value: object) -> Layer | None:
    member = notes(value).member if isinstance(value, fx.Node) else None
    return member if isinstance(member, Layer) else None


def bodies(node: fx.Node) -> tuple[fx.Graph, ...]:
    return notes(node).bodies


def read_stored(graph: fx.Graph, data: Stored) -> fx.Node:
    """A new `get_attr` node at the graph's insertion point."""
    return create(graph, "get_attr", "stored", noted=Notes(Info.of(data), member=data))


def target_name(target: Any) -> str:
    """One name for `x.sqrt()` and `torch.sqrt(x)`. Others keep their module's."""
    if isinstance(target, str):
        return target
    module = getattr(target, "__module__", None) or "torch"
    if module.partition(".")[0] in _TORCH_AND_OPERATORS:
        return str(target.__name__)
    return f"{module.rpartition('.')[2]}.{target.__name__}"


def op_name(value: object) -> str:
    """The `target_name` of a function or method call; empty for anything else."""
    if isinstance(value, fx.Node) and value.op in ("call_function", "call_method"):
        return target_name(value.target)
    return ""


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return list(graph.find_nodes(op="placeholder"))


def results(graph: fx.Graph) -> tuple[Any, ...]:
    """What a graph returns. That is always a tuple, until it is printed."""
    return tuple(graph.output_node().args[0])  # type: ignore[arg-type]


def all_graphs(graph: fx.Graph) -> Iterator[fx.Graph]:
    """`graph` and the bodies nested in it, outermost first."""
    yield graph
    for node in graph.nodes:
        for body in bodies(node):
            yield from all_graphs(body)


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    for node in graph.nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """The copy shares its bodies."""
    copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        noted = notes(node).copy()
        copies[node] = create(copy, node.op, node.target, args, kwargs, noted)
    return copy


def replace(old: fx.Node, new: fx.Node) -> None:
    """Make every user of `old` use `new`, which has the same value."""
    old.replace_all_uses_with(new)
    notes(new).values += notes(old).values


def remove_dead_code(graph: fx.Graph) -> None:
    """No node has a side effect, so one without users can go."""
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)
            continue
        for index, body in enumerate(bodies(node), -len(bodies(node))):
            remove_dead_code(body)
            _drop_unused_captures(node, len(node.args) + index, body)


def _drop_unused_captures(node: fx.Node, position: int, body: fx.Graph) -> None:
    captured: Any = node.args[position]
    inner = placeholders(body)[len(placeholders(body)) - len(captured) :]
    kept = [outer for outer, i in zip(captured, inner, strict=True) if i.users]
    node.update_arg(position, kept)
    for placeholder in inner:
        if not placeholder.users:
            body.erase_node(placeholder)


def readers(node: fx.Node) -> list[fx.Node]:
    """The users of its elements, and not just of its shape."""
    return [user for user in node.users if op_name(user) != "size"]
