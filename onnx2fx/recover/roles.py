"""Names that say what a value or a member is, for when the file gives none."""

import inspect
import re
from itertools import islice
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.dims import Shape, Sym
from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, layer, op_name, results, stored
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.paths import original_path

_AXES = {
    2: ("batch", "length"),
    3: ("batch", "length", "features"),
    4: ("batch", "channels", "height", "width"),
    5: ("batch", "channels", "depth", "height", "width"),
}
_MIN_SHARERS = 5
_NOUNS = {
    "arange": "positions",
    "cos": "cos",
    "sin": "sin",
    "mean": "mean",
    "var": "variance",
    "sum": "total",
    "zeros": "zeros",
    "ones": "ones",
}
_LAYERS = {
    "ConvTranspose": "upconv",
    "BatchNorm": "bn",
    "Dense": "linear",
    "ChannelAffine": "affine",
    "ScalarAffine": "affine",
}
_TENSORS = {"add": "offset", "sub": "offset", "mul": "scale", "truediv": "scale"}


def noun(node: fx.Node) -> str | None:
    """What a tensor is, if that is plain from the op that makes it or its dtype."""
    if notes(node).role:
        return str(notes(node).role)
    dtype, origin = info(node).dtype, node
    while has(origin, Trait.VIEW) and isinstance(inner := origin.args[0], fx.Node):
        if len(inner.users) > 1:
            break
        origin = inner
    found = _NOUNS.get(op_name(origin))
    if notes(origin).role in _NOUNS.values():
        found = notes(origin).role
    if dtype == torch.bool:
        return "condition" if info(node).rank == 0 else "mask"
    return found or ("indices" if dtype in (torch.int64, torch.int32) else None)


def name_outputs(program: Program) -> None:
    """Use an output's name for its variable, if it needs one and the name is a word."""
    ports = program.model.graph.outputs
    for node, port in zip(results(program.graph), ports, strict=True):
        if re.fullmatch(r"(?!out)[A-Za-z][a-z_]{2,29}", port.name):
            notes(node).role = identifier(port.name.lower())


def describe(node: fx.Node) -> str:
    """What sort of value this is, or where it comes from; empty if that is unclear."""
    known = info(node)
    if known.host:
        return str(notes(node).role or _host_name(node))
    if "sequence" in known.containers:
        return notes(node).role or "tensors"
    if known.containers:
        return "optional"
    if known.parts is not None:
        return "state"
    path = notes(node).maker or notes(node).path
    is_block = node.op != "get_attr" and not layer(node)
    return (is_block and after_module(path)) or ""


def is_shared(node: fx.Node) -> bool:
    """Whether many layers take this same value, as they do a time embedding."""
    takers = (user for user in node.users if not info(user).host)
    return len(list(islice(takers, _MIN_SHARERS))) == _MIN_SHARERS


def is_norm(node: fx.Node) -> bool:
    called = layer(node)
    return "Norm" in called.cls.__name__ if called else op_name(node).endswith("_norm")


def ends_block(node: fx.Node) -> bool:
    """Whether this is what modules usually end with: an activation or a sum."""
    return has(node, Trait.ACTIVATION) or op_name(node) == "add"


def is_float(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and bool(known.dtype and known.dtype.is_floating_point)


def is_activation(node: fx.Node) -> bool:
    return is_float(node) and not stored(node) and notes(node).name != "mask"


def after_module(path: Path) -> str | None:
    """`stage2` for what comes out of `stages[2]`."""
    word = next((atom for atom in reversed(path) if not atom.isdigit()), "")
    if len(word) <= 2 or word in ("model", "self"):
        return f"x{path[-1]}" if path and path[-1].isdigit() else None
    word = snake_case(word)
    return identifier(singular(word) + path[-1] if path[-1].isdigit() else word)


def layer_attribute(layer: Layer, call: fx.Node) -> str:
    """`conv`, `norm`; `query` for the projection that attention takes first."""
    node = call
    while len(node.users) == 1 and has(user := next(iter(node.users)), Trait.VIEW):
        node = user
    for user in node.users:
        if has(user, Trait.ATTENTION) and node in user.args[:3]:
            return ("query", "key", "value")[user.args.index(node)]
    kind = re.sub(r"^(Quantized|Integer|Dynamic|Packed)|\dd$", "", layer.cls.__name__)
    return _LAYERS.get(kind) or ("norm" if "Norm" in kind else kind.lower())


def tensor_attribute(data: Stored, user: fx.Node) -> str:
    if op_name(user).startswith(("quantization.", "packing.")):
        names = inspect.signature(user.target).parameters  # type: ignore[arg-type]
        for name, operand in zip(names, user.args, strict=False):
            if name != "x" and _holds(operand, data):
                return name
    if data.dtype == torch.bool:
        return "mask"
    if not data.dtype.is_floating_point:
        return "indices" if data.dtype in (torch.int64, torch.int32) else "weight"
    role = _TENSORS.get(op_name(user))
    if not data.learned:
        return role or "table"
    if op_name(user) == "linear" and _holds(user.args[1], data):
        # `in_proj_weight` goes with `in_proj_bias`, which exporters don't rename.
        bias = stored(user.args[-1])
        name = ((bias and original_path(bias)) or ("",))[-1]
        if name.endswith("_bias"):
            return f"{name.removesuffix('bias')}weight"
    is_bias = role == "offset" or (len(user.args) > 2 and _holds(user.args[-1], data))
    return "bias" if is_bias else role or "weight"


def _holds(operand: Any, data: Stored) -> bool:
    return isinstance(operand, fx.Node) and notes(operand).member is data


def _host_name(node: fx.Node) -> str:
    known = info(node)
    if known.shape != ():
        return "sizes"
    if known.value is None:
        return "flag" if known.dtype == torch.bool else "number"
    if isinstance(known.value, Sym) and (name := _declared_name(known.value)):
        return name
    if op_name(node) == "size" and isinstance(tensor := node.args[0], fx.Node):
        names, axis = _axis_names(info(tensor).shape or ()), node.args[1]
        return names[axis] if names and isinstance(axis, int) else "size"
    if node.op == "placeholder":
        return str(notes(node).name or "size")
    while len(node.all_input_nodes) == 1 and info(node.all_input_nodes[0]).host:
        node = node.all_input_nodes[0]
        if (
            len(node.all_input_nodes) != 1
            or op_name(node) == "size"
            or notes(node).role
        ):
            return describe(node)
    return "size"


def _axis_names(shape: Shape) -> tuple[str, ...]:
    """The channels are the axis whose size is fixed."""
    dynamic = [isinstance(dim, Sym) for dim in shape[1:]]
    if dynamic == [True, True, False]:
        return "batch", "height", "width", "channels"
    if dynamic == [True, True]:
        return "batch", "rows", "columns"
    if dynamic == [False, True]:
        return "batch", "channels", "length"
    if dynamic == [False, True, False]:
        return "batch", "heads", "length", "features"
    return _AXES.get(len(shape), ())


def _declared_name(dim: Sym) -> str | None:
    """What the model's inputs call a size, unless that is a made-up name."""
    members = dim.atom.broadcast_of if dim.atom else ()
    for candidate in (dim, *sorted(members, key=lambda member: member.ages)):
        name = candidate.name or ""
        if re.fullmatch(r"[A-Za-z][A-Za-z_ ]{1,23}", name):
            return identifier(snake_case(name))
    return None
