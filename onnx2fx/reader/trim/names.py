"""Which values a protobuf graph defines and reads."""

import difflib
from collections.abc import Collection, Iterable, Iterator

import onnx

from onnx2fx.reader.attributes import text


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """This graph and all that are in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested(inner)


def stored(graph: onnx.GraphProto) -> list[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return [tensor.name for tensor in (*graph.initializer, *sparse)]


def defined(graph: onnx.GraphProto) -> list[str]:
    made = (name for node in graph.node for name in node.output if name)
    return [*(value.name for value in graph.input), *stored(graph), *made]


def reads(node: onnx.NodeProto) -> set[str]:
    """The inputs, and the outer values that subgraphs capture."""
    names = set(filter(None, node.input))
    for graph in subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(reads, graph.node))
        names |= inner.difference(defined(graph))
    return names


def needed_for(graph: onnx.GraphProto, results: Iterable[str]) -> set[str]:
    """`results`, and all that they are computed from. Nodes may be in any order."""
    makers = {name: node for node in graph.node for name in node.output}
    needed = set(results)
    pending = list(needed)
    while pending:
        if node := makers.get(pending.pop()):
            new = reads(node) - needed
            needed |= new
            pending += new
    return needed


def fresh(hint: str, taken: set[str]) -> str:
    """A name that isn't taken, and then is."""
    while hint in taken:
        hint += "_"
    taken.add(hint)
    return hint


def nearest(name: str, names: Collection[str]) -> str:
    """The end of a message about a misspelt name: the likeliest ones, if any."""
    known = list(dict.fromkeys(map(text, names)))
    close = difflib.get_close_matches(name, known)
    longer = sorted((each for each in known if name.lower() in each.lower()), key=len)
    found = list(dict.fromkeys([*close, *longer[:3]]))
    return f"; the nearest: {', '.join(map(repr, found))}" if found else ""
