"""Models whose activations have scales that were fixed by calibration."""

from collections import Counter
from typing import Any

import torch
from torch import fx, nn

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import (
    all_nodes,
    layer,
    op_name,
    read_stored,
    readers,
    remove_dead_code,
    replace,
    stored,
)
from onnx2fx.ir.notes import notes
from onnx2fx.ir.ops import Trait, has
from onnx2fx.ir.program import Program
from onnx2fx.passes.simplify.views import axis_order
from onnx2fx.reader.stored import Stored
from onnx2fx.recover.affine import channel_shape, with_stored
from onnx2fx.recover.layers import become_layer, count_uses
from onnx2fx.recover.quantized.activations import Activations
from onnx2fx.recover.quantized.integer import make_integer_layer
from onnx2fx.recover.quantized.tensors import Codes, own_copy, twin
from onnx2fx.runtime import quantized_layers as layers
from onnx2fx.runtime.integer_layers import IntegerDense, IntegerLinear

_CLASSES: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.QuantizedLinear,
    nn.Conv1d: layers.QuantizedConv1d,
    nn.Conv2d: layers.QuantizedConv2d,
    nn.Conv3d: layers.QuantizedConv3d,
    nn.ConvTranspose2d: layers.QuantizedConvTranspose2d,
}
_WITH_LATE_BIAS: dict[type[nn.Module], type[nn.Module]] = {
    layers.QuantizedLinear: layers.QuantizedDense,
    IntegerLinear: IntegerDense,
}


def make_static_layers(program: Program) -> None:
    graph = program.graph
    if not any(op_name(node).startswith("quantization.") for node in all_nodes(graph)):
        return
    uses, constants, activations = count_uses(graph), _constants(program), Activations()
    for node in list(all_nodes(graph)):
        if op_name(node) == "quantization.requantize":
            make_integer_layer(node, constants, uses, activations)
        else:
            activations.visit(node)
    remove_dead_code(graph)
    for node in list(all_nodes(graph)):
        if has(node, Trait.CONVOLUTION | Trait.LINEAR) or op_name(node) == "matmul":
            _make_layer(node, uses)
        elif op_name(node) in ("add", "mul") and _rounding(node):
            _store_as_floats(node)
            _add_bias(node)
            _make_affine(node)
    for node in list(all_nodes(graph)):
        _add_float_bias(node, uses)
    remove_dead_code(graph)


def _constants(program: Program) -> dict[str, Stored]:
    """By name, but for names that two bodies each have a tensor of."""
    items = [i for graph in program.model.graph.walk() for i in graph.constants.items()]
    counts = Counter(name for name, _ in items)
    return {name: data for name, data in items if counts[name] == 1}


def _rounding(node: fx.Node) -> fx.Node | None:
    """The call of a `Quantizer` that alone reads the elements of `node`."""
    users = readers(node)
    called = layer(users[0]) if len(users) == 1 else None
    return users[0] if called and called.cls is layers.Quantizer else None


def _take_in(rounding: fx.Node, owner: Layer, name: str) -> Any:
    """Make a `Quantizer` a member of the layer before it; return its integer type."""
    quantizer = layer(rounding)
    assert quantizer
    owner.tensors |= {f"{name}.{slot}": t for slot, t in quantizer.tensors.items()}
    [x] = rounding.all_input_nodes
    notes(x).values = ()  # what it gives is now rounded
    replace(rounding, x)
    rounding.graph.erase_node(rounding)
    return quantizer.arguments["dtype"]


def _weight(node: fx.Node, uses: Counter[Stored]) -> Codes | None:
    """A call's integer weight, as its layer has it, unless something else reads it."""
    operand: Any = node.args[1]
    flips = op_name(node) == "matmul"
    if op_name(operand) and axis_order(operand) == (1, 0) and len(operand.users) == 1:
        operand, flips = operand.args[0], not flips
    weight = Codes.behind(operand)
    if not weight or len(operand.users) > 1 or uses[weight.values] > 1:
        return None
    if flips:
        return weight.transposed if len(weight.values.shape) == 2 else None
    return weight


def _make_layer(node: fx.Node, uses: Counter[Stored]) -> None:
    weight = _weight(node, uses)
    if not weight or len(node.args) > 3:
        return
    given: Any = node.args[2] if node.args[2:] else None
    codes = Codes.behind(given)
    bias = codes.floats() if codes else stored(given)
    if given and not (bias and uses[bias] <= 1):
        return
    call = "linear" if op_name(node) == "matmul" else op_name(node)
    found = twin(_CLASSES, call, weight, bias, dict(node.kwargs))
    axis = int(call.startswith("conv_transpose"))
    if not found or (weight.per_channel and weight.axis != axis):
        return
    size, *others = weight.values.shape[axis:]
    found.tensors = weight.tensors((size, *[1] * len(others)))
    if bias:
        found.tensors["bias"] = bias
    rounding = _rounding(become_layer(node, found))
    found.arguments["output_dtype"] = rounding and _take_in(rounding, found, "output")
    found.arguments["train_bias"] = bool(bias and bias.learned)


def _store_as_floats(node: fx.Node) -> None:
    """A vector is too small to be worth a scale and a zero point of its own."""
    for operand in node.all_input_nodes:
        codes = Codes.behind(operand)
        if codes and codes.values.numel in (1, *codes.values.shape):
            with node.graph.inserting_before(node):
                floats = read_stored(node.graph, codes.floats())
            node.replace_input_with(operand, floats)


def _add_bias(node: fx.Node) -> None:
    """A linear layer's bias, where a quantiser took it for a step of its own."""
    shifted, rounding = with_stored(node, "add"), _rounding(node)
    if not shifted or not rounding:
        return
    call, bias = shifted
    found, quantizer = layer(call), layer(rounding)
    if not (found and quantizer) or found.cls not in _WITH_LATE_BIAS:
        return
    shape, dtype = (found.arguments["out_features"],), found.arguments["output_dtype"]
    if found.arguments["bias"] or dtype != quantizer.arguments["dtype"]:
        return
    if readers(call) != [node] or bias.learned or channel_shape(call, bias) != shape:
        return
    found.cls, found.arguments["bias"] = _WITH_LATE_BIAS[found.cls], True
    found.tensors = {
        slot.replace("output.", "product."): data
        for slot, data in found.tensors.items()
    }
    found.tensors["bias"] = own_copy(bias, shape)
    _take_in(rounding, found, "output")
    notes(call).values = ()
    replace(node, call)


def _add_float_bias(node: fx.Node, uses: Counter[Stored]) -> None:
    """A linear layer's bias, where the quantiser was told to leave sums alone."""
    if not node.users or not (shifted := with_stored(node, "add")):
        return
    call, bias = shifted
    found = layer(call)
    if not found or found.cls is not layers.QuantizedLinear or found.arguments["bias"]:
        return
    fits = bias.shape == (found.arguments["out_features"],) and uses[bias] <= 1
    if not fits or readers(call) != [node] or bias.dtype != torch.float32:
        return
    found.cls, found.tensors["bias"] = layers.QuantizedMatMul, bias
    found.arguments |= {"bias": True, "train_bias": bias.learned}
    notes(call).values = ()
    replace(node, call)


def _make_affine(node: fx.Node) -> None:
    """A scale and a shift for each channel, each of them rounded."""
    shifted = with_stored(node, "add")
    if not shifted or len(shifted[0].users) > 1 or not layer(shifted[0]):
        return
    (first, bias), last = shifted, _rounding(node)
    product = first.all_input_nodes[0]
    scaled = with_stored(product, "mul")
    if not (scaled and last) or _rounding(product) is not first:
        return
    x, weight = scaled
    shape = channel_shape(x, weight, bias)
    dtypes = {called.arguments["dtype"] for n in (first, last) if (called := layer(n))}
    if not shape or len(dtypes) > 1 or weight.learned or bias.learned:
        return
    arguments = {"channels": shape[0], "spatial_dims": len(shape) - 1}
    found = Layer(layers.QuantizedAffine, {**arguments, "dtype": dtypes.pop()})
    found.tensors = {"weight": own_copy(weight, shape), "bias": own_copy(bias, shape)}
    _take_in(first, found, "product")
    _take_in(last, found, "output")
    become_layer(node, found, x)
