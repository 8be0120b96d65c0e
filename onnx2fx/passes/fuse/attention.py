"""Finds `scaled_dot_product_attention` by walking outward from a softmax."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.nn.functional as F

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.dims import Shape, Sym
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.scalars import read_size
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, inputs_of, used_once, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.fuse.products import Labelled, Labels, Product, product_of
from onnx2fx.passes.fuse.score_masks import Mask, Masking, masking_for, unmasked, zeroed
from onnx2fx.passes.fuse.score_scales import Scale, is_default, unscaled, unscaled_views
from onnx2fx.passes.pattern import AnyCall
from onnx2fx.passes.predicates import is_float, meet
from onnx2fx.passes.simplify.views import is_reshape
from onnx2fx.runtime.attention import nan_without_keys

RULES = Rules()
# The labels of the scores' axes. Those of the batch are its positions: 0, 1, ...
QUERY, KEY = "query", "key"
_MAX_STEPS = 16


@dataclass(frozen=True)
class Weights:
    """A softmax, and what is done to it before it weighs the values."""

    softmax: Tensor
    scores: Labelled
    guarded: bool  # a row of NaN becomes zeros, as in torch's own attention
    zeroed: Mask | None
    multiplied: bool  # by those flags, and not chosen


@dataclass(frozen=True)
class Reading:
    """One way to take the input of a softmax for scores with masks on top."""

    scores: Labelled
    frame: Labelled  # the same, in the shape that the masks line up with
    masks: tuple[Mask, ...]


@dataclass(frozen=True)
class Weighing:
    """The product of the weights and the values."""

    product: Product
    weights: Labelled
    batch: Labels  # the product's labels for it


@RULES.add(lambda: AnyCall(("matmul", "einsum")))
def attention(root: Tensor) -> Tensor | None:
    found = product_of(root) if is_float(root) else None
    for product in (found, found.flipped()) if found else ():
        weighing = _weighing(product)
        if (weights := _weights(weighing.weights)) is None:
            continue
        with before(root.node, weights.softmax.node):
            for reading in _readings(weights.scores):
                if (result := _fused(reading, weights, weighing)) is not None:
                    return result
    return None


def _readings(scores: Labelled) -> Iterator[Reading]:
    masked = _before_reshapes(scores)
    for x, masks in unmasked(masked.x, ()):
        if x.rank != masked.x.rank:
            continue
        frame = replace(masked, x=x)
        yield Reading(frame, frame, masks)
        # DeBERTa adds its bias while the heads are still part of the batch.
        inner = _before_reshapes(frame)
        terms = inputs_of(inner.x, "add") or ()
        if inner is frame or not used_once(inner.x):
            continue
        if all(isinstance(y, Tensor) and y.shape == inner.x.shape for y in terms):
            for plain, bias in zip(terms, terms[::-1], strict=True):
                term = _regrouped(bias, _batch(inner), _batch(frame), inner.x)
                if term is not None:
                    yield Reading(replace(inner, x=plain), frame, (*masks, Mask(term)))


def _weighing(product: Product) -> Weighing:
    p = product.left
    while used_once(p.x) and (source := p.source()):
        p = source
    names = {product.row: QUERY, product.inner: KEY}
    batch = tuple(label for label in p.labels if label not in names)
    labels = tuple(names.get(label) or batch.index(label) for label in p.labels)
    return Weighing(product, Labelled(p.x, labels), batch)


def _weights(p: Labelled) -> Weights | None:
    """None unless `p` is a softmax over the keys."""
    p = _before_reshapes(p)
    x, guarded, flags = p.x, False, None
    if not used_once(x):
        return None
    if found := zeroed(x):
        x, flags = found
        if not isinstance(x, Tensor) or x.shape != p.x.shape:
            return None
        test = inputs_of(flags.tensor, "isnan")
        if test and test[0].node is x.node and not flags.open_value:
            guarded, flags = used_once(flags.tensor), None
    if len(x.node.users) != 1 + guarded:
        return None
    cast = inputs_of(x, "to")
    softmax = cast[0] if cast else x
    args = inputs_of(softmax, "softmax")
    if not args or not isinstance(args[1], int) or (cast and not used_once(softmax)):
        return None
    scores, axis = args
    if cast and used_once(scores):  # it was worked out in a wider type
        scores = (inputs_of(scores, "to") or [scores])[0]
    if scores.info.dtype != x.info.dtype or scores.rank != len(p.labels):
        return None
    if p.labels[axis] != KEY:
        return None
    multiplied = has(p.x.node, Trait.ARITHMETIC)
    return Weights(softmax, replace(p, x=scores), guarded, flags, multiplied)


def _before_reshapes(p: Labelled) -> Labelled:
    """`p` before any reshapes that only group its batch otherwise."""
    if not p.x.shape or p.labels[:-2] != tuple(range(len(p.labels) - 2)):
        return p
    x, found = p.x, p
    while is_reshape(x.node) and used_once(x):
        x = wrap(x.node.args[0])
        if x.shape and x.shape[-2:] == p.x.shape[-2:]:
            found = Labelled(x, (*range(len(x.shape) - 2), *p.labels[-2:]))
    return found


def _before_views(
    scores: Labelled, unscale: Callable[[Tensor], tuple[Tensor, Scale]]
) -> tuple[Labelled, Scale]:
    """The scores before all views and factors."""
    total = Scale()
    for _ in range(_MAX_STEPS):
        x, scale = unscale(scores.x)
        inner, total = _before_reshapes(replace(scores, x=x)), total * scale
        inner = (used_once(inner.x) and inner.source()) or inner
        if inner.x.node is scores.x.node:
            break
        scores = inner
    return scores, total


def _without_factor(x: Tensor) -> tuple[Tensor, Scale]:
    """Drops any factor, since the size of a head is needed to tell a constant one."""
    args = inputs_of(x, "mul", "truediv") if used_once(x) else None
    alike = (a for a in args or () if isinstance(a, Tensor) and a.shape == x.shape)
    return next(alike, x), Scale()


def _fused(reading: Reading, weights: Weights, weighing: Weighing) -> Tensor | None:
    scores, frame, masks = reading.scores, reading.frame, reading.masks
    bare, _ = _before_views(scores, _without_factor)
    scoring = product_of(bare.x) if used_once(bare.x) else None
    if scoring is None or bare.x.shape is None:
        return None
    names = dict(zip(bare.labels, scoring.result, strict=True))
    scoring = scoring if names[QUERY] == scoring.row else scoring.flipped()
    if (names[QUERY], names[KEY]) != (scoring.row, scoring.column):
        return None
    head = scoring.left.size(scoring.inner)
    reached, scale = _before_views(scores, partial(unscaled, head=head))
    if reached.x.node is not bare.x.node:
        return None
    if (masking := _masking(frame, masks, weights, weighing)) is None:
        return None

    operands, batch = [], [names[axis] for axis in range(len(names) - 2)]
    for side, tokens in (scoring.left, scoring.row), (scoring.right, scoring.column):
        x, factor = unscaled_views(side.x, head)
        operands.append(replace(side, x=x).arranged([*batch, tokens, scoring.inner]))
        scale *= factor
    product = weighing.product
    operands.append(
        product.right.arranged([*weighing.batch, product.inner, product.column])
    )
    options = dict(masking.options)
    if not is_default(scale, head, bare.x.dtype):
        if scale.power and not isinstance(head, int):
            return None
        size = head if isinstance(head, int) else 1
        options["scale"] = float(f"{scale.factor * size**scale.power:.9g}")

    # Where the heads are part of the batch for some steps only, they get an axis.
    stages = [frame] if masks else [frame, weights.scores]
    common = _batch(max(stages, key=lambda stage: len(stage.labels)))
    homes = [_batch(stage) for stage in (bare, bare, weighing.weights)]
    q, k, v = (
        _regrouped(x, home, common, bare.x)
        for x, home in zip(operands, homes, strict=True)
    )
    if q is None or k is None or v is None:
        return None
    y = call(F.scaled_dot_product_attention, q, k, v, **options)
    if q.shape and k.shape and v.shape:
        sizes = dims.broadcast_shapes([q.shape[:-2], k.shape[:-2], v.shape[:-2]])
        y.typed(q.dtype, [*sizes, q.shape[-2], v.shape[-1]])
    if masking.may_be_nan:
        y = call(nan_without_keys, y, options["attn_mask"]).like(y)
    if (result := _regrouped(y, common, homes[2], bare.x)) is None:
        return None
    labels = (*weighing.batch, product.row, product.column)
    return Labelled(result, labels).arranged(product.result)


def _masking(
    scores: Labelled, masks: tuple[Mask, ...], weights: Weights, weighing: Weighing
) -> Masking | None:
    guarded, zeros = weights.guarded, weights.zeroed
    if zeros:
        # Zeros in place of the hidden keys' weights are what torch gives anyway.
        same = masks and masks[0].tensor.node is zeros.tensor.node
        if not same or masks[0].fill is None or masks[0].open_value != zeros.open_value:
            return None
        if masks[0].fill == -math.inf and weights.multiplied:
            return None  # that keeps a NaN
        masks, guarded = (replace(masks[0], fill=-math.inf), *masks[1:]), True
    rank = len(scores.labels)
    order = (*range(rank - 2), QUERY, KEY)
    if scores.labels != order:
        if any(mask.tensor.rank is None or mask.tensor.rank > rank for mask in masks):
            return None
        masks = tuple(
            replace(m, tensor=_turned(m.tensor, scores, order)) for m in masks
        )
    if scores.x.shape is None:
        return None
    # A mask that added keys would leave more of them than there are values.
    values = weighing.product.right.size(weighing.product.inner)
    shape = tuple(map(scores.size, order))
    return masking_for(masks, shape, scores.x.dtype, guarded, meet(shape[-1], values))


def _turned(mask: Tensor, scores: Labelled, order: Labels) -> Tensor:
    missing = len(order) - (mask.rank or 0)
    return replace(scores, x=mask[(None,) * missing] if missing else mask).arranged(
        order
    )


def _batch(scores: Labelled) -> Shape:
    return tuple(map(scores.size, range(len(scores.labels) - 2)))


def _regrouped(x: Tensor, old: Shape, new: Shape, scores: Tensor) -> Tensor | None:
    """Matrices in a batch of another shape. No size is read from `scores` or later."""
    if len(old) == len(new) and all(map(meet, old, new)):
        return x
    if not x.shape or not all(map(meet, x.shape[:-2], old)):
        return None
    sizes: list[Any] = list(new)
    for axis, dim in enumerate(new):
        if not isinstance(dim, Sym):
            continue
        if known := active().integer(dim):
            sizes[axis] = wrap(known)
        elif (origin := active().origin(dim)) and origin[0] < scores.node:
            sizes[axis] = read_size(dim, *origin)
        else:
            return None
    return x.reshape(*sizes, x.size(-2), x.size(-1))
