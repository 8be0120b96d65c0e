"""The names of parameters that the dynamo exporter reshaped ahead of time."""

import re
from collections import Counter

import onnx

_RECORD = "pkg.onnxscript.optimizer.folded_from"
# A value inside one torch call. Others, such as `add_3`, hold the model's arithmetic.
_INTERNAL = re.compile(r"val_\d+")
_SOURCE = re.compile(r"'(\w+(?:\.\w+)+)'")


def parameter_names(graph: onnx.GraphProto) -> dict[str, str]:
    """For each initializer that is the only trace of one parameter, that one's name."""
    present = {tensor.name for tensor in graph.initializer}
    found = {}
    for value in graph.value_info:
        if value.name in present and _INTERNAL.fullmatch(str(value.name)):
            records = [p.value for p in value.metadata_props if p.key == _RECORD]
            sources = _SOURCE.findall(str(records[0])) if records else []
            if len(sources) == 1 and sources[0].endswith(("weight", "bias")):
                found[value.name] = sources[0]
    counts = Counter([*present, *found.values()])
    return {name: source for name, source in found.items() if counts[source] == 1}
