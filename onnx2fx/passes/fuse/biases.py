"""A learned vector that is added after a convolution or a product is its bias.

The same goes for a norm's scale and bias, where views come between.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor, call
from onnx2fx.passes.edit import before, substitute, wrap
from onnx2fx.passes.engine import Rules
from onnx2fx.passes.pattern import either
from onnx2fx.passes.simplify.views import axis_order, is_reshape
from onnx2fx.passes.weights import behind_views, per_feature
from onnx2fx.reader.stored import Stored

RULES = Rules()


@RULES.add(lambda y, b: y + b)
def bias_behind_views(y: Tensor, b: Tensor) -> Tensor | None:
    """Exporters may squeeze or permute the result first, or split it into heads."""
    data = behind_views(b)
    if data is None or not data.learned:
        return None
    layer, *views = _with_views(y.node)
    if not has(layer, Trait.CONVOLUTION | Trait.LINEAR) or len(layer.args) != 2:
        return None
    x, w = wrap(layer.args)
    if not (weight := behind_views(w)) or _lies_outside(data, weight):
        return None
    if (vector := _as_vector(b, y, layer, views)) is None:
        return None
    with before(layer):
        biased = call(layer.target, x, w, vector, **wrap(dict(layer.kwargs)))
    if not views:
        return biased
    notes(biased.node).type = info(layer)
    substitute(layer, biased.node)
    return y


@RULES.add(lambda y, w: either(y * w, y + w))
def norm_behind_views(y: Tensor, w: Tensor, root: Tensor) -> Tensor | None:
    """A norm of channels that were last is scaled and shifted where they are again."""
    data = behind_views(w)
    if data is None or not data.learned or not y.shape:
        return None
    norm, *views = _with_views(y.node)
    if not views or op_name(norm) not in ("group_norm", "instance_norm"):
        return None
    args, settings = wrap(norm.args), dict(wrap(dict(norm.kwargs)))
    by_position = op_name(norm) == "group_norm"
    given = len(args) - 1 - by_position + len({"weight", "bias"} & settings.keys())
    scales = op_name(root.node) == "mul"
    if given != (0 if scales else 1) or (given and "bias" in settings):
        return None
    if (vector := _as_vector(w, y, norm, views)) is None:
        return None
    if by_position:
        args = (*args, vector)
    else:
        settings["weight" if scales else "bias"] = vector
    with before(norm):
        joined = call(norm.target, *args, **settings)
    substitute(norm, joined.node)
    return y


def _as_vector(b: Tensor, y: Tensor, layer: fx.Node, views: list[fx.Node]) -> Any:
    """`b` before `layer`, if in `y` it has a number for each of its features."""
    if any(len(node.users) > 1 for node in (layer, *views)):
        return None
    span = _features(layer, views)
    if not span or not y.shape:
        return None
    sizes = dims.static(y.shape[span.start : span.stop])
    for node in _with_views(b.node):
        if layer < node:
            layer.prepend(node)
    with before(layer):
        after = len(y.shape) - span.stop
        shaped = per_feature(b, sizes, after, len(y.shape)) if sizes else None
        if shaped is None or shaped.rank == 1:
            return shaped
        return shaped.reshape(math.prod(sizes or ()))


def _with_views(node: Any) -> list[fx.Node]:
    """The views and casts of a weight that end in `node`, after what they start at."""
    chain, is_weight = [node], behind_views(Tensor(node))
    while is_reshape(node) or axis_order(node) or (is_weight and op_name(node) == "to"):
        node = node.args[0]
        chain.append(node)
    return chain[::-1]


def _features(layer: fx.Node, views: list[fx.Node]) -> range | None:
    """The axes that hold a layer's features after `views`, and nothing else."""
    if not (shape := info(layer).shape):
        return None
    axis = len(shape) - 1 if has(layer, Trait.LINEAR) else 1
    span: range | None = range(axis, axis + 1)
    for view in views:
        if span is None or (new := info(view).shape) is None:
            return None
        if order := axis_order(view):
            start = order.index(span.start)
            together = tuple(order[start : start + len(span)]) == tuple(span)
            span = range(start, start + len(span)) if together else None
        else:
            span = next(_same_items(shape, span, new), None)
        shape = new
    return span


def _same_items(old: dims.Shape, span: range, new: dims.Shape) -> Iterator[range]:
    """The runs of axes that, after a reshape, count what `span` counted."""
    size, stride = dims.product(old[span.start : span.stop]), old[span.stop :]
    for stop in range(len(new), 0, -1):
        if dims.product(new[stop:]) == dims.product(stride):
            starts = (
                i for i in reversed(range(stop)) if dims.product(new[i:stop]) == size
            )
            yield from (range(start, stop) for start in starts)


def _lies_outside(bias: Stored, weight: Stored) -> bool:
    """Whether PyTorch's checkpoints hold it in another module than the weight."""
    module, (owner, _, slot) = bias.name.rpartition(".")[0], weight.name.rpartition(".")
    from_paddle = slot.startswith("w_")
    return bias.initializer and module not in ("", owner) and not from_paddle
