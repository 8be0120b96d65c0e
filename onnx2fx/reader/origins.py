"""The names that parameters had, before an exporter folded or merged them."""

import re
from collections import Counter

import onnx

_RECORD = "pkg.onnxscript.optimizer.folded_from"
# A value inside one torch call. Others, such as `add_3`, hold the model's arithmetic.
_INTERNAL = re.compile(r"val_\d+")
# What Optimum adds to each weight of two graphs that it merges. A quantiser adds more.
MERGED = re.compile(r"_merged_\d+(?=$|_[A-Za-z])")
_SOURCE = re.compile(r"'(\w+(?:\.\w+)+)'")


def parameter_names(graph: onnx.GraphProto) -> dict[str, str]:
    """For each initializer that is the only trace of one parameter, that one's name."""
    present = {tensor.name for tensor in graph.initializer}
    found = {n: MERGED.sub("", n) for n in present if MERGED.search(str(n))}
    for value in graph.value_info:
        if value.name in present and _INTERNAL.fullmatch(str(value.name)):
            records = [p.value for p in value.metadata_props if p.key == _RECORD]
            sources = _SOURCE.findall(str(records[0])) if records else []
            if len(sources) == 1 and sources[0].endswith(("weight", "bias")):
                found[value.name] = sources[0]
    counts = Counter([*present, *found.values()])
    return {name: source for name, source in found.items() if counts[source] == 1}
