"""Holds the dtypes of a node's inputs against what the standard allows."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import as_tensor, literal
from onnx2fx.ir.values import Host, Value, info_of
from onnx2fx.lower.standard import Inputs, schema
from onnx2fx.ops.registry import NEWEST_OPSET
from onnx2fx.ops.unary import FUNCTIONS
from onnx2fx.reader.model import Node
from onnx2fx.reader.recipes import Cast
from onnx2fx.reader.stored import Stored

# Old exports left out the casts that PyTorch makes by itself in these.
_PROMOTING = frozenset(
    "Add Sub Mul Div Sum Min Max Where Concat Range Equal Less LessOrEqual Greater"
    " GreaterOrEqual".split()
)


@dataclass(frozen=True)
class _Slot:
    name: str
    group: tuple[str, str] | None  # inputs of one group share a dtype
    kinds: frozenset[str]


def with_agreeing_dtypes(node: Node, inputs: Inputs) -> Inputs:
    """The inputs, cast where the meaning is evident. Other mismatches are refused."""
    slots = _slots(node.domain, node.op, node.opset)
    result = list(inputs)
    groups = defaultdict[object, dict[int, torch.dtype]](dict)
    for index, value in enumerate(inputs):
        if value is None or not slots or (dtype := info_of(value).dtype) is None:
            continue
        if info_of(value).containers or info_of(value).narrow:
            continue
        slot = slots[min(index, len(slots) - 1)]
        if slot.kinds == {"bool"} and dtype != torch.bool:
            _warn(node, f"reads {_name(dtype)} as bool")
            result[index] = _cast(value, torch.bool)
        elif _kind(dtype) not in slot.kinds and not _runs_anyway(node, value, slot):
            raise InvalidModelError(f"input {slot.name!r} can't be {_name(dtype)}")
        elif slot.group:
            groups[slot.group][index] = dtype
    for dtypes in groups.values():
        if len(set(dtypes.values())) > 1:
            common = _common_dtype(node, inputs, dtypes)
            for index in dtypes:
                result[index] = _cast(inputs[index], common)
    return result


def _common_dtype(
    node: Node, inputs: Inputs, dtypes: dict[int, torch.dtype]
) -> torch.dtype:
    names = " and ".join(dict.fromkeys(map(_name, dtypes.values())))
    # As in PyTorch, a plain number takes the dtype of the tensors beside it.
    tensors = {d for i, d in dtypes.items() if not _is_number(inputs[i])}
    floats = {d for d in tensors if d.is_floating_point}
    mixes_kinds = floats and floats != tensors and node.op not in _PROMOTING
    # A sequence keeps its items as they are, so no cast is evident.
    if len(floats) > 1 or mixes_kinds or node.op == "SequenceConstruct":
        raise InvalidModelError(f"its inputs are {names}, but must have one dtype")
    common = floats.pop() if floats else reduce(torch.promote_types, dtypes.values())
    if tensors and node.op not in _PROMOTING and common.is_floating_point:
        common = next(iter(tensors))
    _warn(node, f"mixes {names}, and is computed in {_name(common)}")
    return common


def _runs_anyway(node: Node, value: Value, slot: _Slot) -> bool:
    """Whether a value that isn't a float may stand where the standard wants one."""
    if "float" not in slot.kinds:
        return False
    return node.op in _PROMOTING or node.op in FUNCTIONS or _is_number(value)


def _is_number(value: Value | None) -> bool:
    return value is not None and literal(value) is not None


def _cast(value: Any, dtype: torch.dtype) -> Any:
    have = info_of(value).dtype
    if have == dtype:
        return value
    if isinstance(value, Stored) and not value.learned:
        return value.with_recipe(Cast(dtype, value.shape, value.recipe))
    if isinstance(value, Host) and have and _kind(have) == _kind(dtype):
        return replace(value, dtype=dtype)
    return as_tensor(value).to(dtype)


def _warn(node: Node, what: str) -> None:
    active().warnings.append(f"against ONNX's rules, a {node.op} {what}")


@cache
def _slots(domain: str, op: str, opset: int) -> tuple[_Slot, ...]:
    """What later opsets allow is allowed: exporters were often ahead of theirs."""
    own, newest = (schema(domain, op, each) for each in (opset, NEWEST_OPSET))
    if own is None or newest is None:
        return ()
    slots = []
    for index, formal in enumerate(own.inputs):
        later = newest.inputs[min(index, len(newest.inputs) - 1)]
        types = {*formal.types, *later.types}
        listed = " ".join(types).replace("double", "float")
        kinds = {kind for kind in ("bool", "int", "float", "complex") if kind in listed}
        shared = formal.is_homogeneous and "(" not in formal.type_str
        group = (formal.type_str, later.type_str) if shared else None
        slots.append(_Slot(formal.name, group, frozenset(kinds)))
    return tuple(slots)


def _kind(dtype: torch.dtype) -> str:
    if dtype == torch.bool or dtype.is_complex:
        return "complex" if dtype.is_complex else "bool"
    return "float" if dtype.is_floating_point else "int"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
