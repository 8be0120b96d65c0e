"""QLinearConv, QLinearMatMul and QGemm: layers that sum in integers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import info, op_name
from onnx2fx.ir.notes import notes
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.quantized.activations import Activations, float_call, on_floats
from onnx2fx.recover.quantized.tensors import BYTES, Codes, Grid, own_copy, twin
from onnx2fx.runtime import integer_layers as layers

_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.IntegerLinear,
    nn.Conv1d: layers.IntegerConv1d,
    nn.Conv2d: layers.IntegerConv2d,
}
_COMMON = "x x_scale x_zero w w_scale w_zero"
_INPUTS = {
    "QLinearConv": f"{_COMMON} y_scale y_zero bias".split(),
    "QLinearMatMul": f"{_COMMON} y_scale y_zero".split(),
    "QGemm": f"{_COMMON} bias y_scale y_zero".split(),
}
_PRODUCTS = ("quantization.integer_conv", "quantization.integer_matmul")
_PADS = ("pad", "windows.pad_same")


def make_integer_layer(
    node: fx.Node,
    constants: Mapping[str, Stored],
    uses: Counter[Stored],
    activations: Activations,
) -> None:
    """`node` calls `requantize`. Its three scales are folded, so ask the ONNX node."""
    source = notes(node).origin
    operands = source and _operands(source, constants)
    if not source or not operands or uses[operands["w"]] > 1:
        return
    sums = product = node.all_input_nodes[0]
    if "bias" in operands and op_name(sums) == "add":
        product = sums.all_input_nodes[0]
    if op_name(product) not in _PRODUCTS or notes(product).origin is not source:
        return
    codes, pad = _input(product, "x_zero" in operands)
    before = codes and Grid.of(operands["x_scale"], operands.get("x_zero"), codes)
    after = Grid.of(operands.get("y_scale"), operands.get("y_zero"), node)
    if not (codes and before and after and before.dtype in BYTES):
        return
    if layer := _layer(source, operands, dict(product.kwargs), before, after):
        x = activations.floats_of(codes, before, pad or product)
        call = float_call(product, layer, on_floats(pad, x) if pad else x)
        for user in [*sums.users, *product.users]:
            if op_name(user) == "size":
                user.update_arg(0, call)
        activations.give_codes(node, call, after)


def _operands(
    source: Node, constants: Mapping[str, Stored]
) -> dict[str, Stored] | None:
    """By role, if all but the first are stored."""
    if source.op not in _INPUTS or source.attributes.get("alpha", 1) != 1:
        return None
    names = dict(zip(_INPUTS[source.op][1:], source.inputs[1:], strict=False))
    if not all(name in constants for name in names.values() if name):
        return None
    return {role: constants[name] for role, name in names.items() if name}


def _input(product: fx.Node, has_zero: bool) -> tuple[fx.Node | None, fx.Node | None]:
    """The integers that go in, and any padding that `integer_conv` can't do itself."""
    x: Any = product.args[0]
    source = notes(product).origin
    if op_name(x) not in _PADS or notes(x).origin is not source:
        return (x if info(x).dtype in BYTES else None), None
    pad, x = x, x.args[0]
    if info(x).dtype in BYTES and has_zero:
        return None, None  # it may hold two pads that were merged
    for name in ("sub", "to"):
        x = x.args[0] if op_name(x) == name and info(x).dtype == torch.int16 else x
    return x, pad


def _layer(
    source: Node,
    operands: dict[str, Stored],
    settings: dict[str, Any],
    before: Grid,
    after: Grid,
) -> Layer | None:
    values, bias = operands["w"], operands.get("bias")
    is_conv = source.op == "QLinearConv"
    if values.dtype not in BYTES or not (is_conv or len(values.shape) == 2):
        return None
    if not is_conv and not source.attributes.get("transB"):
        values = values.transposed
    weight = Codes.of(values, operands["w_scale"], operands.get("w_zero"), 0)
    call = f"conv{len(values.shape) - 2}d" if is_conv else "linear"
    layer = weight and twin(_CLASSES, call, weight, bias, settings)
    if not (weight and layer):
        return None
    channels = (values.shape[0], *[1] * (len(values.shape) - 2))
    layer.arguments["output_dtype"] = after.dtype
    layer.tensors = weight.tensors(channels)
    if bias:
        layer.tensors["bias"] = own_copy(bias, channels)
    layer.tensors["input_scale"] = before.tensors()["scale"]
    layer.tensors |= after.tensors("output.")
    return layer
