"""Layers whose weights are quantised."""

from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.info import Info
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.attention_steps import sizes_of
from onnx2fx.ops.integer import matmul_integer, requantize
from onnx2fx.ops.microsoft import DOMAIN
from onnx2fx.ops.quantization import given
from onnx2fx.ops.recurrent import activation_functions
from onnx2fx.ops.registry import op
from onnx2fx.ops.windows import settings
from onnx2fx.runtime import bnb, packing, quantization, quantized_lstm

BNB4_TYPES = {0: "fp4", 1: "nf4"}
_LSTM_ACTIVATIONS = ("sigmoid", "tanh", "tanh")


@op("MatMulIntegerToFloat", domain=DOMAIN, fold=False)
def matmul_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero)
    factor = a_scale.to(torch.float32) * b_scale.to(torch.float32)
    y = (sums * factor).typed(torch.float32, sums.shape).to(b_scale.dtype)
    return y if bias is None else y + bias


@op("DynamicQuantizeMatMul", domain=DOMAIN, fold=False)
def dynamic_matmul(
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = call(quantization.dynamic_linear, *given(x, b, b_scale, b_zero))
    y.typed(x.dtype, (x @ b).shape)
    return y if bias is None else y + bias


@op("QGemm", domain=DOMAIN, fold=False)
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (a.permute(1, 0) if transA else a), (b.permute(1, 0) if transB else b)
    sums = matmul_integer(a, b, a_zero, b_zero)
    sums = sums if c is None else (sums + c).like(sums)
    factor = (a_scale if alpha == 1 else a_scale * alpha) * b_scale
    if y_scale is None:
        return (sums * factor).typed(torch.float32, sums.shape)
    if y_zero is None:
        raise InvalidModelError("y_scale needs a y_zero_point")
    return requantize(sums, factor / y_scale, y_zero)


@op("MatMulNBits", domain=DOMAIN, fold=False)
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    blocks: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # permits less precision than this has
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked:
        raise UnsupportedError("weight_prepacked is not supported")
    _check_bits(bits)
    if block_size < 1:
        raise InvalidModelError("block_size must be positive")
    size, expected = dims.static(packed.shape), N * -(-K // block_size) * block_size
    if size and dims.product(size) not in (0, expected * bits // 8):
        raise InvalidModelError(f"B of shape {list(size)} doesn't fit K and N")
    operands = given(packed, scales, zero_points, blocks)
    layout = {"shape": (N, K), "bits": bits, "block_size": block_size}
    weight = call(packing.unpack_weight, *operands, **layout)
    return call(F.linear, *given(x, weight.typed(scales.dtype, (N, K)), bias))


@op("MatMulBnb4", domain=DOMAIN, fold=False)
def matmul_bnb4(
    x: Tensor,
    packed: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,  # only chooses a kernel
) -> Tensor:
    if quant_type not in BNB4_TYPES:
        raise InvalidModelError(f"quant_type can't be {quant_type}")
    if block_size < 2 or block_size % 2:
        raise InvalidModelError("block_size must be positive and even")
    for name, data, step in (("B", packed, 2), ("absmax", absmax, block_size)):
        size = dims.static(data.shape)
        if size and dims.product(size) != -(-N * K // step):
            raise InvalidModelError(f"{name} of shape {list(size)} doesn't fit K and N")
    layout = {"block_size": block_size, "quant_type": BNB4_TYPES[quant_type]}
    weight = call(bnb.unpack_bnb4, packed, absmax, shape=(N, K), **layout)
    weight.typed(absmax.dtype, (N, K))
    return call(F.linear, x, weight) if transB else x @ weight


@op("GatherBlockQuantized", domain=DOMAIN, fold=False)
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    packed = table.dtype == torch.uint8 and not table.info.narrow
    axis = table.axis(gather_axis)
    if packed:
        _check_bits(bits)
        if bits < 8 and (axis != 0 or table.axis(quantize_axis) == 0):
            raise InvalidModelError("packed data is gathered along an unblocked axis 0")
    options = settings(
        bits=(bits if packed else None, None),
        axis=(gather_axis, 0),
        block_axis=(quantize_axis, 1),
    )
    operands = given(table, indices, scales, zero_points)
    y = call(packing.gather_quantized, *operands, block_size=block_size, **options)
    if table.shape is None or indices.shape is None:
        return y.typed(scales.dtype)
    sizes = [*table.shape[:-1], dims.mul(table.shape[-1], 8 // bits if packed else 1)]
    return y.typed(scales.dtype, [*sizes[:axis], *indices.shape, *sizes[axis + 1 :]])


@op("DynamicQuantizeLSTM", domain=DOMAIN, fold=False)
def dynamic_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    h0: Tensor | None,
    c0: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    if direction not in ("forward", "reverse", "bidirectional"):
        raise InvalidModelError(f"{direction!r} is not a direction")
    count = 2 if direction == "bidirectional" else 1
    if dims.static(r.shape) not in (None, (count, hidden_size, 4 * hidden_size)):
        raise InvalidModelError("R doesn't fit the direction and hidden_size")
    functions = activation_functions(
        _LSTM_ACTIVATIONS * count, activations, activation_alpha, activation_beta
    )
    options: dict[str, Any] = settings(
        reverse=(direction == "reverse", False),
        activations=(functions, [(name,) for name in _LSTM_ACTIVATIONS * count]),
        clip=(clip, None),
        input_forget=(bool(input_forget), False),
    )
    states = {"lengths": lengths, "h0": h0, "c0": c0, "peepholes": peepholes}
    options |= {name: each for name, each in states.items() if each is not None}
    operands = given(x, (w, w_scale, w_zero), (r, r_scale, r_zero), bias)
    time, batch, _ = sizes_of(x, 3)
    last = Info(x.dtype, (count, batch, hidden_size))
    parts = Info(x.dtype, (time, count, batch, hidden_size)), last, last
    result = call(quantized_lstm.quantized_lstm, *operands, **options)
    return result.typed(parts=parts).unpack(3)


def _check_bits(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported")
