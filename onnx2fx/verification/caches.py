"""What a decoder's cache needs of made-up inputs."""

import re
from functools import cache

from onnx2fx.lower.value_types import value_types
from onnx2fx.reader.model import Graph
from onnx2fx.samples.ports import declared_dims

_STEM = re.compile(r"(past|present)(_key_values)?")
_WIDTH = re.compile(r"(^|_)dim$|head_?size", re.I)


def renewals(graph: Graph) -> dict[str, int]:
    """For each input of the cache, the position of the output that renews it."""
    outputs = {
        _STEM.sub("", port.name): index
        for index, port in enumerate(graph.outputs)
        if "present" in port.name
    }
    inputs = {
        port.name: _STEM.sub("", port.name)
        for port in graph.inputs
        if "past" in port.name and port.type.HasField("tensor_type")
    }
    return {name: outputs[rest] for name, rest in inputs.items() if rest in outputs}


def head_sizes(graph: Graph) -> dict[str, int]:
    """An input may leave its head size open, but it is that of the renewed cache."""
    found, pairs = {}, renewals(graph)
    inferred = cache(lambda: value_types(graph))
    for port in (port for port in graph.inputs if port.name in pairs):
        output = graph.outputs[pairs[port.name]]
        sizes = zip(declared_dims(port), declared_dims(output), strict=False)
        for axis, (dim, declared) in enumerate(sizes):
            if not isinstance(dim, str) or not _WIDTH.search(dim) or dim in found:
                continue
            known = None if isinstance(declared, int) else inferred().get(output.name)
            size = known.shape[axis] if known and known.shape else declared
            if isinstance(size, int):
                found[dim] = size
    return found


def capacities(graph: Graph) -> dict[str, int]:
    """The least that these sizes may be: a sliding cache has room for its window."""
    found: dict[str, int] = {}
    declared = {port.name: declared_dims(port) for port in graph.inputs}
    for node in graph.all_nodes():
        if node.attributes.get("sliding_window_cache"):
            window = node.attributes.get("local_window_size", 0)
            for name in node.inputs[3:5]:
                for dim in declared.get(name, [])[2:3]:
                    if isinstance(dim, str):
                        found[dim] = max(found.get(dim, 0), window)
    return found
