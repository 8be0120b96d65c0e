"""Layers whose weight alone is quantised in the file."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir import dims
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, info, op_name, readers, remove_dead_code, stored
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
    stored_operands,
    twin,
)
from onnx2fx.runtime import dynamic_layers as layers
from onnx2fx.runtime.bnb import Bnb4Linear
from onnx2fx.runtime.packed_layers import PackedEmbedding, PackedLinear

_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.DynamicLinear,
    nn.Conv1d: layers.DynamicConv1d,
    nn.Conv2d: layers.DynamicConv2d,
}
_LOOKUPS = ("getitem", "packing.gather_quantized")


@dataclass
class _Call:
    node: fx.Node  # whose result the layer gives
    layer: Layer
    weight: Stored
    reader: fx.Node  # the node that has the weight as an operand
    bias: Stored | None = None
    channels: tuple[int, ...] = ()  # the shape of a bias that it could take

    @property
    def x(self) -> Any:
        """Read when it is needed, since another layer may have taken its place."""
        lookups = (n for n in (self.node, self.reader) if op_name(n) in _LOOKUPS)
        return next((node.args[1] for node in lookups), self.node.args[0])


def make_dynamic_layers(program: Program) -> None:
    by_weight: defaultdict[Stored, list[_Call]] = defaultdict(list)
    for node in all_nodes(program.graph):
        recognise = _RECOGNISERS.get(op_name(node))
        if call := recognise and recognise(node):
            by_weight[call.weight].append(call)
    uses = count_uses(program.graph)
    for calls in by_weight.values():
        if _are_one_layer(calls, uses):
            layer, sums = calls[0].layer, _bias_sums(calls, uses)
            made = [become_layer(call.node, layer, call.x) for call in calls]
            for call, node in zip(calls, made, strict=True):
                _measure_instead(call.reader, node)
            for node, (total, bias) in zip(made, sums, strict=False):
                layer.arguments["bias"], layer.tensors["bias"] = True, bias.flattened
                _take_over(node, total)
    remove_dead_code(program.graph)


def _measure_instead(reader: fx.Node, node: fx.Node) -> None:
    """A size that is read from a table's integer rows would keep that lookup alive."""
    if op_name(reader) == "getitem" and reader.users:
        reader.append(node)
        reader.replace_all_uses_with(node)


def _are_one_layer(calls: list[_Call], uses: Counter[Stored]) -> bool:
    """Whether these calls are alike, and nothing else reads their weights."""
    first, nodes = calls[0], {call.node for call in calls}
    others = {call.reader for call in calls} - nodes
    if any(not nodes.issuperset(readers(reader)) for reader in others):
        return False
    if uses[first.weight] != len({call.reader for call in calls}):
        return False
    if first.bias and uses[first.bias] != len(calls):
        return False
    return all(_form(call) == _form(first) for call in calls)


def _form(call: _Call) -> object:
    nodes = (*call.reader.all_input_nodes, *call.node.all_input_nodes)
    operands = filter(None, (stored(node) for node in nodes if node is not call.x))
    # Lowering gives each call its own copy of a lone scale.
    keys = [t.read().item() if t.numel == 1 and t.foldable else t for t in operands]
    return call.layer.cls, call.layer.arguments, keys


def _linear(node: fx.Node) -> _Call | None:
    values, scale, zero = stored_operands(node.args[1:], 3) or [None] * 3
    weight = Codes.of(values, scale, zero, 1)
    if not weight or len(weight.values.shape) != 2:
        return None
    if not (layer := twin(_CLASSES, "linear", weight.transposed, None, {})):
        return None
    channels = weight.values.shape[1:]
    layer.arguments["per_channel"] = weight.per_channel
    layer.tensors = weight.tensors(channels if weight.per_channel else ())
    return _Call(node, layer, weight.values, node, None, channels)


def _convolution(node: fx.Node) -> _Call | None:
    values, scale, zero, bias = stored_operands(node.args[1:], 4) or [None] * 4
    weight = Codes.of(values, scale, zero, 0)
    if not weight or weight.per_channel or (bias and not bias.learned):
        return None
    outputs, _, *kernel = weight.values.shape
    vector, name = bias and bias.flattened, f"conv{len(kernel)}d"
    if not (layer := twin(_CLASSES, name, weight, vector, dict(node.kwargs))):
        return None
    layer.arguments["round_bias"] = bool(bias)
    layer.tensors = weight.tensors(()) | ({"bias": vector} if vector else {})
    channels = (outputs, *[1] * len(kernel))
    return _Call(node, layer, weight.values, node, bias, channels)


def _packed(node: fx.Node) -> _Call | None:
    unpacking: Any = node.args[1]
    if op_name(unpacking) == "bnb.unpack_bnb4":
        return _bnb4(node, unpacking)
    if op_name(unpacking) != "packing.unpack_weight" or node.kwargs:
        return None
    parts = stored_operands(unpacking.args, 3)
    biases = stored_operands(node.args[2:], 1)
    if not (parts and parts[0] and biases):
        return None
    (rows, columns), [bias] = unpacking.kwargs["shape"], biases
    arguments = {"in_features": columns, "out_features": rows, "bias": bool(bias)}
    layer = _fill(Layer(PackedLinear, arguments), [*parts, bias], **unpacking.kwargs)
    return _Call(node, layer, parts[0], unpacking, bias, (rows,)) if layer else None


def _packed_table(node: fx.Node) -> _Call | None:
    parts = stored_operands((node.args[0], *node.args[2:]), 3)
    if not (parts and parts[0]) or node.kwargs.keys() != {"bits", "block_size"}:
        return None
    layout: Any = node.kwargs
    if len(parts[0].shape) != 2 or not layout["block_size"]:
        return None
    rows, columns = parts[0].shape[0], parts[0].shape[1] * 8 // layout["bits"]
    if columns % layout["block_size"]:
        return None
    layer = Layer(PackedEmbedding, {"num_embeddings": rows, "embedding_dim": columns})
    filled = _fill(layer, [*parts, None], (rows, columns), **layout)
    return _Call(node, layer, parts[0], node) if filled else None


def _fill(
    layer: Layer, parts: list[Stored | None], shape: Any, bits: int, block_size: int
) -> Layer | None:
    """Give a layer its packed weight, scales, zero points and bias, if they fit it."""
    (packed, scale, zero, bias), (rows, columns) = parts, shape
    if not scale:
        return None
    blocks = -(-columns // block_size)
    slots = {
        "weight": (packed, torch.uint8, (rows, blocks, block_size * bits // 8)),
        "scale": (scale, scale.dtype, (rows, blocks)),
        "zero_point": (zero, torch.uint8, (rows, -(-blocks * bits // 8))),
        "bias": (bias, scale.dtype, (rows,)),
    }
    for slot, (data, dtype, sizes) in slots.items():
        if data is None:
            continue
        fits = (data.dtype, data.numel) == (dtype, math.prod(sizes))
        if not (fits and data.numel) or data.learned != (slot == "bias"):
            return None
        layer.tensors[slot] = own_copy(data, sizes)
    layer.arguments |= {"bits": bits, "block_size": block_size, "symmetric": not zero}
    if scale.dtype != torch.float32:
        layer.arguments["dtype"] = scale.dtype
    return layer


def _bnb4(node: fx.Node, unpacking: Any) -> _Call | None:
    packed, absmax = map(stored, unpacking.args)
    biases = stored_operands(node.args[2:], 1)
    if not (packed and absmax and biases) or absmax.learned or node.kwargs:
        return None
    layout, [bias] = dict(unpacking.kwargs), biases
    rows, columns = layout.pop("shape")
    if bias and not (bias.learned and bias.shape == (rows,)):
        return None
    arguments = {"in_features": columns, "out_features": rows, "bias": bool(bias)}
    if absmax.dtype != torch.float32:
        layout["dtype"] = absmax.dtype
    tensors = {"weight": packed.flattened, "absmax": own_copy(absmax, (absmax.numel,))}
    tensors |= {"bias": bias} if bias else {}
    layer = Layer(Bnb4Linear, arguments | layout, tensors)
    return _Call(node, layer, packed, unpacking, bias, (rows,))


def _embedding(node: fx.Node) -> _Call | None:
    """A lookup in a dequantised table, or the dequantisation of a lookup."""
    reader: Any = node.args[0]
    rows, scaling = (node, reader) if op_name(node) == "getitem" else (reader, node)
    if (op_name(rows), op_name(scaling)) != ("getitem", "quantization.dequantize"):
        return None
    table, indices = stored(reader.args[0]), rows.args[1]
    scale, zero = stored_operands(scaling.args[1:], 2) or [None] * 2
    weight = Codes.of(table, scale, zero, 0)
    if not weight or weight.per_channel or scaling.kwargs:
        return None
    if weight.values.dtype not in BYTES or len(weight.values.shape) != 2:
        return None
    if not isinstance(indices, fx.Node) or not info(indices).is_tensor:
        return None
    count, width = weight.values.shape
    arguments = {"num_embeddings": count, "embedding_dim": width}
    layer = Layer(layers.QuantizedEmbedding, arguments, weight.tensors(()))
    layer.arguments["weight_dtype"] = weight.values.dtype
    return _Call(node, layer, weight.values, reader)


_RECOGNISERS = {
    "quantization.dynamic_linear": _linear,
    "quantization.dynamic_conv": _convolution,
    "linear": _packed,
    "packing.gather_quantized": _packed_table,
    "getitem": _embedding,
    "quantization.dequantize": _embedding,
}


def _bias_sums(
    calls: list[_Call], uses: Counter[Stored]
) -> list[tuple[fx.Node, Stored]]:
    """Quantisers leave a layer's bias as a sum after each call: all, or none."""
    sums = [found for call in calls if (found := _bias_sum(call))]
    if len(sums) < len(calls) or len({bias for _, bias in sums}) > 1:
        return []
    operands = {
        _other(total, c.node) for c, (total, _) in zip(calls, sums, strict=True)
    }
    totals = {total for total, _ in sums}
    private = all(totals.issuperset(operand.users) for operand in operands)
    return sums if private and uses[sums[0][1]] == len(operands) else []


def _bias_sum(call: _Call) -> tuple[fx.Node, Stored] | None:
    users = readers(call.node)
    if call.bias or len(users) != 1 or op_name(total := users[0]) != "add":
        return None
    operand = _other(total, call.node)
    bias = stored(operand.args[0] if has(operand, Trait.RESHAPE) else operand)
    if total.kwargs or not (bias and bias.learned and bias.dtype == info(total).dtype):
        return None
    shape = dims.static(info(operand).shape)
    if shape is None or channel_shape(call.node, bias.reshaped(shape)) != call.channels:
        return None
    module, path = notes(call.node).scope, original_path(bias) or ()
    inside = notes(total).scope[: len(module)] == module
    fits = inside and (len(path) < 2 or path[-1] == "bias")
    return (total, bias) if fits or path == (*innermost(module), "bias") else None


def _other(total: fx.Node, operand: fx.Node) -> Any:
    return total.args[total.args[0] is operand]


def _take_over(call: fx.Node, total: fx.Node) -> None:
    """Let a layer that has gained a bias stand for the sum too."""
    notes(call).scope = max(notes(call).scope, notes(total).scope, key=len)
    notes(call).values = notes(total).values
    total.replace_all_uses_with(call)
