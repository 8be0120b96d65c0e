"""Checks the declared types of a graph's inputs and outputs."""

import re

import onnx

from onnx2fx.reader import limits
from onnx2fx.reader.attributes import text
from onnx2fx.reader.model import Port

# What exporters call a size that they know nothing about.
NO_NAME = re.compile(r"|\?|none|null|unk(nown)?|dyn(amic(_?dim(ension)?)?)?|-1", re.I)
_MAX_CONTAINERS = 8


def read_port(name: str, declared: onnx.TypeProto) -> Port:
    """A port whose type is a copy, with all its dimension names as text."""
    inner = result = onnx.TypeProto()
    result.CopyFrom(declared)
    for _ in range(_MAX_CONTAINERS):
        kind = inner.WhichOneof("value")
        if kind not in ("sequence_type", "optional_type"):
            break
        inner = getattr(inner, kind).elem_type
    else:
        raise limits.past_limit(f"the type of {name!r} is nested too deeply")
    dims = inner.tensor_type.shape.dim
    if len(dims) > limits.MAX_RANK:
        raise limits.past_limit(f"{name!r} has over {limits.MAX_RANK} axes")
    for dim in dims:
        if dim.HasField("dim_param"):
            dim.dim_param = text(dim.dim_param)
    return Port(name, result)
