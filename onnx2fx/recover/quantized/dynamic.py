"""Layers whose weight alone is quantised in the file."""

from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir import dims
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, op_name, remove_dead_code, stored
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.affine import channel_shape
from onnx2fx.recover.layers import become_layer, count_uses
from onnx2fx.recover.paths import innermost, original_path
from onnx2fx.recover.quantized.tensors import (
    BYTES,
    Codes,
    own_copy,
    readers,
    stored_operands,
    twin,
)
from onnx2fx.runtime import quantized_layers as layers

_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.DynamicLinear,
    nn.Conv1d: layers.DynamicConv1d,
    nn.Conv2d: layers.DynamicConv2d,
}


def make_dynamic_layers(program: Program) -> None:
    uses = count_uses(program.graph)
    for node in list(all_nodes(program.graph)):
        match op_name(node):
            case "quantization.dynamic_linear":
                _linear(node, uses)
            case "quantization.dynamic_conv":
                _convolution(node, uses)
            case "quantization.dequantize":
                _embedding(node, uses)
            case "linear" if op_name(node.args[1]) == "packing.unpack_weight":
                _packed(node, uses)
    remove_dead_code(program.graph)


def _linear(node: fx.Node, uses: Counter[Stored]) -> None:
    values, scale, zero = stored_operands(node.args[1:], 3) or [None] * 3
    weight = Codes.of(values, scale, zero, 1)
    if not weight or uses[weight.values] > 1 or len(weight.values.shape) != 2:
        return
    if layer := twin(_CLASSES, "linear", weight.transposed, None, {}):
        channels = weight.values.shape[1:]
        layer.arguments["per_channel"] = weight.per_channel
        layer.tensors = weight.tensors(channels if weight.per_channel else ())
        _take_bias(become_layer(node, layer), layer, channels, uses)


def _convolution(node: fx.Node, uses: Counter[Stored]) -> None:
    values, scale, zero, bias = stored_operands(node.args[1:], 4) or [None] * 4
    weight = Codes.of(values, scale, zero, 0)
    if not weight or weight.per_channel or uses[weight.values] > 1:
        return
    if bias and (uses[bias] > 1 or not bias.learned):
        return
    outputs, _, *kernel = weight.values.shape
    call = f"conv{len(kernel)}d"
    if layer := twin(
        _CLASSES, call, weight, bias and bias.flattened, dict(node.kwargs)
    ):
        layer.arguments["round_bias"] = bool(bias)
        layer.tensors = weight.tensors(())
        node = become_layer(node, layer)
        if bias:
            layer.tensors["bias"] = bias.flattened
        else:
            _take_bias(node, layer, (outputs, *[1] * len(kernel)), uses)


def _embedding(node: fx.Node, uses: Counter[Stored]) -> None:
    """`node` dequantises a table's rows, or the table before they are looked up."""
    rows: Any = node.args[0]
    if stored(rows) and len(node.users) == 1:
        table, [rows] = rows, node.users
        last, is_lookup = rows, op_name(rows) == "getitem" and rows.args[0] is node
    else:
        table, last = rows.args[0] if rows.args else None, node
        is_lookup = op_name(rows) == "getitem" and readers(rows) == [node]
    operands = stored_operands(node.args[1:], 2)
    if not is_lookup or not operands or node.kwargs:
        return
    weight, indices = Codes.of(stored(table), operands[0], operands[1], 0), rows.args[1]
    if not weight or weight.per_channel or weight.values.dtype not in BYTES:
        return
    if not isinstance(indices, fx.Node) or not info(indices).is_tensor:
        return
    if uses[weight.values] == 1 and len(weight.values.shape) == 2:
        count, width = weight.values.shape
        arguments = {"num_embeddings": count, "embedding_dim": width}
        layer = Layer(
            layers.QuantizedEmbedding,
            {**arguments, "weight_dtype": weight.values.dtype},
            weight.tensors(()),
        )
        notes(rows).type, notes(rows).values = info(last), notes(last).values
        call = become_layer(rows, layer, indices)
        if last is node:
            node.replace_all_uses_with(call)


def _packed(node: fx.Node, uses: Counter[Stored]) -> None:
    unpacking: Any = node.args[1]
    packed, scale, zero = stored_operands(unpacking.args, 3) or [None] * 3
    biases = stored_operands(node.args[2:], 1)
    if not (packed and scale and biases) or node.kwargs or len(unpacking.users) > 1:
        return
    (rows, columns), bits, block_size = (
        unpacking.kwargs[name] for name in ("shape", "bits", "block_size")
    )
    blocks, [bias] = -(-columns // block_size), biases
    slots = {
        "weight": (packed, torch.uint8, (rows, blocks, block_size * bits // 8)),
        "scale": (scale, scale.dtype, (rows, blocks)),
        "zero_point": (zero, torch.uint8, (rows, -(-blocks * bits // 8))),
        "bias": (bias, scale.dtype, (rows,)),
    }
    tensors = {}
    for slot, (data, dtype, shape) in slots.items():
        if data is None:
            continue
        fits = (data.dtype, data.numel) == (dtype, torch.Size(shape).numel())
        if not (fits and data.numel) or data.learned != (slot == "bias"):
            return
        if slot in ("weight", "bias") and uses[data] > 1:
            return
        tensors[slot] = own_copy(data, shape)
    arguments = {"in_features": columns, "out_features": rows, "bias": bool(bias)}
    arguments |= {"bits": bits, "block_size": block_size, "symmetric": not zero}
    if scale.dtype != torch.float32:
        arguments["dtype"] = scale.dtype
    layer = Layer(layers.PackedLinear, arguments, tensors)
    node = become_layer(node, layer)
    if not bias:
        _take_bias(node, layer, (rows,), uses)


def _take_bias(
    call: fx.Node, layer: Layer, channels: tuple[int, ...], uses: Counter[Stored]
) -> None:
    """Quantisers leave a layer's bias as a sum after it."""
    users = readers(call)
    if len(users) != 1 or op_name(total := users[0]) != "add" or total.kwargs:
        return
    operand: Any = total.args[total.args[0] is call]
    is_view = has(operand, Trait.RESHAPE) and len(operand.users) == 1
    bias = stored(operand.args[0] if is_view else operand)
    if not (bias and bias.learned) or uses[bias] > 1 or bias.dtype != info(call).dtype:
        return
    shape = dims.static(info(operand).shape)
    if shape is None or channel_shape(call, bias.reshaped(shape)) != channels:
        return
    inner, outer = notes(total).scope, notes(call).scope
    path = original_path(bias) or ()
    if path != (*innermost(outer), "bias"):
        if inner[: len(outer)] != outer or (path[1:] and path[-1] != "bias"):
            return
        notes(call).scope = inner
    layer.arguments["bias"], layer.tensors["bias"] = True, bias.flattened
    notes(call).values = notes(total).values
    total.replace_all_uses_with(call)
