"""Attention masks, as a person would build them from positions and padding."""

import math
import operator
from functools import reduce
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.builder import active
from onnx2fx.ir.dims import Dim, Sym, all_meet
from onnx2fx.ir.keys import ALL
from onnx2fx.ir.nodes import DEVICE, info, op_name
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar, lowest, read_size, value_of
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, equate, inputs_of, substitute, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import Call, Pattern, either
from onnx2fx.passes.predicates import (
    broadcasts_into,
    compared_positions,
    counting_axis,
    fill_of,
    is_float,
    meet,
    unbroadcast,
)
from onnx2fx.passes.simplify.indexing import full_key, indexed
from onnx2fx.passes.simplify.ranges import as_size
from onnx2fx.passes.simplify.views import is_reshape

RULES = Rules()
# For when the attention calls are fused.
LATER = Rules()
LOW = -1e4  # the highest number that exporters mask with
_MAX_DEPTH = 3


@RULES.add(lambda x, key: x[key])
def cut_to_own_length(x: Tensor, root: Tensor) -> Tensor | None:
    """Each layer cuts the mask to its keys, whose number the inputs declare equal.

    Should they differ after all, the call that takes the mask raises.
    """
    length = _cut_length(root.node)
    if length is None or not meet(x.dim_at(-1), length):
        return None
    if not _is_demanded(root.node, length):
        return None
    equate(root.node.graph, root.dim_at(-1), x.dim_at(-1), None)
    return x


@LATER.add(lambda x, key: x[key])
def cut_once(x: Tensor, root: Tensor) -> Tensor | None:
    """A mask that may be longer than the keys is cut for all layers at once."""
    length = _cut_length(root.node)
    if not isinstance(length, Sym) or not _is_demanded(root.node, length):
        return None
    cuts = [
        user
        for user in x.node.users
        if meet(_cut_length(user), length) and _is_demanded(user, length)
    ]
    if len(cuts) < 2 or root.node is not min(cuts):
        return None
    with before(root.node, x.node):
        if (stop := _from_inputs(length)) is None:
            return None
        result = x[..., :stop]
    for other in cuts:
        if other is not root.node:
            substitute(other, result.node)
    return result


def _cut_length(node: fx.Node) -> Dim | None:
    """The size `n`, if `node` is `x[..., :n]`."""
    *others, last = full_key(node) or [None]
    if not isinstance(last, slice) or any(item != ALL for item in others):
        return None
    return value_of(last.stop) if last.start is None and last.step is None else None


def _is_demanded(mask: fx.Node, length: Dim, depth: int = 0) -> bool:
    """Whether a call lines the last axis of `mask` up with one of this length."""
    for user in mask.users:
        if has(user, Trait.ATTENTION) and user.kwargs.get("attn_mask") is mask:
            if meet(wrap(user.args[1]).dim_at(-2), length):
                return True
        elif has(user, Trait.BROADCASTS | Trait.CAST):
            shapes = [info(n).shape for n in user.all_input_nodes if n is not mask]
            if any(shape and meet(shape[-1], length) for shape in shapes):
                return True
            alone = not any(shapes) and depth < _MAX_DEPTH
            if alone and _is_demanded(user, length, depth + 1):
                return True
    return False


def _from_inputs(length: Sym) -> Any:
    """A sum of sizes, which needs no tensor that a layer makes."""
    terms = []
    for atoms, coefficient in length.terms:
        found = active().origin(Sym.of(atoms[0])) if len(atoms) == 1 else None
        if atoms and (found is None or found[0].op != "placeholder"):
            return None
        size = read_size(Sym.of(atoms[0]), *found) if found else 1
        terms.append(coefficient * size)
    return reduce(operator.add, terms)


@RULES.add(lambda x, rows: x.reshape((rows, -1)))
def own_rows(x: Tensor, rows: Scalar, root: Tensor) -> Tensor | None:
    """A padding mask is given the batch size of the tokens, which it declares too."""
    if x.rank != 2 or x.node.op != "placeholder" or not root.shape:
        return None
    if not meet(x.dim_at(0), value_of(rows)):
        return None
    equate(root.node.graph, root.dim_at(1), x.dim_at(1), None)
    return x


@LATER.add(
    lambda x, flat, rows, width, columns, sizes: x.reshape(flat)[
        rows * width + columns
    ].reshape(sizes)
)
def flattened_padding(
    x: Tensor, flat: Any, rows: Tensor, width: Any, columns: Tensor, root: Tensor
) -> Tensor | None:
    """`x[rows, columns]`, as the TorchScript exporter writes it."""
    if flat not in ((-1,), (-1, 1)) or x.rank != 2 or as_size(width) != x.dim_at(1):
        return None
    return padding(x, rows, columns, root)


@LATER.add(lambda x, rows, columns: x[rows, columns])
def padding(x: Tensor, rows: Tensor, columns: Tensor, root: Tensor) -> Tensor | None:
    """Each sample's flags for as many keys as there are. With too few, ONNX fails."""
    if x.rank != 2 or x.info.dtype != torch.bool or not root.shape:
        return None
    if counting_axis(rows) != -len(root.shape) or counting_axis(columns) != -1:
        return None
    new = len(root.shape) - 2
    if root.shape != (rows.dim_at(0), *[1] * new, columns.dim_at(-1)):
        return None
    if not meet(x.dim_at(0), rows.dim_at(0)):
        return None
    source = (inputs_of(x, "to") or [x])[0]
    key = [ALL, *[None] * new, slice(None, columns.size(-1))]
    return indexed(source, key).to(torch.bool)


@RULES.add(lambda count, start: count + start)
def later_positions(count: Tensor, start: Scalar) -> Tensor | None:
    """`torch.arange(n) + past`."""
    if op_name(count.node) != "arange" or counting_axis(count) is None:
        return None
    if len(count.node.users) > 1 or value_of(start) is None or lowest(start) < 0:
        return None
    length = wrap(count.node.args[0])
    return call(torch.arange, start, start + length, device=DEVICE).like(count)


@RULES.add(lambda filled, flags, dtype: filled * flags.to(dtype))
def filled_where(filled: Tensor, flags: Tensor, root: Tensor) -> Tensor | None:
    """A matrix of the lowest number, times the flags of the keys to hide."""
    if op_name(filled.node) == "triu":
        # The flags leave nothing outside the triangle anyway.
        above = filled.node.args[1:] == (1,) and compared_positions(flags, "gt")
        if not above or not all_meet(filled.shape, (flags.shape or ())[-2:]):
            return None
        filled = wrap(filled.node.args[0])
    if (fill := _low_fill(filled)) is None or flags.info.dtype != torch.bool:
        return None
    return _hiding(flags, fill) if broadcasts_into(root.shape, flags.shape) else None


@RULES.add(
    lambda filled, keys, sizes: filled.masked_fill(
        Call("lt", (keys, (keys + 1).reshape(sizes))), 0.0
    )
)
def opened_triangle(filled: Tensor, keys: Tensor, root: Tensor) -> Tensor | None:
    """A square of the lowest number, which is cleared up to its diagonal."""
    fill, flags = _low_fill(filled), Tensor(root.node.all_input_nodes[1])
    if fill is None or keys.rank != 1 or counting_axis(keys) is None:
        return None
    square = (keys.dim_at(0),) * 2
    if filled.shape != square or flags.shape != square:
        return None
    return _hiding(keys > keys[:, None], fill)


@RULES.add(lambda cached, new, dim: Call("cat", ((cached, new), dim)))
def after_cached_keys(cached: Tensor, new: Tensor, dim: int) -> Tensor | None:
    """Zeros for the keys of the cache, beside a causal square."""
    later, fill, other = inputs_of(new, "where") or (None,) * 3
    if other != 0 or not isinstance(fill, float) or not compared_positions(later, "gt"):
        return None
    keys, queries = wrap(later.node.args)
    if op_name(cached.node) != "zeros" or new.rank != 2 or dim not in (1, -1):
        return None
    if counting_axis(queries) is None or new.info.dtype != torch.float32:
        return None
    past = cached.size(1)
    total = past + keys.size(-1)
    stop = past + queries.size(-2)
    rows = call(torch.arange, past, stop, device=DEVICE)
    rows.typed(torch.int64, [queries.dim_at(-2)])
    columns = call(torch.arange, total, device=DEVICE).typed(torch.int64, [total])
    return _hiding(columns > rows[:, None], fill)


@RULES.add(
    lambda x, flags, fill: either(x.masked_fill(flags, fill), flags.where(fill, x))
)
def hides_more(x: Tensor, flags: Tensor, fill: float, root: Tensor) -> Tensor | None:
    """Two masks of one number, of which the second may be made flags again."""
    choice = inputs_of(unbroadcast(x), "where")
    if not choice or choice[1:] != (fill, 0) or root.info.dtype != torch.float32:
        return None
    if cast := inputs_of(flags, "to"):
        match inputs_of(unbroadcast(cast[0]), "where"):
            case [Tensor() as hidden, float(number), 0] if number <= LOW:
                flags = hidden
    elif op_name(flags.node) == "eq":
        return None  # see `with_padding`
    hidden = choice[0] | flags
    return _hiding(hidden, fill) if broadcasts_into(root.shape, hidden.shape) else None


def _low_fill(x: Tensor) -> float | None:
    """The number that a float32 `torch.full` masks with."""
    is_full = op_name(x.node) == "full" and x.info.dtype == torch.float32
    fill = fill_of(x) if is_full else None
    return fill if fill is not None and -math.inf < fill <= LOW else None


def _hiding(flags: Tensor, fill: float) -> Tensor:
    return call(torch.where, flags, fill, 0.0).typed(torch.float32)


def _inverted(x: Pattern, dtype: Pattern, fill: Pattern) -> Any:
    hidden = 1 - x.to(dtype)
    return hidden.masked_fill(hidden.to(torch.bool), fill)


@RULES.add(_inverted)
def inverted_padding(x: Tensor, fill: float, root: Tensor) -> Tensor | None:
    """One minus the padding, with a low number wherever that isn't 0."""
    if x.info.dtype != torch.int64 or root.info.dtype != torch.float32 or fill > LOW:
        return None
    source, *sizes = inputs_of(x, "expand") or [x]
    mask = _hiding(call(operator.ne, source, 1), fill)
    return mask.expand(*wrap(x.node.args[1:])) if sizes else mask


def _padded(x: Pattern, same: Pattern, kept: Pattern, fill: Pattern) -> Pattern:
    hidden = Call("eq", (same + kept, 0))
    return either(x.masked_fill(hidden, fill), hidden.where(fill, x))


@RULES.add(_padded)
def with_padding(
    x: Tensor, same: Tensor, kept: Tensor, fill: float, root: Tensor
) -> Tensor | None:
    """A mask plus the padding is 0 only if both are, or where it hides anyway."""
    mask = unbroadcast(x)
    choice = inputs_of(mask, "where")
    if mask.node is not unbroadcast(same).node or not choice or not root.shape:
        return None
    if choice[1:] != (fill, 0) or root.info.dtype != torch.float32:
        return None
    if fill_of(_before_any_views(kept)) == 1:
        return x if broadcasts_into(root.shape, x.shape) else None
    cast = inputs_of(kept, "to")
    flags = cast[0] if cast and not is_float(cast[0]) else kept
    hidden = choice[0] | call(operator.eq, flags, 0)
    if not broadcasts_into(root.shape, hidden.shape):
        return None
    return _hiding(hidden, fill)


def _before_any_views(x: Tensor) -> Tensor:
    while is_reshape(x.node) or op_name(x.node) == "expand":
        x = wrap(x.node.args[0])
    return x
