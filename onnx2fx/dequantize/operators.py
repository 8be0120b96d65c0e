"""The float form of each quantised operator. A rewrite declines by returning False."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from onnx import TensorProto as T

from onnx2fx.dequantize.draft import Draft, plain_name
from onnx2fx.dequantize.values import Coding, derived, is_per_tensor, real
from onnx2fx.lower.integer_products import per_channel, scaled_product
from onnx2fx.ops.microsoft.quantized import BNB4_TYPES
from onnx2fx.ops.packing import block_format, codebook
from onnx2fx.reader import requantize
from onnx2fx.reader.dtypes import bit_width, torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.reader.recipes import Inverse
from onnx2fx.runtime.bnb import unpack_bnb4
from onnx2fx.runtime.packing import gather_quantized, unpack_weight

Rewrite = Callable[[Draft, Node], bool]
REWRITES: dict[str, Rewrite] = {}
_QUANTISER_SETTINGS = ("block_size", "accuracy_level")


def _rewrites(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(ops, function))
        return function

    return register


@_rewrites("DequantizeLinear")
def _dequantize(draft: Draft, node: Node) -> bool:
    dtype = node.attributes.get("output_dtype", 0)
    coding = replace(Coding.of(node), output_dtype=dtype)
    draft.aliases[node.outputs[0]] = real(draft, node, node.inputs[0], coding)
    return True


@_rewrites("QLinearAdd", "QLinearMul", "QLinearMatMul")
@_rewrites("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearWhere")
@_rewrites("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearConcat")
def _between_scales(draft: Draft, node: Node) -> bool:
    """Each operand comes with its scale and zero point, and so does the result."""
    op, inputs = node.op.removeprefix("QLinear"), list(node.inputs)
    attributes, first = dict(node.attributes), inputs[: op == "Where"]
    inputs = inputs[2:] + inputs[:2] if op == "Concat" else inputs[len(first) :]
    if len(inputs) % 3 != 2 or not inputs[-1] or attributes.pop("channels_last", 0):
        return False
    scales = [*inputs[1:-2:3], inputs[-2]]
    if not all(_is_vector(draft, s) for s in scales[:-1]):
        return False
    if not is_per_tensor(draft, scales[-1]):
        return False
    # Only MatMul has several scales: one per row on the left, per column on the right.
    operands = [
        real(
            draft,
            node,
            inputs[i],
            Coding(inputs[i + 1], inputs[i + 2], -1 if i else -2),
        )
        for i in range(0, len(inputs) - 2, 3)
    ]
    opset = attributes.pop("opset", None)
    if op == "Softmax":
        attributes.setdefault("axis", -1)
    y = draft.add(node, op, first + operands, **attributes)
    if opset:
        draft.nodes[-1].opset = opset
    draft.add(node, "QuantizeLinear", [y, *inputs[-2:]], node.outputs)
    return True


@_rewrites("QLinearConv", "QGemm")
def _with_integer_bias(draft: Draft, node: Node) -> bool:
    x, x_scale, x_zero, w, w_scale, w_zero, *rest = _padded(node, 9)
    attributes = node.attributes
    if node.op == "QGemm":
        op, axis = "Gemm", 0 if attributes.get("transB") else 1
        bias, y_scale, y_zero = rest
    else:
        op, axis = "Conv", 0
        y_scale, y_zero, bias = rest
    if not is_per_tensor(draft, x_scale) or not _is_vector(draft, w_scale):
        return False
    biases = [_bias(draft, bias, x_scale, w_scale, attributes.get("alpha", 1))]
    if bias and not biases[0]:
        return False
    operands = [
        real(draft, node, x, Coding(x_scale, x_zero)),
        real(draft, node, w, Coding(w_scale, w_zero, axis)),
        *filter(None, biases),
    ]
    y = draft.add(node, op, operands, [] if y_scale else node.outputs, **attributes)
    if y_scale:
        draft.add(node, "QuantizeLinear", [y, y_scale, y_zero], node.outputs)
    return True


@_rewrites("DynamicQuantizeMatMul")
def _dynamic_matmul(draft: Draft, node: Node) -> bool:
    x, w, scale, zero, bias = _padded(node, 5)
    if not _is_vector(draft, scale):
        return False
    return _linear(draft, node, x, real(draft, node, w, Coding(scale, zero, -1)), bias)


@_rewrites("MatMulIntegerToFloat")
def _matmul_to_float(draft: Draft, node: Node) -> bool:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = _padded(node, 7)
    if not is_per_tensor(draft, a_scale) or not _is_vector(draft, b_scale):
        return False
    left = real(draft, node, a, Coding(a_scale, a_zero))
    right = real(draft, node, b, Coding(b_scale, b_zero, -1))
    return _linear(draft, node, left, right, bias)


@_rewrites("Mul")
def _scaled_product(draft: Draft, node: Node) -> bool:
    if (found := scaled_product(draft, node)) is None:
        return False
    product, a_scale, b_scale = found.product, found.a_scale, found.b_scale
    a, b, a_zero, b_zero = _padded(product, 4)
    op = product.op.removesuffix("Integer")
    fits = _is_vector if op == "MatMul" else is_per_tensor
    if not is_per_tensor(draft, a_scale) or not fits(draft, b_scale):
        return False
    if (zeros := draft.constant(b_zero)) and len(zeros.shape) > 1:
        return False
    operands = [
        real(draft, product, a, Coding(a_scale, a_zero)),
        real(draft, product, b, Coding(b_scale, b_zero, -1 if op == "MatMul" else 0)),
    ]
    biases = [found.bias] if found.bias else []
    draft.add(product, op, operands + biases, node.outputs, **product.attributes)
    return True


@_rewrites("Add")
def _detached_bias(draft: Draft, node: Node) -> bool:
    """ConvInteger has no bias, so quantisers add it to the result."""
    value, term = _padded(node, 2)
    conv = draft.producer(value, "Conv")
    if conv is None or conv.inputs[2:] or not draft.is_new(conv.inputs[1]):
        return False
    weight, name = draft.constant(conv.inputs[1]), per_channel(draft, term, conv)
    bias = draft.constant(name)
    if not weight or not bias or bias.shape != weight.shape[:1]:
        return False
    draft.add(conv, "Conv", [*conv.inputs, name], node.outputs, **conv.attributes)
    return True


@_rewrites("MatMulNBits")
def _matmul_n_bits(draft: Draft, node: Node) -> bool:
    x, *names, bias = _padded(node, 6)
    get = node.attributes.get
    shape, bits, size = (get("N", 0), get("K", 0)), get("bits", 4), get("block_size", 0)
    if get("weight_prepacked"):
        return False
    if weight := _unpacked(draft, names, shape, bits, size):
        _linear(draft, node, x, draft.add(node, "Transpose", [weight]), bias)
    return weight is not None


def _unpacked(
    draft: Draft, names: list[str], shape: tuple[int, int], bits: int, size: int
) -> str | None:
    """One matrix for a head and an embedding, which read the codes in two shapes."""
    names = [_unreshaped(draft, name) for name in [*names, ""][:4]]
    scales = draft.constant(names[1])
    if not scales or not all(shape) or bits not in (2, 4, 8):
        return None

    def unpack(codes: torch.Tensor, scale: torch.Tensor, *rest: Any) -> torch.Tensor:
        rows = scale.numel() * shape[0] // max(scales.numel, 1)
        return unpack_weight(
            codes, scale, *rest, shape=(rows, shape[1]), bits=bits, block_size=size
        )

    inverse = partial(requantize.packed_rows, bits=bits, block_size=size)
    variant, packed = (shape, bits, size), not names[3]
    return derived(
        draft, names, unpack, shape, scales.dtype, variant, inverse, packed=packed
    )


def _unreshaped(draft: Draft, name: str) -> str:
    view = draft.producer(name, "Reshape")
    return view.inputs[0] if view else name


def _static_shape(draft: Draft, name: str) -> tuple[int, ...]:
    """Of a stored tensor, or of its reshape to stored sizes. Empty if unknown."""
    data, view = (
        draft.constant(_unreshaped(draft, name)),
        draft.producer(name, "Reshape"),
    )
    if not (data and view):
        return data.shape if data else ()
    sizes = draft.constant(view.inputs[-1])
    shape = sizes.read().flatten().tolist() if sizes and view.inputs[1:] else [0]
    known = math.prod(size for size in shape if size != -1)
    shape = [data.numel // max(known, 1) if size == -1 else size for size in shape]
    fits = math.prod(shape) == data.numel and min(shape, default=0) > 0
    return tuple(shape) if fits else ()


@_rewrites("GatherBlockQuantized")
def _gather(draft: Draft, node: Node) -> bool:
    table, indices, *rest = _padded(node, 4)
    stated, table = _static_shape(draft, table), _unreshaped(draft, table)
    codes, scales = draft.constant(table), draft.constant(rest[0])
    if not codes or not scales or not stated:
        return False
    get = node.attributes.get
    bits = get("bits", 4) if codes.dtype == torch.uint8 and not codes.narrow else None
    axis, block_axis = get("gather_axis", 0), get("quantize_axis", 1)
    size, shape = get("block_size", 128), list(stated)
    shape[-1] *= 8 // (bits or 8)

    def recipe(data: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        every = torch.arange(stated[axis], device="cpu")
        return gather_quantized(
            data.reshape(stated),
            every,
            *parts,
            block_size=size,
            bits=bits,
            axis=axis,
            block_axis=block_axis,
        )

    names, variant = [table, *rest], (bits, block_axis, size, stated)
    if bits and size and len(shape) == 2 and block_axis in (1, -1):
        weight = _unpacked(draft, names, (shape[0], shape[1]), bits, size)
    else:
        function: Inverse = requantize.packed_table if bits else requantize.linear
        width = bit_width(codes.narrow) if codes.narrow else bits
        block = size or shape[block_axis]
        inverse = partial(function, axis=block_axis, block_size=block, bits=width)
        weight = derived(draft, names, recipe, shape, scales.dtype, variant, inverse)
    if weight:
        draft.add(node, "Gather", [weight, indices], node.outputs, axis=axis)
    return weight is not None


@_rewrites("DequantizePacked")
def _packed(draft: Draft, node: Node) -> bool:
    name, shape = node.attributes.get("format", ""), node.attributes.get("shape", ())
    layout = block_format(name, shape)
    dtype = torch_dtype(node.attributes.get("output_dtype", T.FLOAT))

    def recipe(data: torch.Tensor) -> torch.Tensor:
        tables = [codebook(layout.codebook).read()] if layout.codebook else []
        return layout.decode(data.reshape(-1, layout.size).long(), *tables).reshape(
            shape
        )

    if weight := derived(
        draft, node.inputs, recipe, shape, dtype, (name, shape, dtype)
    ):
        draft.aliases[node.outputs[0]] = weight
    return weight is not None


@_rewrites("MatMulBnb4")
def _matmul_bnb4(draft: Draft, node: Node) -> bool:
    x, *names = _padded(node, 3)
    get, absmax = node.attributes.get, draft.constant(names[1])
    shape, size = (get("N", 0), get("K", 0)), get("block_size", 0)
    kind = BNB4_TYPES.get(get("quant_type", -1))
    if not (absmax and kind and all(shape) and size):
        return False
    unpack = partial(unpack_bnb4, shape=shape, block_size=size, quant_type=kind)
    inverse = partial(requantize.bnb4, block_size=size, quant_type=kind)
    variant = shape, size, kind
    weight = derived(draft, names, unpack, shape, absmax.dtype, variant, inverse)
    if weight and get("transB", 1):
        weight = draft.add(node, "Transpose", [weight])
    return weight is not None and _linear(draft, node, x, weight, "")


@_rewrites("QMoE")
def _experts(draft: Draft, node: Node) -> bool:
    inputs, attributes = _padded(node, 14), dict(node.attributes)
    bits = attributes.pop("expert_weight_bits", 4)
    is_prepacked = attributes.pop("weights_prepacked", 0) == 1
    if (
        attributes.pop("quant_type", "int") != "int"
        or is_prepacked
        or any(node.inputs[14:])
    ):
        return False
    floats = inputs[:2]
    for index in range(3):
        codes, scales, bias = inputs[2 + 3 * index : 5 + 3 * index]
        own = attributes.pop(f"fc{index + 1}_expert_weight_bits", bits)
        weight = codes and _of_experts(draft, [codes, scales, inputs[11 + index]], own)
        if weight is None:
            return False
        floats += [weight, bias]
    kept = {k: v for k, v in attributes.items() if k not in _QUANTISER_SETTINGS}
    return _float_twin(draft, replace(node, attributes=kept), floats)


def _of_experts(draft: Draft, names: list[str], bits: int) -> str | None:
    codes, scales = draft.constant(names[0]), draft.constant(names[1])
    if not (codes and scales and codes.numel) or len(codes.shape) != 3:
        return None
    if bits not in (2, 4, 8) or (names[2] and len(scales.shape) != 3):
        return None
    count, rows, columns = *codes.shape[:2], codes.shape[2] * 8 // bits
    size = count * rows * columns // max(scales.numel, 1)
    stacked = count * rows, columns
    unpack = partial(unpack_weight, shape=stacked, bits=bits, block_size=size)
    inverse = partial(requantize.packed_rows, bits=bits, block_size=size)
    shape = count, rows, columns
    return derived(draft, names, unpack, shape, scales.dtype, bits, inverse)


@_rewrites("QAttention")
def _attention(draft: Draft, node: Node) -> bool:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = _padded(node, 9)
    if not is_per_tensor(draft, x_scale) or not _is_vector(draft, w_scale):
        return False
    x = real(draft, node, x, Coding(x_scale, x_zero))
    w = real(draft, node, w, Coding(w_scale, w_zero, -1))
    return _float_twin(draft, node, [x, w, bias, mask, past])


@_rewrites("QEmbedLayerNormalization")
def _embed_layer_norm(draft: Draft, node: Node) -> bool:
    inputs = _padded(node, 18)
    parts = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    floats = [
        w and real(draft, node, w, Coding(scale, zero)) for w, scale, zero in parts
    ]
    return _float_twin(draft, node, [*inputs[:2], *floats, inputs[7]])


def _float_twin(draft: Draft, node: Node, inputs: list[str]) -> bool:
    op, name = node.op.removeprefix("Q"), plain_name(node.name)
    protos = {k: v for k, v in node.attribute_protos.items() if k in node.attributes}
    draft.keep(replace(node, name=name, op=op, inputs=inputs, attribute_protos=protos))
    return True


@_rewrites("DynamicQuantizeLSTM")
def _lstm(draft: Draft, node: Node) -> bool:
    inputs = _padded(node, 12)

    def recipe(codes: torch.Tensor, *parts: torch.Tensor) -> torch.Tensor:
        scale, zero = (part.float().reshape(len(codes), 1, -1) for part in parts)
        return ((codes - zero) * scale).transpose(1, 2)

    for slot, first in ((1, 8), (2, 10)):
        names, codes = (
            [inputs[slot], *inputs[first : first + 2]],
            draft.constant(inputs[slot]),
        )
        if not codes or len(codes.shape) != 3:
            return False
        shape = codes.shape[0], codes.shape[2], codes.shape[1]
        inputs[slot] = (
            derived(
                draft, names, recipe, shape, torch.float32, "LSTM", requantize.gates
            )
            or ""
        )
    if not (inputs[1] and inputs[2]):
        return False
    draft.add(node, "LSTM", inputs[:8], node.outputs, **node.attributes)
    return True


def _linear(draft: Draft, node: Node, x: str, weight: str, bias: str) -> bool:
    y = draft.add(node, "MatMul", [x, weight], [] if bias else node.outputs)
    if bias:
        draft.add(node, "Add", [y, bias], node.outputs)
    return True


def _bias(draft: Draft, name: str, a: str, b: str, alpha: float) -> str | None:
    """An int32 bias, whose step is the product of the scales `a` and `b`."""
    codes, scales = draft.constant(name), draft.constant(b)
    if codes is None or scales is None:
        return None
    shape = torch.broadcast_shapes(codes.shape, scales.shape)

    def recipe(steps: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return steps * (alpha * x.reshape(()) * y)

    inverse = partial(requantize.bias, alpha=alpha) if shape == codes.shape else None
    names, variant = [name, a, b], ("bias", alpha)
    return derived(draft, names, recipe, shape, torch.float32, variant, inverse, axis=0)


def _is_vector(draft: Draft, scale: str) -> bool:
    """Whether DequantizeLinear can express this scale."""
    data = draft.constant(scale)
    return is_per_tensor(draft, scale) or bool(data and len(data.shape) == 1)


def _padded(node: Node, count: int) -> list[str]:
    return [*node.inputs, *[""] * count][:count]
