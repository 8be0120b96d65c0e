"""Turns what a model does to its scores before the softmax into an `attn_mask`."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from onnx2fx.ir.dims import Shape
from onnx2fx.ir.nodes import op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import inputs_of, used_once
from onnx2fx.passes.fuse import masking
from onnx2fx.passes.predicates import broadcasts_into, fill_of

_MAX_MASKS = 3
# Added to a float32 score, this leaves no trace of it, as if it were assigned.
_ABSORBING = -1e30


@dataclass(frozen=True)
class Mask:
    """A tensor that is added to the scores, or flags that choose `fill` for them."""

    tensor: Tensor
    fill: float | None = None
    open_value: bool = True  # the flag of a score that is kept


@dataclass(frozen=True)
class Masking:
    options: dict[str, Any] = field(default_factory=dict)  # of the attention call
    # Whether the model gives NaN for a row without keys, and may have such a row.
    may_be_nan: bool = False


def unmasked(
    x: Any, masks: tuple[Mask, ...]
) -> Iterator[tuple[Tensor, tuple[Mask, ...]]]:
    """Each way to read `x` as scores with masks on top, outermost first."""
    if not isinstance(x, Tensor) or not used_once(x) or len(masks) > _MAX_MASKS:
        return
    yield x, masks
    if choice := _choice(x):
        yield from unmasked(choice[0], (*masks, choice[1]))
    if args := inputs_of(x, "add"):
        for inner, mask in (args, args[::-1]):
            if isinstance(mask, Tensor):
                yield from unmasked(inner, (*masks, _added(mask)))


def _choice(x: Tensor) -> tuple[Any, Mask] | None:
    """Splits a choice into what it keeps, and a very low fill."""
    low = (c for c in _choices(x) if (c[1].fill or 0) <= masking.CLOSED)
    return next(low, None)


def _choices(x: Tensor) -> Iterator[tuple[Any, Mask]]:
    """Each way to read `x` as flags that choose between a value and a number."""
    options: list[tuple[Any, ...]] = []
    if args := inputs_of(x, "masked_fill"):
        options = [(args[0], args[1], args[2], False)]
    elif args := inputs_of(x, "where"):
        options = [(args[1], args[0], args[2], True), (args[2], *args[:2], False)]
    elif chosen := _flagged(x):
        options = [(*chosen, 0, True)]
    elif args := inputs_of(x, "add"):  # as tf2onnx writes a choice
        a, b = map(_flagged, args)
        if a and b and (_negates(a[1], b[1]) or _negates(b[1], a[1])):
            options = [(*a, b[0], True), (*b, a[0], True)]
    for kept, flags, other, open_value in options:
        fill, shape = fill_of(other), other.shape if isinstance(other, Tensor) else ()
        beside = [y.shape for y in (kept, flags) if isinstance(y, Tensor)]
        if fill is not None and any(broadcasts_into(shape, y) for y in beside):
            yield kept, Mask(flags, fill, open_value)


def _flagged(x: Any) -> tuple[Any, Tensor] | None:
    """A value and flags, if `x` is their product."""
    args = inputs_of(x, "mul") or ()
    for value, factor in zip(args, args[::-1], strict=True):
        cast = inputs_of(factor, "to")
        if cast and cast[0].info.dtype == torch.bool:
            return value, cast[0]
    return None


def _negates(a: Tensor, b: Tensor) -> bool:
    return op_name(a.node) == "invert" and a.node.args[0] is b.node


def _added(mask: Tensor) -> Mask:
    """`where(flags, 0, -inf)` is how exporters spell a boolean mask."""
    cast = inputs_of(mask, "to")
    if choice := _choice(cast[0] if cast else mask):
        kept, flags = choice
        whole = not isinstance(kept, Tensor) or kept.stored is not None
        whole = whole or flags.tensor.shape == mask.shape
        if fill_of(kept) == 0 and flags.fill == -math.inf and whole:
            return flags
    return Mask(mask)


def zeroed(x: Tensor) -> tuple[Tensor, Mask] | None:
    """Splits `x` into what it keeps, and the flags by which it makes the rest zero."""
    return next((choice for choice in _choices(x) if choice[1].fill == 0), None)


def masking_for(
    masks: tuple[Mask, ...],
    shape: Shape,
    dtype: torch.dtype,
    guarded: bool,
    keys_fit: bool,
) -> Masking | None:
    """The arguments that mask as `masks` do; None if none give the same result.

    `guarded` says that the model gives zeros for a row that is all minus infinity.
    """
    if not masks:
        return Masking()
    if len(masks) > 1:
        return _combined(masks, shape, dtype, guarded)
    [mask] = masks
    x = mask.tensor
    if x.rank is None or x.rank > len(shape):
        return None
    per_matrix = broadcasts_into(x.shape and x.shape[:-2], shape[:-2])
    if per_matrix and masking.is_causal(x, mask.open_value, shape[-2:]):
        return Masking({"is_causal": True})
    end = -1 if keys_fit else None
    if not broadcasts_into(x.shape and x.shape[:end], shape[:end]):
        return None
    if mask.fill is None and masking.is_blank(x):
        return Masking()
    has_keys = masking.leaves_rows_open(x, mask.open_value)
    if mask.fill is None:
        safe = guarded or has_keys or _is_finite([x], dtype)
        return Masking({"attn_mask": _as_matrices(x)}, not safe)
    if has_keys or mask.fill == -math.inf:
        flags = _as_matrices(x)
        kept = flags if mask.open_value else ~flags
        return Masking({"attn_mask": kept}, not (has_keys or guarded))
    if _absorbs(mask.fill, dtype):
        flags = _as_matrices(x)
        closed = ~flags if mask.open_value else flags
        return Masking({"attn_mask": closed.to(dtype) * mask.fill})
    return None


def _absorbs(fill: float, dtype: torch.dtype) -> bool:
    return fill == -math.inf or (fill <= _ABSORBING and dtype != torch.float16)


def _combined(
    masks: tuple[Mask, ...], shape: Shape, dtype: torch.dtype, guarded: bool
) -> Masking | None:
    """Several terms, such as a bias and a mask. The last step may be a choice."""
    fill = masks[0].fill
    added = masks if fill is None else masks[1:]
    terms = [mask.tensor for mask in reversed(added)]
    if any(mask.fill is not None for mask in added):
        return None
    if not all(broadcasts_into(mask.tensor.shape, shape) for mask in masks):
        return None
    # A middling number rounds a fully masked row, and the order of sums decides how.
    lows = [masking.value_range(term, {})[0] for term in terms]
    if len(terms) > 1 and any(_ABSORBING < low < -1e3 for low in lows):
        return None
    if fill is not None and not _absorbs(fill, dtype):
        return None
    total = reduce(operator.add, terms)
    if fill is not None:
        flags = masks[0].tensor
        if op_name(total.node) and not notes(total.node).name:
            total.named("bias")
        sides = (total, fill) if masks[0].open_value else (fill, total)
        total = call(torch.where, flags, *sides)
    safe = guarded or (fill != -math.inf and _is_finite(terms, dtype))
    return Masking({"attn_mask": _as_matrices(total)}, not safe)


def _is_finite(terms: list[Tensor], dtype: torch.dtype) -> bool:
    lowest = sum(masking.value_range(term, {})[0] for term in terms)
    return lowest >= torch.finfo(dtype).min * (1 + 1e-6)


def _as_matrices(mask: Tensor) -> Tensor:
    """The mask with the two axes that torch demands, and no needless `expand`."""
    while (args := inputs_of(mask, "expand")) and args[0].rank is not None:
        mask = args[0]
    missing = 2 - (mask.rank or 0)
    return mask[(None,) * missing] if missing > 0 else mask
