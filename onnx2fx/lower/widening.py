"""Lowers an operator in a wider dtype, where torch has few kernels for its own.

That is uint16, uint32, uint64 and the 8-bit floats. Nothing is wider than uint64, so
its bits are read as int64, in the way that keeps the operator's result.
"""

import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx.defs import OpSchema

from onnx2fx.ir.coerce import as_tensor
from onnx2fx.ir.values import Tensor, Value, call, info_of
from onnx2fx.lower.standard import Inputs, schema
from onnx2fx.ops.casts import is_float8
from onnx2fx.ops.registry import Lowering
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import unsigned

_WIDER = {
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
}

# Operators that only move elements about, or that deal with dtypes themselves.
_TAKE_ANY_DTYPE = re.compile(
    "Identity|Shape|Size|Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Expand|Tile|Concat"
    "|Split|(Bit)?Cast|.*Like|Pack|Unpack|.*[Qq]uantize.*|QLinear.*"
    "|Sequence.*|.*(To|From)Sequence|Optional.*"
)
_COMPARE = frozenset(
    "Less LessOrEqual Greater GreaterOrEqual Min Max Clip ArgMin ArgMax ReduceMin"
    " ReduceMax TopK Unique".split()
)
_COMPUTE_IN_FLOAT = frozenset(
    "Erf Shrink ReduceMean ReduceL2 ReduceLogSum ReduceLogSumExp".split()
)
_ON_UINT64: dict[str, Callable[..., Tensor]] = {
    "Abs": lambda x: x,
    "PRelu": lambda x, _: x,
    "Sign": lambda x: call(operator.ne, x.to(torch.int64), 0).to(torch.uint64),
    "Div": lambda a, b: call(unsigned.uint64_divide, a, b).like(a + b),
    "Mod": lambda a, b: call(unsigned.uint64_remainder, a, b).like(a + b),
    "RIGHT": lambda a, b: call(unsigned.uint64_shift_right, a, b).like(a + b),
}


def lower_widened(
    lowering: Lowering, node: Node, inputs: Inputs, attributes: dict[str, Any]
) -> Any:
    """Call `lowering`, with casts around it if an input needs them."""
    dtypes = [None if value is None else info_of(value).dtype for value in inputs]
    scarce = {i: d for i, d in enumerate(dtypes) if d and (d in _WIDER or is_float8(d))}
    if node.op in ("Gather", "Slice"):  # torch can index and flip 8-bit floats
        scarce = {i: d for i, d in scarce.items() if d in _WIDER}
    found = schema(node.domain, node.op, node.opset) if scarce else None
    if not found or node.domain or node.graphs or _TAKE_ANY_DTYPE.fullmatch(node.op):
        return lowering(node, inputs, attributes)
    if dtypes[0] == torch.uint64:
        special = _ON_UINT64.get(attributes.get("direction", node.op))
        if special and "axis" not in attributes:
            return special(*(as_tensor(value) for value in inputs if value is not None))
        node = replace(node, op="ReduceSum") if node.op == "ReduceL1" else node
    wide = [
        _widen(value, node) if value is not None and index in scarce else value
        for index, value in enumerate(inputs)
    ]
    result = lowering(node, wide, attributes)
    if result is NotImplemented:
        return result
    original = {_type_name(found.inputs, index): d for index, d in scarce.items()}
    return [
        output
        if output is None or not (dtype := original.get(_type_name(found.outputs, i)))
        else _narrow(as_tensor(output), dtype, node)
        for i, output in enumerate(
            result if isinstance(result, tuple | list) else [result]
        )
    ]


def _type_name(parameters: Sequence[OpSchema.FormalParameter], index: int) -> str:
    return parameters[min(index, len(parameters) - 1)].type_str


def _compares(dtype: torch.dtype | None, node: Node) -> bool:
    by_order = node.op in _COMPARE or node.attributes.get("reduction") in ("min", "max")
    return by_order and dtype == torch.uint64


def _widen(value: Value, node: Node) -> Value:
    x = as_tensor(value)
    wide = _WIDER.get(x.dtype, torch.float32)
    if x.dtype == torch.uint64 and node.op in _COMPUTE_IN_FLOAT:
        wide = torch.float64
    if _compares(x.dtype, node):
        return call(unsigned.uint64_to_ordered, x).typed(wide, x.shape)
    if isinstance(value, Stored) and value.numel <= 1:  # so that it stays a literal
        return value.cast(wide)
    return x.to(wide)


def _narrow(x: Tensor, dtype: torch.dtype, node: Node) -> Tensor:
    if _compares(dtype, node):
        return call(unsigned.ordered_to_uint64, x).typed(dtype, x.shape)
    return x.to(dtype)
