"""A module that only multiplies by its weight, as GPT-2's do, becomes one layer."""

from collections import defaultdict
from typing import Any

import torch
from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, remove_dead_code, stored
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.affine import with_stored
from onnx2fx.recover.layers import become_layer, count_uses
from onnx2fx.recover.paths import original_path
from onnx2fx.runtime.linear import TransposedLinear

Tensors = tuple[Stored, Stored | None]  # a weight and its bias


def make_transposed_linears(program: Program) -> None:
    calls: defaultdict[Tensors, list[tuple[fx.Node, fx.Node]]] = defaultdict(list)
    for node in all_nodes(program.graph):
        if weight := _weight(node):
            last, bias = _with_bias(node, weight)
            calls[weight, bias].append((node, last))
    uses = count_uses(program.graph)
    homes = [path[:-1] for data in uses if (path := original_path(data))]
    for (weight, bias), found in calls.items():
        tensors = {"weight": weight} | ({"bias": bias} if bias else {})
        home = (original_path(weight) or ())[:-1]
        alone = sum(path[: len(home)] == home for path in homes) == len(tensors)
        if alone and all(uses[data] == len(found) for data in tensors.values()):
            layer = Layer(TransposedLinear, _arguments(weight, bias), tensors)
            for product, last in found:
                become_layer(last, layer, product.all_input_nodes[0])
    remove_dead_code(program.graph)


def _weight(node: fx.Node) -> Stored | None:
    found = with_stored(node, "matmul")
    if not found or not stored(node.args[1]):
        return None
    data, path = found[1], original_path(found[1]) or ()
    is_matrix = data.learned and len(data.shape) == 2 and data.dtype.is_floating_point
    return data if is_matrix and len(path) > 1 and path[-1] == "weight" else None


def _with_bias(product: fx.Node, weight: Stored) -> tuple[fx.Node, Stored | None]:
    """The sum with the same module's bias, or else the product itself."""
    wanted = (*(original_path(weight) or ())[:-1], "bias")
    for user in product.users if len(product.users) == 1 else ():
        _, bias = with_stored(user, "add") or (None, None)
        if bias and original_path(bias) == wanted and bias.shape == weight.shape[1:]:
            return user, bias
    return product, None


def _arguments(weight: Stored, bias: Stored | None) -> dict[str, Any]:
    inputs, outputs = weight.shape
    sizes = {"in_features": inputs, "out_features": outputs, "bias": bool(bias)}
    return sizes | ({} if weight.dtype == torch.float32 else {"dtype": weight.dtype})
