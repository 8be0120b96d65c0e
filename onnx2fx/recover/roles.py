"""Names that say what a value is, for when the file gives none."""

import re
from collections.abc import Iterable
from itertools import islice

import torch
from torch import fx

from onnx2fx.ir.assignment import assigned
from onnx2fx.ir.identifiers import identifier, singular, snake_case
from onnx2fx.ir.nodes import info, layer, op_name, stored
from onnx2fx.ir.notes import Path, notes
from onnx2fx.ir.ops import Trait, has

_LAYER_NUMBER = re.compile(r"[._]\d+(?=[._]|$)")
_MIN_SHARERS = 5
_MASKS = ("mask", "cross_mask", "position_bias")
_NOUNS = {
    "arange": "positions",
    "cos": "cos",
    "sin": "sin",
    "mean": "mean",
    "var": "variance",
    "sum": "total",
    "zeros": "zeros",
    "ones": "ones",
    "nonzero": "kept",
    "suppression.non_max_suppression": "kept",
    "argsort": "order",
}
# For a value that is neither of the two streams, by the step that makes it.
_RESULTS = {
    r".*pool.*": "pooled",
    r"interpolate|upsample|resize\..*": "resized",
    r".*norm": "normed",
    r"cat": "joined",
    r"stack": "stacked",
    r"pad": "padded",
    r"(hard)?sigmoid": "gate",
    r"softmax": "weights",
    r"matmul|einsum": "product",
    r"sub": "difference",
    r"rsqrt": "scale",
    r"clamp": "clamped",
    r"roll": "shifted",
    r"index_put|scatter.*": "updated",
}


def noun(node: fx.Node) -> str | None:
    """What a tensor is, if that is plain from the op that makes it or its dtype."""
    if notes(node).role:
        return str(notes(node).role)
    dtype, origin = info(node).dtype, node
    while has(origin, Trait.VIEW) and isinstance(inner := origin.args[0], fx.Node):
        if len(inner.users) > 1:
            break
        origin = inner
    inherited = notes(origin).role if info(origin).is_tensor else None
    found = inherited or _NOUNS.get(op_name(origin))
    if found == "mean" and all(user.op == "call_module" for user in node.users):
        found = None  # pooling, after which it is still the stream
    if found in ("zeros", "ones") and any(u.target is assigned for u in node.users):
        found = None  # it is about to be filled
    if dtype == torch.bool:
        return "condition" if info(node).rank == 0 else "mask"
    if found or dtype not in (torch.int64, torch.int32):
        return found
    return "index" if info(node).rank == 0 else "indices"


def shared_name(names: Iterable[str | None]) -> str | None:
    """One name for all calls, of which each may have its own `past.0.key`."""
    found = set(names)
    if len(found) > 1:
        found = {name and _LAYER_NUMBER.sub("", name) for name in found}
    return found.pop() if len(found) == 1 else None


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


def purpose(node: fx.Node) -> str | None:
    """What a tensor is kept for, if later steps only add it back or join it."""
    users = sorted(user for user in node.users if not info(user).host)
    if len(users) < 2 or has(users[0], Trait.ARITHMETIC):
        return None
    if has(users[-1], Trait.JOIN):
        return "skip"
    return "residual" if op_name(users[-1]) == "add" else None


def whole(node: fx.Node) -> str | None:
    """The name of the input that this is a piece of."""
    split = node.all_input_nodes[0] if op_name(node) == "getitem" else node
    source = split.all_input_nodes[0] if has(split, Trait.SPLIT) else node
    return notes(source).name if source.op == "placeholder" else None


def provenance(node: fx.Node) -> str | None:
    """`pooled` or `conv2_out`, after the last step that was more than a view."""
    while has(node, Trait.VIEW) and isinstance(inner := node.args[0], fx.Node):
        if name := notes(inner).name or notes(inner).role:
            index = node.args[1] if has(node, Trait.INDEX) else None
            is_item = type(index) is int and index >= 0
            return f"{identifier(name)}_{index}" if is_item else None
        if len(inner.users) > 1 and not info(inner).parts:
            return "part" if has(node, Trait.INDEX) else None
        node = inner
    if has(node, Trait.ACTIVATION) and "sigmoid" not in op_name(node):
        node = node.all_input_nodes[0]
    found = (word for key, word in _RESULTS.items() if re.fullmatch(key, kind(node)))
    name = after_module(notes(node).path) if node.op == "call_module" else None
    return next(found, None) or (f"{name}_out" if name and layer(node) else name)


def kind(node: fx.Node) -> str:
    """One word for a layer and for its function: `conv` for `nn.Conv2d`."""
    called = layer(node)
    return re.sub(r"\dd$", "", called.cls.__name__.lower() if called else op_name(node))


def is_spatial(node: fx.Node) -> bool:
    """Whether it takes channels first, and then the axes of an image or a signal."""
    return bool(re.search(r"conv|pool|interpolate|upsample", kind(node)))


def is_recurrent(node: fx.Node) -> bool:
    called = layer(node)
    return bool(called and "input_size" in called.arguments)


def is_shared(node: fx.Node) -> bool:
    """Whether many layers take this same value, as they do a time embedding."""
    takers = (user for user in node.users if not info(user).host)
    return len(list(islice(takers, _MIN_SHARERS))) == _MIN_SHARERS


def is_norm(node: fx.Node) -> bool:
    called = layer(node)
    name = called.cls.__name__ if called else op_name(node)
    return "Norm" in name or "Affine" in name or name.endswith("_norm")


def ends_block(node: fx.Node) -> bool:
    """Whether this is what modules usually end with: an activation or a sum."""
    return has(node, Trait.ACTIVATION) or op_name(node) == "add"


def is_float(node: fx.Node) -> bool:
    known = info(node)
    return known.is_tensor and bool(known.dtype and known.dtype.is_floating_point)


def is_activation(node: fx.Node) -> bool:
    return is_float(node) and not stored(node) and notes(node).name not in _MASKS


def after_module(path: Path) -> str | None:
    """`stage2` for what comes out of `stages[2]`."""
    word = next((atom for atom in reversed(path) if not atom.isdigit()), "")
    if len(word) <= 2 or word in ("model", "self"):
        return f"x{path[-1]}" if path and path[-1].isdigit() else None
    word = "_".join(snake_case(word).split("_")[-2:])
    return identifier(singular(word) + path[-1] if path[-1].isdigit() else word)


def _host_name(node: fx.Node) -> str:
    known = info(node)
    if known.shape != ():
        return "sizes"
    if known.value is None:
        return "flag" if known.dtype == torch.bool else "number"
    return notes(node).name or "size"
