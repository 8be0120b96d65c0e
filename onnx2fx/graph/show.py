"""The intermediate form as text, for a maintainer's eyes."""

from collections.abc import Iterator

from torch import fx

from onnx2fx.graph.nodes import bodies, info, op_name, stored
from onnx2fx.graph.program import Program


def show(program: Program) -> str:
    return "\n".join(_lines(program.graph, ""))


def _lines(graph: fx.Graph, indent: str) -> Iterator[str]:
    for node in graph.nodes:
        known, data = info(node), stored(node)
        shape = known.shape and [d if isinstance(d, int) else "?" for d in known.shape]
        call = f"{op_name(node) or node.op}{node.args} {node.kwargs or ''}"
        yield f"{indent}{node}: {known.dtype}{shape} = {data.name if data else call}"
        for body in bodies(node):
            yield from _lines(body, f"{indent}    ")
