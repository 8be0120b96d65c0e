"""Stores each learned tensor in the layout of the layer that uses it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from onnx2fx.ir import dims
from onnx2fx.ir.nodes import all_nodes, info, layer, op_name, read_stored, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.values import Tensor
from onnx2fx.passes.edit import substitute
from onnx2fx.passes.simplify.views import axis_order, is_reshape
from onnx2fx.reader.recipes import MAX_DEPTH
from onnx2fx.reader.stored import Stored

View = tuple[Callable[[Stored, Any], Stored], Any]  # a method, and its argument


def behind_views(x: Tensor) -> Stored | None:
    """The stored tensor that `x` is, but for its layout or dtype."""
    node: Any = x.node
    while _view(node):
        node = node.args[0]
    return stored(node)


def per_feature(
    x: Tensor, shape: Sequence[int], after: int, rank: int
) -> Tensor | None:
    """`x` as a layer's scale or bias of this `shape`, if it is a stored one.

    As it stands it must broadcast against a tensor of `rank` axes, in which `after`
    axes follow those of the features.
    """
    sizes, wanted = dims.static(x.shape), (*shape, *[1] * after)
    if sizes is None or len(sizes) > rank or not behind_views(x):
        return None
    if (1,) * (rank - len(sizes)) + sizes != (1,) * (rank - len(wanted)) + wanted:
        return None
    return x if sizes == tuple(shape) else x.reshape(*shape)


def adopt_layouts(graph: fx.Graph) -> None:
    """Move into a weight's recipe the views and casts that all its uses share.

    A weight that the file named keeps the checkpoint's layout, unless it is a layer's.
    """
    uses: defaultdict[Stored, list[list[fx.Node]]] = defaultdict(list)
    for node in all_nodes(graph):
        if (data := stored(node)) and data.dtype.is_floating_point and data.learned:
            uses[data] += _chains(node)
        elif owner := layer(node):
            for data in owner.tensors.values():
                uses[data].append([])
    for data, chains in uses.items():
        layouts = {tuple(filter(None, map(_view, chain))) for chain in chains}
        if len(layouts) == 1 and 0 < len(views := layouts.pop()) <= MAX_DEPTH:
            for method, argument in views:
                data = method(data, argument)
            for end in dict.fromkeys(chain[-1] for chain in chains):
                _replace(end, data)


def _chains(start: fx.Node) -> list[list[fx.Node]]:
    """For each use of a stored tensor, the views before it that may be absorbed."""
    chains, pending = [], [(start, list[fx.Node]())]
    unnamed = (data := stored(start)) and data.may_change_layout
    while pending:
        node, chain = pending.pop()
        for user in node.users:
            is_weight = has(user, Trait.LAYER) and user.args[0] is not node
            if _view(user):
                pending.append((user, [*chain, user]))
            elif is_weight or (unnamed and has(user, Trait.BROADCASTS)):
                chains.append(chain)
            else:
                chains.append([n for n in chain[:1] if op_name(n) == "to"])
    return chains


def _view(node: fx.Node) -> View | None:
    shape, dtype = dims.static(info(node).shape), info(node).dtype
    if shape is None or dtype is None or len(node.all_input_nodes) != 1:
        return None
    if notes(node).keeps_layout:
        return None
    if op_name(node) == "to":
        before = info(node.all_input_nodes[0]).dtype
        plain = all(
            d and d.is_floating_point and d.itemsize > 1 for d in (before, dtype)
        )
        return (Stored.cast, dtype) if plain else None
    if order := axis_order(node):
        return Stored.permuted, order
    return (Stored.reshaped, shape) if is_reshape(node) else None


def _replace(node: fx.Node, data: Stored) -> None:
    with node.graph.inserting_before(node):
        substitute(node, read_stored(node.graph, data))
