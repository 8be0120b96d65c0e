"""Finds `scaled_dot_product_attention` by walking outward from a softmax."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from onnx2fx.ir.dims import Dim, Shape
from onnx2fx.ir.nodes import op_name, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse import masking
from onnx2fx.passes.pattern import Pattern, close, either
from onnx2fx.passes.predicates import broadcasts_into, fill_of, is_float, meet
from onnx2fx.passes.simplify.views import axis_order, is_reshape, permuted

RULES = Rules()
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
class Scale:
    """`factor * head_size ** power`"""

    factor: float = 1.0
    power: float = 0.0

    def __mul__(self, other: "Scale") -> "Scale":
        return Scale(self.factor * other.factor, self.power + other.power)

    def __pow__(self, exponent: float) -> "Scale":
        return Scale(self.factor**exponent, self.power * exponent)


def _attended(
    scores: Pattern, axis: Pattern, wide: Pattern, dtype: Pattern, v: Pattern
) -> Any:
    plain = scores.softmax(axis)
    p = either(plain, scores.to(wide).softmax(axis).to(dtype))
    flags = plain.isnan()
    return either(p, plain.masked_fill(flags, 0), flags.where(0, plain)) @ v


@RULES.add(_attended, anchor="softmax")
def attention(scores: Tensor, axis: int, v: Tensor, root: Tensor) -> Tensor | None:
    if not scores.rank or axis not in (-1, scores.rank - 1) or not is_float(scores):
        return None
    if scores.dtype != v.info.dtype or (v.rank or 0) < 2:
        return None
    # Exporters zero the NaN of a fully masked row, as torch itself does.
    guarded = op_name(root.node.args[0]) in ("masked_fill", "where")
    for unmasked, masks in _unmasked(scores, ()):
        if unmasked.rank == scores.rank:
            result = _fused(unmasked, masks, v, guarded)
            if result is not None:
                return result
    return None


def _unmasked(
    x: Any, masks: tuple[Mask, ...]
) -> Iterator[tuple[Tensor, tuple[Mask, ...]]]:
    """Each way to read `x` as scores with masks on top, outermost first."""
    if not isinstance(x, Tensor) or not used_once(x) or len(masks) > _MAX_MASKS:
        return
    yield x, masks
    if args := inputs_of(x, "add"):
        for inner, mask in (args, args[::-1]):
            if isinstance(mask, Tensor):
                yield from _unmasked(inner, (*masks, _added(mask)))
    elif choice := _choice(x):
        yield from _unmasked(choice[0], (*masks, choice[1]))


def _choice(x: Tensor) -> tuple[Any, Mask] | None:
    """Splits a `where` or `masked_fill` into what it keeps, and a very low fill."""
    options: list[tuple[Any, ...]] = []
    if args := inputs_of(x, "masked_fill"):
        options = [(args[0], args[1], args[2], False)]
    elif args := inputs_of(x, "where"):
        options = [(args[1], args[0], args[2], True), (args[2], *args[:2], False)]
    for kept, flags, other, open_value in options:
        fill, shape = fill_of(other), other.shape if isinstance(other, Tensor) else ()
        if fill is not None and fill <= masking.CLOSED:
            beside = [y.shape for y in (kept, flags) if isinstance(y, Tensor)]
            if any(broadcasts_into(shape, target) for target in beside):
                return kept, Mask(flags, fill, open_value)
    return None


def _added(mask: Tensor) -> Mask:
    """`where(flags, 0, -inf)` is how exporters spell a boolean mask."""
    if choice := _choice(mask):
        kept, flags = choice
        whole = not isinstance(kept, Tensor) or kept.stored is not None
        whole = whole or flags.tensor.shape == mask.shape
        if fill_of(kept) == 0 and flags.fill == -math.inf and whole:
            return flags
    return Mask(mask)


def _fused(
    scores: Tensor, masks: tuple[Mask, ...], v: Tensor, guarded: bool
) -> Tensor | None:
    product = scores
    while (inner := _product_behind(product)) is not None:
        product = inner
    args = inputs_of(product, "matmul")
    if args is None or not used_once(product) or product.shape is None:
        return None
    q, keys = args
    if (q.rank or 0) < 2 or (keys.rank or 0) < 2 or not q.rank == keys.rank == v.rank:
        return None
    head = q.dim_at(-1)
    rest, outer = _unscaled(scores, head)
    (q, left), (keys, right) = _unscaled(q, head), _unscaled(keys, head)
    if rest.node is not product.node:
        return None
    # A mask that added keys would leave more of them than `v` has rows.
    keys_fit = meet(product.dim_at(-1), v.dim_at(-2))
    options = _mask_options(masks, product.shape, q.dtype, guarded, keys_fit)
    if options is None:
        return None
    k, inside = _untransposed(keys, head)
    scale = outer * left * right * inside
    if not _is_default(scale, head, q.dtype):
        size = scale.power and q.size(-1)
        if isinstance(size, Scalar):
            return None
        options["scale"] = float(f"{scale.factor * size**scale.power:.9g}")
    return call(F.scaled_dot_product_attention, q, k, v, **options)


def _product_behind(x: Tensor) -> Tensor | None:
    args = inputs_of(x, "mul", "truediv") if used_once(x) else None
    tensors = [a for a in args or () if isinstance(a, Tensor) and a.rank == x.rank]
    return next((a for a in tensors if a.shape == x.shape), None)


def _unscaled(x: Tensor, head: Dim) -> tuple[Tensor, Scale]:
    """`x` without its constant factors, and their product."""
    total = Scale()
    while used_once(x) and (args := inputs_of(x, "mul", "truediv")):
        exponent = 1 if op_name(x.node) == "mul" else -1
        for inner, other in (args, args[::-1]) if exponent == 1 else (args,):
            alike = isinstance(inner, Tensor) and inner.info == x.info
            if alike and (scale := _as_scale(other, head)):
                x, total = inner, total * scale**exponent
                break
        else:
            break
    return x, total


def _as_scale(x: Any, head: Dim, depth: int = 8) -> Scale | None:
    """A positive number, which may be computed from the size of a head."""
    if isinstance(x, Scalar) and x.info.value is not None:
        return Scale(power=1) if x.info.value == head else None
    if isinstance(x, list | tuple):
        return _as_scale(x[0], head, depth) if len(x) == 1 else None
    if isinstance(x, Tensor) and not is_float(x) and op_name(x.node) != "tensor":
        return None
    if (number := fill_of(x)) is not None:
        return Scale(number) if 1e-20 < number < 1e20 else None
    if not isinstance(x, Tensor | Scalar) or not depth or not op_name(x.node):
        return None
    scales = [_as_scale(arg, head, depth - 1) for arg in wrap(x.node.args)]
    match op_name(x.node), scales:
        case "tensor" | "to", [Scale() as a, *_]:
            return a
        case "sqrt" | "rsqrt" | "reciprocal" as name, [Scale() as a]:
            return a ** {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}[name]
        case "pow", [Scale() as a, _] if x.node.args[1] in (0.5, -0.5):
            return a ** float(wrap(x.node.args[1]))
        case "mul" | "truediv" as name, [Scale() as a, Scale() as b]:
            return a * (b if name == "mul" else b**-1)
    return None


def _is_default(scale: Scale, head: Dim, dtype: torch.dtype) -> bool:
    if isinstance(head, int):
        return close(scale.factor * head ** (scale.power + 0.5), 1, dtype)
    return scale.power == -0.5 and close(scale.factor, 1, dtype)


def _untransposed(keys: Tensor, head: Dim) -> tuple[Tensor, Scale]:
    if (order := axis_order(keys.node)) is None:
        return keys.transpose(-2, -1), Scale()
    k, scale = wrap(keys.node.args[0]), Scale()
    if used_once(keys):
        k, scale = _unscaled(k, head)
    with before(keys.node):
        return permuted(k, (*order[:-2], order[-1], order[-2])), scale


def _mask_options(
    masks: tuple[Mask, ...],
    shape: Shape,
    dtype: torch.dtype,
    guarded: bool,
    keys_fit: bool,
) -> dict[str, Any] | None:
    """The arguments that mask as `masks` do; None if none give the same result."""
    if not masks:
        return {}
    if len(masks) > 1:
        return _summed_masks(masks, shape, dtype, guarded)
    [mask] = masks
    x = mask.tensor
    if x.rank is None or x.rank > len(shape):
        return None
    per_matrix = broadcasts_into(x.shape and x.shape[:-2], shape[:-2])
    if per_matrix and masking.is_causal(x, mask.open_value, shape[-2:]):
        return {"is_causal": True}
    end = -1 if keys_fit else None
    if not broadcasts_into(x.shape and x.shape[:end], shape[:end]):
        return None
    if mask.fill is None and masking.is_blank(x):
        return {}
    has_keys = masking.leaves_rows_open(x, mask.open_value)
    if mask.fill is None:
        safe = guarded or has_keys or _is_finite([x], dtype)
        return {"attn_mask": _as_matrices(x)} if safe else None
    if has_keys or (guarded and mask.fill == -math.inf):
        flags = _as_matrices(x)
        return {"attn_mask": flags if mask.open_value else ~flags}
    if -math.inf < mask.fill <= _ABSORBING and dtype != torch.float16:
        flags = _as_matrices(x)
        closed = ~flags if mask.open_value else flags
        return {"attn_mask": closed.to(dtype) * mask.fill}
    return None


def _summed_masks(
    masks: tuple[Mask, ...], shape: Shape, dtype: torch.dtype, guarded: bool
) -> dict[str, Any] | None:
    terms = [mask.tensor for mask in reversed(masks)]
    if any(mask.fill is not None for mask in masks):
        return None
    if not all(broadcasts_into(term.shape, shape) for term in terms):
        return None
    if not guarded and not _is_finite(terms, dtype):
        return None
    # A middling number rounds a fully masked row, and the order of sums decides how.
    if any(_ABSORBING < masking.value_range(term, {})[0] < -1e3 for term in terms):
        return None
    return {"attn_mask": _as_matrices(reduce(operator.add, terms))}


def _is_finite(terms: list[Tensor], dtype: torch.dtype) -> bool:
    lowest = sum(masking.value_range(term, {})[0] for term in terms)
    return lowest >= torch.finfo(dtype).min * (1 + 1e-6)


def _as_matrices(mask: Tensor) -> Tensor:
    """The mask with the two axes that torch demands, and no needless `expand`."""
    while (args := inputs_of(mask, "expand")) and args[0].rank is not None:
        mask = args[0]
    missing = 2 - (mask.rank or 0)
    return mask[(None,) * missing] if missing > 0 else mask


def present_operands(graph: fx.Graph) -> None:
    """Name the operands of each attention call, and compute them in their order."""
    for node in list(graph.nodes):
        if not has(node, Trait.ATTENTION):
            continue
        operands: list[Any] = list(node.args[:3])
        for operand, name in zip(operands, "qkv", strict=True):
            if op_name(operand) and operands.count(operand) == 1:
                notes(operand).name = notes(operand).name or name
                for step in reversed(_projection(operand)):
                    node.prepend(step)
        mask: Any = node.kwargs.get("attn_mask")
        if op_name(mask):
            notes(mask).name = notes(mask).name or "mask"


def _projection(node: Any) -> list[fx.Node]:
    """The views that end in `node`, back to a Linear, as far as it alone needs them."""
    steps: list[fx.Node] = []
    while len(node.users) == 1 and (is_reshape(node) or axis_order(node)):
        steps.append(node)
        node = node.args[0]
    if len(node.users) == 1 and op_name(node) == "linear" and stored(node.args[1]):
        steps.append(node)
    return steps
