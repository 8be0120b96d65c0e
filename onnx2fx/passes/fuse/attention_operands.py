"""Tidies what `scaled_dot_product_attention` is given."""

import math
from typing import Any

import torch.nn.functional as F
from torch import fx

from onnx2fx.ir.dims import Sym
from onnx2fx.ir.nodes import info, op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has, names_with
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse import masking
from onnx2fx.passes.pattern import AnyCall
from onnx2fx.passes.predicates import (
    broadcasts_into,
    compared_positions,
    fill_of,
    is_float,
    unbroadcast,
)
from onnx2fx.passes.simplify.views import axis_order, is_reshape

RULES = Rules()
_ATTENTION = AnyCall(names_with(Trait.ATTENTION))
_MASKING = ("add", "masked_fill")


@RULES.add(lambda: _ATTENTION)
def shared_heads(root: Tensor) -> Tensor | None:
    """Keys and values that are repeated for a group of query heads."""
    q, *others = wrap(root.node.args)
    if len(others) != 2 or q.rank != 4 or not isinstance(q.dim_at(1), int):
        return None
    for x in others:
        if op_name(x.node) != "repeat_interleave" or x.rank != 4:
            return None
        along_heads = x.node.kwargs == {"dim": 1} and type(x.node.args[1]) is int
        if not along_heads or x.dim_at(1) != q.dim_at(1):
            return None
    k, v = (wrap(x.node.args[0]) for x in others)
    alike = k.dim_at(1) == v.dim_at(1)
    return _again(root, (q, k, v), enable_gqa=True) if alike else None


@RULES.add(lambda: _ATTENTION)
def plain_mask(root: Tensor) -> Tensor | None:
    """The call broadcasts its mask itself, and needs no mask to be causal."""
    mask = wrap(root.node.kwargs.get("attn_mask"))
    if not isinstance(mask, Tensor) or root.node.kwargs.get("is_causal"):
        return None
    operands = wrap(root.node.args)
    plain = unbroadcast(_without_zeros(mask))
    if (plain.rank or 0) < 2 or any((x.rank or 0) < 2 for x in operands):
        return None
    sizes = tuple(x.dim_at(-2) for x in operands[:2])
    if plain.rank == 2 and masking.is_causal(plain, True, sizes):
        return _again(root, operands, attn_mask=None, is_causal=True)
    for rewrite in (_as_flags, _as_bias):
        if (better := rewrite(plain)) is not None:
            return _again(root, operands, attn_mask=better)
    return None if plain.node is mask.node else _again(root, operands, attn_mask=plain)


def _without_zeros(mask: Tensor) -> Tensor:
    terms = inputs_of(mask, "add") or ()
    pairs = zip(terms, terms[::-1], strict=True)
    kept = (a for a, b in pairs if isinstance(a, Tensor) and fill_of(b) == 0)
    return next((x for x in kept if x.info.dtype == mask.info.dtype), mask)


def _as_flags(mask: Tensor) -> Tensor | None:
    source = (inputs_of(mask, "to") or [mask])[0] if is_float(mask) else mask
    match inputs_of(source, "where"):
        case [Tensor() as kept, 0, float(fill)] if fill == -math.inf:
            return kept
    if (later := _later_keys(source)) is None:
        return None
    keys, queries = wrap(later.node.args)
    with before(later.node):
        earlier: Tensor = keys <= queries
    return earlier


def _as_bias(mask: Tensor) -> Tensor | None:
    """A position bias, plus a causal mask."""
    terms = inputs_of(mask, "add") or ()
    for bias, other in zip(terms, terms[::-1], strict=True):
        if not isinstance(bias, Tensor) or not isinstance(other, Tensor):
            continue
        later = _later_keys(unbroadcast(other))
        fits = later is not None and broadcasts_into(later.shape, bias.shape)
        if fits and masking.value_range(bias, {}) == (-1, 1):
            with before(mask.node):
                return bias.masked_fill(later, -math.inf)
    return None


def _later_keys(mask: Tensor) -> Tensor | None:
    """The flags of a causal mask. Each query has a key, so the rest get no weight."""
    match inputs_of(mask, "where"):
        case [Tensor() as later, float(fill), 0] if fill <= masking.CLOSED:
            return later if compared_positions(later, "gt") else None
    return None


def _again(root: Tensor, operands: tuple[Tensor, ...], **changes: Any) -> Tensor:
    options = wrap(dict(root.node.kwargs)) | changes
    options = {key: value for key, value in options.items() if value is not None}
    return call(F.scaled_dot_product_attention, *operands, **options)


def present_operands(graph: fx.Graph) -> None:
    """Name the operands of each attention call, and compute them in their order."""
    for node in list(graph.nodes):
        if not has(node, Trait.ATTENTION):
            continue
        operands: list[Any] = list(node.args[:3])
        named = {
            name: stages(operand)
            for operand, name in zip(operands, "qkv", strict=True)
            if op_name(operand) and operands.count(operand) == 1
        }
        for name, versions in named.items():
            for version in versions:
                notes(version).name = notes(version).name or name
        steps = [n for each in named.values() for n in _projection(each[0])[::-1]]
        later = (n for each in named.values() for n in each[1:])
        steps += sorted(later, key=lambda n: has(n, Trait.JOIN))
        _gather(steps, node)
        mask: Any = node.kwargs.get("attn_mask")
        if op_name(mask):
            notes(mask).name = notes(mask).name or _mask_name(node, mask)


def _mask_name(call: fx.Node, mask: fx.Node) -> str:
    source = mask
    while has(source, Trait.VIEW) or op_name(source) in _MASKING:
        source = source.all_input_nodes[0]
    if has(source, Trait.LOOKUP) and is_float(Tensor(mask)):
        return "position_bias"
    return "cross_mask" if is_cross_attention(call) else "mask"


def is_cross_attention(call: fx.Node) -> bool:
    """Whether the inputs declare different lengths for its queries and its keys."""
    operands = wrap(call.args[:2]) if has(call, Trait.ATTENTION) else ()
    sizes = (x.dim_at(-2) for x in operands if (x.rank or 0) > 1)
    return len({size.name for size in sizes if isinstance(size, Sym)} - {None}) == 2


def stages(node: fx.Node) -> list[fx.Node]:
    """The heads as they are projected, rotated, and then appended to a cache."""
    found = [node]
    parts: Any = node.args[0] if op_name(node) == "cat" else None
    if isinstance(parts, tuple | list) and len(parts) == 2 and _is_input(parts[0]):
        found += [parts[1]] * bool(op_name(parts[1]))
    if has(found[-1], Trait.ROTATION):
        found += filter(op_name, found[-1].all_input_nodes[:1])
    return found[::-1]


def _is_input(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if has(node, Trait.CAST) else node
    return source.op == "placeholder"


def _projection(node: Any) -> list[fx.Node]:
    """The views that end in `node`, back to a Linear, as far as it alone needs them."""
    steps: list[fx.Node] = []
    while is_reshape(node) or axis_order(node):
        if steps and not _has_one_taker(node):
            break
        steps.append(node)
        node = node.args[0]
    if _has_one_taker(node) and op_name(node) == "linear" and stored(node.args[1]):
        steps.append(node)
    return steps


def _has_one_taker(node: fx.Node) -> bool:
    return sum(not info(user).host for user in node.users) == 1


def _gather(steps: list[fx.Node], call: fx.Node) -> None:
    """Put in this order, just before `call`, the steps that nothing needs earlier."""
    movable: set[fx.Node] = set()
    for step in reversed(steps):
        if all(user in movable or not user < call for user in step.users):
            movable.add(step)
    for step in dict.fromkeys(filter(movable.__contains__, steps)):
        call.prepend(step)
