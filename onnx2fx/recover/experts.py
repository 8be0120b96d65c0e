"""Products with the stored weights of experts become layers."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import all_nodes, op_name, remove_dead_code, stored
from onnx2fx.ir.program import Program
from onnx2fx.recover.layers import become_layer, count_uses
from onnx2fx.recover.quantized.tensors import stored_operands
from onnx2fx.runtime.experts import ExpertLinear, PackedExpertLinear

_SLOTS = {
    "experts.expert_linear": ("weight", "bias"),
    "experts.packed_expert_linear": ("weight", "scale", "zero_point", "bias"),
}


def make_expert_layers(program: Program) -> None:
    calls = [node for node in all_nodes(program.graph) if op_name(node) in _SLOTS]
    if not calls:
        return
    uses = count_uses(program.graph)
    for node in calls:
        layer, inputs = _layer(node), node.args[:2]
        if layer and all(
            uses[w] == 1 for w in filter(None, map(stored, node.args[2:]))
        ):
            become_layer(node, layer).args = inputs
    remove_dead_code(program.graph)


def _layer(node: fx.Node) -> Layer | None:
    slots = _SLOTS[op_name(node)]
    if not (operands := stored_operands(node.args[2:], len(slots))):
        return None
    tensors = {slot: data for slot, data in zip(slots, operands, strict=True) if data}
    floats = tensors.get("scale", tensors["weight"])
    count, rows, columns = tensors["weight"].shape
    arguments: dict[str, Any] = {"num_experts": count, "in_features": columns}
    arguments |= {"out_features": rows, "bias": "bias" in tensors}
    if bits := node.kwargs.get("bits"):
        assert isinstance(bits, int)
        columns = arguments["in_features"] = columns * 8 // bits
        if len(floats.shape) == 2:  # one block for each row
            floats = tensors["scale"] = floats.reshaped((*floats.shape, 1))
        arguments |= {"bits": bits, "block_size": columns // floats.shape[2]}
        arguments["symmetric"] = "zero_point" not in tensors
    if floats.dtype != torch.float32:
        arguments["dtype"] = floats.dtype
    layer = Layer(PackedExpertLinear if bits else ExpertLinear, arguments, tensors)
    return layer if _fits(layer) else None


def _fits(layer: Layer) -> bool:
    """Whether it would hold just these tensors, and train the learned ones."""
    with torch.device("meta"):
        state = layer.cls(**layer.arguments).state_dict(keep_vars=True)
    return all(
        (state[slot].shape, state[slot].dtype, state[slot].requires_grad)
        == (data.shape, data.dtype, data.learned)
        for slot, data in layer.tensors.items()
    )
