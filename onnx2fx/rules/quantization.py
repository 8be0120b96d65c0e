"""Dynamically quantised layers, each as one call from floats to floats.

Quantisers share one quantisation between layers, and name it after the layer before.
Repeating it in each keeps codes, scales and zero points out of the signatures.
"""

from typing import Any

import torch

from onnx2fx.graph import dims
from onnx2fx.graph.nodes import op_name, target_name
from onnx2fx.graph.values import Tensor, call, constant
from onnx2fx.reader.stored import Stored
from onnx2fx.rules.edit import inputs_of, used_once, wrap
from onnx2fx.rules.engine import Rules
from onnx2fx.rules.pattern import Call, is_number
from onnx2fx.runtime import quantization as runtime

RULES = Rules()
_QUANTIZE = target_name(runtime.dynamic_quantize)
_LAYERS: dict[str, Any] = {
    target_name(runtime.integer_matmul): runtime.dynamic_linear,
    target_name(runtime.integer_conv): runtime.dynamic_conv,
}


@RULES.add(
    lambda sums, x, scale: sums.to(torch.float32) * (Call(_QUANTIZE, (x,))[1] * scale),
    shared=True,
)
def dynamic_layer(sums: Tensor, x: Tensor, scale: Any, root: Tensor) -> Tensor | None:
    bias = None
    if terms := inputs_of(sums, "add"):
        sums, bias = terms[0], _bias(terms[1], root)
        if bias is None or not isinstance(sums, Tensor):
            return None
    function = _LAYERS.get(op_name(sums.node))
    if function is None or not used_once(sums) or x.info.dtype != torch.float32:
        return None
    operands: list[Any] = [*wrap(sums.node.args), None, None]
    codes, weight, x_zero, zero = operands[:4]
    if not (_is_part(codes, x, 0) and _is_part(x_zero, x, 2)):
        return None
    if is_number(scale):
        name = weight.stored.name.removesuffix("_quantized") if weight.stored else ""
        data = Stored.of(torch.tensor(float(scale), device="cpu"), f"{name}_scale")
        data.initializer = True
        scale = constant(data)
    if not isinstance(scale, Tensor) or (bias is not None and not _is_one(scale)):
        return None
    if bias is None:
        coding = (scale,) if zero is None else (scale, zero)
        return call(function, x, weight, *coding, **sums.node.kwargs)
    if function is not runtime.dynamic_conv:
        return None
    return call(function, x, weight, scale, zero, bias, **sums.node.kwargs)


def _is_part(value: Any, x: Tensor, index: int) -> bool:
    """Whether `value` is this item of `dynamic_quantize(x)`."""
    item = inputs_of(value, "getitem")
    source = item and item[1] == index and inputs_of(item[0], _QUANTIZE)
    return bool(source and source[0].node is x.node)


def _is_one(x: Tensor) -> bool:
    return x.shape is not None and dims.product(x.shape) == 1


def _bias(steps: Any, root: Tensor) -> Tensor | None:
    """The vector in `floor(bias / factor)`, where `root` scales by the same factor."""
    shape = steps.shape if isinstance(steps, Tensor) else None
    if not shape or not root.rank or len(shape) < root.rank - 1:
        return None
    channels = shape[1 - root.rank]
    view = inputs_of(steps, "reshape", "unsqueeze", "getitem")
    cast = view and inputs_of(view[0], "to")
    floor = cast and inputs_of(cast[0], "floor")
    quotient = floor and inputs_of(floor[0], "truediv")
    if not quotient or not all(isinstance(each, Tensor) for each in quotient):
        return None
    bias: Tensor = quotient[0]
    fits = bias.shape == (channels,) and dims.product(shape) == channels
    return bias if fits and quotient[1].node in root.node.args else None
