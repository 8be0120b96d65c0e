"""The float form of each quantised operator. A rewrite declines by returning False."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from onnx import TensorProto as T

from onnx2fx.dequantize.editor import Editor
from onnx2fx.dequantize.values import Coding, derived, is_per_tensor, real
from onnx2fx.ops.packing import block_format, codebook
from onnx2fx.reader.dtypes import torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.runtime.packing import gather_quantized, unpack_weight

Rewrite = Callable[[Editor, Node], bool]
REWRITES: dict[str, Rewrite] = {}


def _rewrites(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


@_rewrites("DequantizeLinear")
def _dequantize(editor: Editor, node: Node) -> bool:
    dtype = node.attributes.get("output_dtype", 0)
    coding = replace(Coding.of(node), output_dtype=dtype)
    editor.aliases[node.outputs[0]] = real(editor, node, node.inputs[0], coding)
    return True


@_rewrites("QLinearAdd", "QLinearMul", "QLinearMatMul")
@_rewrites("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearWhere")
@_rewrites("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearConcat")
def _between_scales(editor: Editor, node: Node) -> bool:
    """Each operand comes with its scale and zero point, and so does the result."""
    op, inputs = node.op.removeprefix("QLinear"), list(node.inputs)
    attributes, first = dict(node.attributes), inputs[: op == "Where"]
    inputs = inputs[2:] + inputs[:2] if op == "Concat" else inputs[len(first) :]
    if len(inputs) % 3 != 2 or not inputs[-1] or attributes.pop("channels_last", 0):
        return False
    scales = [*inputs[1:-2:3], inputs[-2]]
    if not all(_is_vector(editor, s) for s in scales[:-1]):
        return False
    if not is_per_tensor(editor, scales[-1]):
        return False
    # Only MatMul has several scales: one per row on the left, per column on the right.
    operands = [
        real(
            editor,
            node,
            inputs[i],
            Coding(inputs[i + 1], inputs[i + 2], -1 if i else -2),
        )
        for i in range(0, len(inputs) - 2, 3)
    ]
    opset = attributes.pop("opset", None)
    if op == "Softmax":
        attributes.setdefault("axis", -1)
    y = editor.add(node, op, first + operands, **attributes)
    if opset:
        editor.nodes[-1].opset = opset
    editor.add(node, "QuantizeLinear", [y, *inputs[-2:]], node.outputs)
    return True


@_rewrites("QLinearConv", "QGemm")
def _with_integer_bias(editor: Editor, node: Node) -> bool:
    x, x_scale, x_zero, w, w_scale, w_zero, *rest = _padded(node, 9)
    attributes = node.attributes
    if node.op == "QGemm":
        op, axis = "Gemm", 0 if attributes.get("transB") else 1
        bias, y_scale, y_zero = rest
    else:
        op, axis = "Conv", 0
        y_scale, y_zero, bias = rest
    if not is_per_tensor(editor, x_scale) or not _is_vector(editor, w_scale):
        return False
    biases = [_bias(editor, bias, x_scale, w_scale, attributes.get("alpha", 1))]
    if bias and not biases[0]:
        return False
    operands = [
        real(editor, node, x, Coding(x_scale, x_zero)),
        real(editor, node, w, Coding(w_scale, w_zero, axis)),
        *filter(None, biases),
    ]
    y = editor.add(node, op, operands, [] if y_scale else node.outputs, **attributes)
    if y_scale:
        editor.add(node, "QuantizeLinear", [y, y_scale, y_zero], node.outputs)
    return True


@_rewrites("DynamicQuantizeMatMul")
def _dynamic_matmul(editor: Editor, node: Node) -> bool:
    x, w, scale, zero, bias = _padded(node, 5)
    if not _is_vector(editor, scale):
        return False
    return _linear(
        editor, node, x, real(editor, node, w, Coding(scale, zero, -1)), bias
    )


@_rewrites("MatMulIntegerToFloat")
def _matmul_to_float(editor: Editor, node: Node) -> bool:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(node, 7)
    if not is_per_tensor(editor, a_scale) or not _is_vector(editor, b_scale):
        return False
    left = real(editor, node, a, Coding(a_scale, a_zero))
    right = real(editor, node, b, Coding(b_scale, b_zero, -1))
    return _linear(editor, node, left, right, bias)


@_rewrites("Mul")
def _scaled_product(editor: Editor, node: Node) -> bool:
    """`Cast(MatMulInteger(a, b)) * (a_scale * b_scale)`, or the same for a Conv."""
    for value, factor in (_padded(node, 2), _padded(node, 2)[::-1]):
        cast, scales = editor.producer(value, "Cast"), editor.producer(factor, "Mul")
        if cast and scales and cast.attributes.get("to") in (T.FLOAT, T.FLOAT16):
            return _integer_product(editor, node, cast.inputs[0], scales)
    return False


def _integer_product(editor: Editor, node: Node, sums: str, scales: Node) -> bool:
    biases = []
    if add := editor.producer(sums, "Add"):
        sums, conv = add.inputs[0], editor.producer(add.inputs[0], "ConvInteger")
        bias = conv and _float_bias(editor, add.inputs[1], conv, scales)
        if not bias:
            return False
        biases.append(bias)
    product = editor.producer(sums, "MatMulInteger", "ConvInteger")
    if product is None:
        return False
    a, b, a_zero, b_zero = _padded(product, 4)
    a_scale, b_scale = scales.inputs
    source = editor.producer(a, "DynamicQuantizeLinear", "QuantizeLinear")
    if source and b_scale in (*source.inputs[1:], *source.outputs):
        a_scale, b_scale = b_scale, a_scale
    op = product.op.removesuffix("Integer")
    fits = _is_vector if op == "MatMul" else is_per_tensor
    if not is_per_tensor(editor, a_scale) or not fits(editor, b_scale):
        return False
    if (zeros := editor.constant(b_zero)) and len(zeros.shape) > 1:
        return False
    operands = [
        real(editor, product, a, Coding(a_scale, a_zero)),
        real(editor, product, b, Coding(b_scale, b_zero, -1 if op == "MatMul" else 0)),
    ]
    editor.add(product, op, operands + biases, node.outputs, **product.attributes)
    return True


@_rewrites("Add")
def _detached_bias(editor: Editor, node: Node) -> bool:
    """ConvInteger has no bias, so quantisers add it to the result."""
    value, term = _padded(node, 2)
    conv = editor.producer(value, "Conv")
    if conv is None or conv.inputs[2:] or not editor.is_new(conv.inputs[1]):
        return False
    weight, name = editor.constant(conv.inputs[1]), _per_channel(editor, term, conv)
    bias = editor.constant(name)
    if not weight or not bias or bias.shape != weight.shape[:1]:
        return False
    editor.add(conv, "Conv", [*conv.inputs, name], node.outputs, **conv.attributes)
    return True


def _float_bias(editor: Editor, name: str, conv: Node, scales: Node) -> str | None:
    """The `bias` of `Cast(Floor(bias / scales))`, laid along the channels."""
    cast = editor.producer(_per_channel(editor, name, conv), "Cast")
    floor = cast and editor.producer(cast.inputs[0], "Floor", "Round")
    quotient = floor and editor.producer(floor.inputs[0], "Div")
    if not quotient or quotient.inputs[1:] != scales.outputs:
        return None
    bias = editor.constant(quotient.inputs[0])
    return quotient.inputs[0] if bias and len(bias.shape) == 1 else None


def _per_channel(editor: Editor, name: str, conv: Node) -> str:
    """The `x` of a `Reshape(x, [1, -1, 1, ...])` that fits `conv`, or nothing."""
    reshape = editor.producer(name, "Reshape")
    shape = reshape and editor.constant(reshape.inputs[-1])
    sizes = shape.read().tolist() if shape else []
    weight = editor.constant(conv.inputs[1])
    fits = (
        weight and len(sizes) == len(weight.shape) and {*sizes[:1], *sizes[2:]} == {1}
    )
    return reshape.inputs[0] if reshape and fits else ""


@_rewrites("MatMulNBits")
def _matmul_n_bits(editor: Editor, node: Node) -> bool:
    x, *names, bias = _padded(node, 6)
    get, scales = node.attributes.get, editor.constant(names[1])
    shape, bits, size = (get("N", 0), get("K", 0)), get("bits", 4), get("block_size", 0)
    if not scales or not all(shape) or bits not in (2, 4, 8) or get("weight_prepacked"):
        return False
    unpack = partial(unpack_weight, shape=shape, bits=bits, block_size=size)
    variant = shape, bits, size
    weight = derived(
        editor,
        names,
        lambda *parts: unpack(*parts).T,
        shape[::-1],
        scales.dtype,
        variant,
    )
    return weight is not None and _linear(editor, node, x, weight, bias)


@_rewrites("GatherBlockQuantized")
def _gather(editor: Editor, node: Node) -> bool:
    table, indices, *rest = _padded(node, 4)
    codes, scales, get = (
        editor.constant(table),
        editor.constant(rest[0]),
        node.attributes.get,
    )
    if not codes or not scales or not codes.shape:
        return False
    bits = get("bits", 4) if codes.dtype == torch.uint8 and not codes.narrow else None
    axis, block_axis = get("gather_axis", 0), get("quantize_axis", 1)
    size, shape = get("block_size", 128), list(codes.shape)
    shape[-1] *= 8 // (bits or 8)

    def recipe(data: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        every = torch.arange(data.shape[axis], device="cpu")
        return gather_quantized(
            data,
            every,
            *parts,
            block_size=size,
            bits=bits,
            axis=axis,
            block_axis=block_axis,
        )

    variant = bits, block_axis, size
    weight = derived(editor, [table, *rest], recipe, shape, scales.dtype, variant)
    if weight:
        editor.add(node, "Gather", [weight, indices], node.outputs, axis=axis)
    return weight is not None


@_rewrites("DequantizePacked")
def _packed(editor: Editor, node: Node) -> bool:
    name, shape = node.attributes.get("format", ""), node.attributes.get("shape", ())
    layout = block_format(name, shape)
    dtype = torch_dtype(node.attributes.get("output_dtype", T.FLOAT))

    def recipe(data: torch.Tensor) -> torch.Tensor:
        tables = [codebook(layout.codebook).read()] if layout.codebook else []
        return layout.decode(data.reshape(-1, layout.size).long(), *tables).reshape(
            shape
        )

    if weight := derived(
        editor, node.inputs, recipe, shape, dtype, (name, shape, dtype)
    ):
        editor.aliases[node.outputs[0]] = weight
    return weight is not None


@_rewrites("DynamicQuantizeLSTM")
def _lstm(editor: Editor, node: Node) -> bool:
    inputs = _padded(node, 12)

    def recipe(codes: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        scale, zero = (part.float().reshape(len(codes), 1, -1) for part in parts)
        return ((codes - zero) * scale).transpose(1, 2)

    for slot, first in ((1, 8), (2, 10)):
        names, codes = (
            [inputs[slot], *inputs[first : first + 2]],
            editor.constant(inputs[slot]),
        )
        if not codes or len(codes.shape) != 3:
            return False
        shape = codes.shape[0], codes.shape[2], codes.shape[1]
        inputs[slot] = (
            derived(editor, names, recipe, shape, torch.float32, "LSTM") or ""
        )
    if not (inputs[1] and inputs[2]):
        return False
    editor.add(node, "LSTM", inputs[:8], node.outputs, **node.attributes)
    return True


def _linear(editor: Editor, node: Node, x: str, weight: str, bias: str) -> bool:
    y = editor.add(node, "MatMul", [x, weight], [] if bias else node.outputs)
    if bias:
        editor.add(node, "Add", [y, bias], node.outputs)
    return True


def _bias(editor: Editor, name: str, a: str, b: str, alpha: float) -> str | None:
    """An int32 bias, whose step is the product of the scales `a` and `b`."""
    codes, scales = editor.constant(name), editor.constant(b)
    if codes is None or scales is None:
        return None
    shape = torch.broadcast_shapes(codes.shape, scales.shape)

    def recipe(steps: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return steps * (alpha * x.reshape(()) * y)

    return derived(editor, [name, a, b], recipe, shape, torch.float32, ("bias", alpha))


def _is_vector(editor: Editor, scale: str) -> bool:
    """Whether DequantizeLinear can express this scale."""
    data = editor.constant(scale)
    return is_per_tensor(editor, scale) or bool(data and len(data.shape) == 1)


def _padded(node: Node, count: int) -> list[str]:
    return [*node.inputs, *[""] * count][:count]
