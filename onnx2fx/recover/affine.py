"""A learned scale and then a learned shift become one layer."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, op_name, remove_dead_code, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program, Record
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.layers import become_layer, count_uses
from onnx2fx.recover.paths import original_path
from onnx2fx.runtime.affine import ChannelAffine, ScalarAffine

# Paddle numbers its tensors, so the model's author never saw these names.
_NUMBERED = re.compile(r"\.[wb]_\d+$")


class _Form(NamedTuple):
    weight: Stored
    bias: Stored
    shape: tuple[int, ...]  # of both, in the layer


def make_affines(program: Program) -> None:
    sums: defaultdict[_Form, list[fx.Node]] = defaultdict(list)
    for node in all_nodes(program.graph):
        if form := _form(node, program.record):
            sums[form].append(node)
    uses = count_uses(program.graph)
    for form, nodes in sums.items():
        if uses[form.weight] == uses[form.bias] == len(nodes) and _keeps_names(form):
            layer = _layer(form)
            for node in nodes:
                become_layer(node, layer, _computed(_computed(node)))
    remove_dead_code(program.graph)


def with_stored(node: fx.Node, name: str) -> tuple[fx.Node, Stored] | None:
    """The operands of a sum or product of a computed tensor and a stored one."""
    if op_name(node) != name or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    x, other = sorted(node.all_input_nodes, key=lambda each: bool(stored(each)))
    data = stored(other)
    if not data or stored(x) or not info(x).is_tensor or info(x).dtype != data.dtype:
        return None
    return x, data


def channel_shape(x: fx.Node, *tensors: Stored) -> tuple[int, ...] | None:
    """Such as `(channels, 1, 1)`, if each tensor has a number per channel of `x`."""
    sizes, shapes = info(x).shape, set[tuple[int, ...]]()
    for data in tensors:
        if not sizes or len(data.shape) > len(sizes):
            return None
        if data.numel == 1:
            shapes.add((1,))
        elif data.numel and data.numel in data.shape:
            shapes.add(data.shape[data.shape.index(data.numel) :])
        else:
            return None
    shape = shapes.pop()
    assert sizes
    return shape if not shapes and shape[0] in (1, sizes[-len(shape)]) else None


def _form(node: fx.Node, record: Record) -> _Form | None:
    shifted = with_stored(node, "add")
    scaled = shifted and with_stored(shifted[0], "mul")
    if not (shifted and scaled):
        return None
    (product, bias), (x, weight) = shifted, scaled
    if (
        len(product.users) > 1
        or weight is bias
        or not (weight.learned and bias.learned)
    ):
        return None
    apart = notes(product).scope != notes(node).scope
    if apart and record in (Record.TORCH, Record.FUNCTIONS):
        return None
    shape = channel_shape(x, weight, bias)
    return _Form(weight, bias, shape) if shape else None


def _computed(node: fx.Node) -> fx.Node:
    return next(each for each in node.all_input_nodes if not stored(each))


def _keeps_names(form: _Form) -> bool:
    """Whether a checkpoint that has the file's names and shapes would fit the layer."""
    weight, bias = (
        () if _NUMBERED.search(data.name) else original_path(data) or ()
        for data in (form.weight, form.bias)
    )
    if not weight and not bias:
        return True
    module = weight[:-1]
    named = (weight, bias) == ((*module, "weight"), (*module, "bias"))
    return named and bool(module) and form.weight.shape == form.bias.shape == form.shape


def _layer(form: _Form) -> Layer:
    weight, bias, shape = form
    tensors = {"weight": weight.reshaped(shape), "bias": bias.reshaped(shape)}
    dtype: dict[str, Any] = {"dtype": weight.dtype}
    if weight.dtype == torch.float32:
        dtype = {}
    if shape == (1,):
        return Layer(ScalarAffine, dtype, tensors)
    sizes = {"channels": shape[0], "spatial_dims": len(shape) - 1}
    return Layer(ChannelAffine, sizes | dtype, tensors)
