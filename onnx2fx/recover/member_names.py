"""Names a layer or a tensor for its role, where the file gives it no name.

A role goes by the steps around a member and never by its sizes, since blocks can share
a class only if their members have the same names.
"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.identifiers import snake_case
from onnx2fx.ir.nodes import all_graphs, info, layer, op_name, stored
from onnx2fx.ir.notes import Scope, notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.reader.stored import Stored
from onnx2fx.recover import roles
from onnx2fx.recover.anatomy import Anatomy, onward, streams, takers
from onnx2fx.recover.blocks.steps import (
    Kernel,
    activates,
    kernel_of,
    upsamples,
)
from onnx2fx.recover.paths import atom, innermost, original_path

_LAYERS = {
    "convtranspose": "upconv",
    "batchnorm": "bn",
    "dense": "linear",
    "channelaffine": "affine",
    "scalaraffine": "affine",
    "lstmcell": "cell",
    "grucell": "cell",
}
_TENSORS = {"add": "offset", "sub": "offset", "mul": "scale", "truediv": "scale"}
_FIXED = {Trait.CONVOLUTION: "kernel", Trait.FOURIER: "window"}
# Keras's `model/z_mean/MatMul`, and Paddle's `fc_mean_weights`.
_LABEL = re.compile(r"[^/]+/([A-Za-z_]{3,30})(?:_1)?/[^;]*|([a-z_]{3,30})_weights")
# What Keras calls a layer that was given no name.
_DEFAULT_LABEL = re.compile(
    r"dense|.*conv.*|.*normalization|.*attention|bidirectional|embedding|.*lstm|gru"
    r"|.*rnn|sequential|functional|model|time_distributed|p_re_lu|.*_bn"
)
_MAX_TABLE = 1 << 20  # numbers, to be read for the sake of a name


def layer_roles(graph: fx.Graph, unnamed: list[fx.Node]) -> dict[fx.Node, str]:
    """A name for each of these calls of layers. Equal names get numbers later."""
    found: dict[fx.Node, str] = {}
    wanted = set(unnamed)
    for each in all_graphs(graph):
        anatomy = Anatomy(n for n in each.nodes if n.op.startswith("call"))
        found.update(_side_roles(anatomy))
        found.update(_attention_roles(anatomy))
        modules = defaultdict[Scope, list[fx.Node]](list)
        for node in anatomy.main:
            if node not in found:
                modules[notes(node).scope].append(node)
        for scope, kernels in modules.items():
            found.update(_main_roles(kernels, anatomy.kernels))
            if not scope and each is graph:
                found.update(_outer_roles(kernels, anatomy))
        # The role of a module's only kernel is the module's, which may have several.
        counts = Counter(level for n in anatomy.kernels for level in notes(n).scope)
        for node in anatomy.kernels:
            if counts[innermost(notes(node).scope)] == 1 and found.get(node) != "qkv":
                found.pop(node, None)
    names = {}
    for node in unnamed:
        names[node] = found.get(node) or _plain_name(node)
        follows = (roles.is_norm(node) or activates(node)) and _kernel_before(node)
        if follows in wanted and follows in found and "conv" in roles.kind(follows):
            names[node] = f"{found[follows]}_{names[node]}"
    return names


def _plain_name(node: fx.Node) -> str:
    kind = re.sub(r"^(quantized|integer|dynamic|packed)", "", roles.kind(node))
    return _LAYERS.get(kind) or ("norm" if "norm" in kind else kind)


def _kernel_before(node: fx.Node) -> Any:
    """In the same module, with nothing but a norm in between."""
    before = next(iter(streams(node)), None)
    if before and activates(node) and roles.is_norm(before):
        before = next(iter(streams(before)), None)
    return before if before and notes(before).scope == notes(node).scope else None


def _side_roles(anatomy: Anatomy) -> Iterator[tuple[fx.Node, str]]:
    for chain in anatomy.gates:
        kernels = [node for node in chain if node in anatomy.kernels]
        yield from zip(kernels[::-1], ("excite", "squeeze"), strict=False)
    for chain in anatomy.shortcuts.values():
        yield from ((node, "shortcut") for node in chain if node in anatomy.kernels)
    for node, kind in anatomy.kernels.items():
        if kind is Kernel.POINTWISE and _is_lateral(node):
            yield node, "lateral"


def _is_lateral(node: fx.Node) -> bool:
    """Whether it takes a stage's result into a pyramid."""
    for _, user in onward(node):
        operands = streams(user)
        if operands[1:] and any(map(upsamples, operands)):
            return True
        if kernel_of(user) or operands[1:]:
            break
    return False


def _attention_roles(anatomy: Anatomy) -> Iterator[tuple[fx.Node, str]]:
    for node in (node for node in anatomy.steps if has(node, Trait.ATTENTION)):
        sources = [_projection(operand, anatomy) for operand in node.args[:3]]
        for source in filter(None, sources):
            letters = [c for c, s in zip("qkv", sources, strict=True) if s is source]
            whole = ("query", "key", "value")[sources.index(source)]
            yield source, "".join(letters) if letters[1:] else whole
        for _, user in onward(node):
            if user in anatomy.kernels:
                yield user, "output"
            if not has(user, Trait.VIEW):
                break


def _projection(node: Any, anatomy: Anatomy) -> fx.Node | None:
    """The kernel that `node` comes from, by way of views, scales and rotations."""
    while node in anatomy.depth and node not in anatomy.kernels and streams(node):
        if has(node, Trait.ATTENTION) or len(takers(node)) > 3:
            return None
        if roles.is_norm(node) and len(takers(node)) > 1:
            return None
        operands = streams(node)
        if len(operands) > 1 and op_name(node) == "add" and len(takers(node)) > 1:
            return None  # the residual stream
        node = max(operands, key=lambda each: anatomy.depth.get(each, 0))
    return node if anatomy.kernels.get(node) is Kernel.POINTWISE else None


def _main_roles(
    nodes: list[fx.Node], kinds: Mapping[fx.Node, Kernel]
) -> Iterator[tuple[fx.Node, str]]:
    """Of the kernels that lie directly in one module."""
    convolutions = [node for node in nodes if "conv" in roles.kind(node)]
    form = [kinds[node] for node in convolutions]
    if form.count(Kernel.DEPTHWISE) == 1:
        at = form.index(Kernel.DEPTHWISE)
        yield convolutions[at], "depthwise"
        before, after = form[:at], form[at + 1 :]
        if after == [Kernel.POINTWISE] and before in ([], after):
            yield convolutions[-1], "project"
            yield from ((node, "expand") for node in convolutions[:at])
        elif form == [Kernel.POINTWISE, Kernel.DEPTHWISE]:
            yield convolutions[0], "pointwise"
    linears = [node for node in nodes if _plain_name(node) == "linear"]
    if len(linears) == 3 and streams(linears[0]) == streams(linears[1]):
        gate, up = sorted(linears[:2], key=lambda n: not any(map(activates, n.users)))
        if any(op_name(user) == "mul" for user in up.users):
            yield from ((gate, "gate"), (up, "up"), (linears[2], "down"))
            return
    yield from ((node, "fc") for node in linears if linears[1:])
    tables = [node for node in nodes if kinds[node] is Kernel.LOOKUP]
    yield from ((node, _table_name(node)) for node in tables if tables[1:])


def _table_name(node: fx.Node) -> str:
    """`token_type_embedding`, for the table that `token_type_ids` index."""
    while streams(node) and not notes(node).name:
        node = streams(node)[0]
    name = notes(node).name or ("position" if op_name(node) == "arange" else "")
    word = re.sub(r"_?(ids?|indices)$", "", snake_case(name))
    word = "token" if word in ("", "input") and name else word
    return (
        f"{word}_embedding" if re.fullmatch(r"[a-z][a-z_]{2,30}", word) else "embedding"
    )


def _outer_roles(
    nodes: list[fx.Node], anatomy: Anatomy
) -> Iterator[tuple[fx.Node, str]]:
    """Of the kernels that lie in no module, and so need match no other's name."""
    last = [*anatomy.kernels][-1]
    ends_all = last in nodes and anatomy.depth[last] == len(anatomy.main) > 1
    alike = [node for node in anatomy.main if roles.kind(node) == roles.kind(last)]
    stands_out = len(alike) == 1 or len(nodes) < len(anatomy.main)
    if ends_all and stands_out and anatomy.kernels[last] is Kernel.POINTWISE:
        yield last, "head"
    for node in nodes:
        origin, called = notes(node).origin, layer(node)
        texts = [data.name for data in called.tensors.values()] if called else []
        for text in (origin.name if origin else "", *texts):
            match = _LABEL.fullmatch(text[:200])
            label = snake_case(match[1] or match[2]) if match else ""
            if label and not _DEFAULT_LABEL.fullmatch(label):
                yield node, atom(label)
                break


def tensor_role(data: Stored, user: fx.Node) -> str:
    if op_name(user).startswith(("quantization.", "packing.", "bnb.", "recurrent.")):
        names = inspect.signature(user.target).parameters  # type: ignore[arg-type]
        given = zip(names, user.args, strict=False)
        for slot, operand in (*given, *user.kwargs.items()):
            if slot != "x" and _holds(operand, data):
                return slot
    if data.dtype == torch.bool:
        return "mask"
    if not data.dtype.is_floating_point:
        return "indices" if data.dtype in (torch.int64, torch.int32) else "weight"
    if _goes_into_a_mask(data, user):
        return "position_bias" if data.learned else "mask"
    role = _TENSORS.get(op_name(user))
    wide = [dim for dim in data.shape if dim > 1]
    if not data.learned and (fixed := _fixed_role(data, user, wide)):
        return fixed
    shape = info(user).shape or ()
    is_sequence = len(shape) == 3 and shape[-1:] == data.shape[-1:]
    if is_sequence and len(wide) == 2 and role == "offset":
        return "position_embedding"
    if not data.learned:
        return role or "table"
    if is_sequence and len(wide) == 1 and has(user, Trait.EXPAND | Trait.JOIN):
        return "class_token"
    if op_name(user) == "linear" and _holds(user.args[1], data):
        # `in_proj_weight` goes with `in_proj_bias`, which exporters don't rename.
        bias = stored(user.args[-1])
        name = ((bias and original_path(bias)) or ("",))[-1]
        if name.endswith("_bias"):
            return f"{name.removesuffix('bias')}weight"
    is_bias = role == "offset" or (len(user.args) > 2 and _holds(user.args[-1], data))
    return "bias" if is_bias else role or "weight"


def _goes_into_a_mask(data: Stored, user: fx.Node) -> bool:
    """Whether it is an attention's mask, or a term of one."""
    term = None
    for step in ("repeat", "add"):
        if op_name(user) == step and len(user.users) == 1:
            term, user = user, next(iter(user.users))
    mask = user.kwargs.get("attn_mask")
    return mask is term if term else _holds(mask, data)


def _fixed_role(data: Stored, user: fx.Node, wide: list[int]) -> str | None:
    if name := next((name for t, name in _FIXED.items() if has(user, t)), None):
        return name
    role = _TENSORS.get(op_name(user))
    if len(wide) == 1 and role != "offset":
        later = takewhile(
            lambda node: not kernel_of(node), (u for _, u in onward(user))
        )
        if any(op_name(node) in ("cos", "sin") for node in later):
            return "inv_freq"
    if len(wide) == 1 and op_name(user) in ("sub", "truediv") and _is_near_input(user):
        return "mean" if role == "offset" else "std"
    if (
        role
        and len(wide) == 2
        and min(wide) in (2, 4)
        and (max(wide) >= 64 or wide[1] == 4)
    ):
        return "anchors"  # points or boxes
    if op_name(user) == "mul" and len(wide) == 1 and data.numel <= _MAX_TABLE:
        values = data.read().float().unique()
        if len(values) > 1 and values[0] >= 2 and not values.log2().frac().any():
            return "strides"
    return None


def _is_near_input(node: fx.Node) -> bool:
    """Whether no more than a few steps of arithmetic lie between it and an input."""
    for _ in range(5):
        if len(streams(node)) == 1 and not layer(node):
            [node] = streams(node)
    return node.op == "placeholder"


def _holds(operand: Any, data: Stored) -> bool:
    return isinstance(operand, fx.Node) and notes(operand).member is data
