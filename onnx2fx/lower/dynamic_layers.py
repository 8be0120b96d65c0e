"""Dynamically quantised layers, each as one call from floats to floats.

Quantisers share one quantisation between layers, and name it after the layer before.
Repeating it in each keeps codes, scales and zero points out of the signatures.
"""

from collections.abc import Mapping
from typing import Any

import torch

from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import as_tensor, literal
from onnx2fx.ir.values import Tensor, Value, call, constant, info_of
from onnx2fx.lower.integer_products import ScaledProduct
from onnx2fx.reader.stored import Stored
from onnx2fx.runtime import quantization as runtime

_LAYERS: dict[Any, Any] = {
    runtime.integer_matmul: runtime.dynamic_linear,
    runtime.integer_conv: runtime.dynamic_conv,
}


def dynamic_layer(
    found: ScaledProduct, values: Mapping[str, Value], result: Value
) -> Value:
    """One call in place of `result`, which the layer's own nodes computed."""
    codes, weight, x_zero, zero, *_ = *found.product.inputs, "", ""
    source, sums = found.quantiser, values[found.product.outputs[0]]
    if not source or source.outputs != [codes, found.a_scale, x_zero]:
        return result
    if not (isinstance(sums, Tensor) and isinstance(result, Tensor)):
        return result
    # Uneven padding is a step of its own, between the quantisation and the product.
    direct = sums.node.args[0] is active().local(as_tensor(values[codes]).node)
    x, scale = values[source.inputs[0]], values[found.b_scale]
    if not direct or {info_of(x).dtype, result.dtype} != {torch.float32}:
        return result
    shape = info_of(scale).shape
    is_one = shape is not None and dims.product(shape) == 1
    if found.bias and not (is_one and found.rounding == "Floor"):
        return result
    operands = [as_tensor(each) for each in (x, values[weight])]
    operands.append(_scale(scale, operands[1]))
    others = [as_tensor(values[name]) if name else None for name in (zero, found.bias)]
    while others and others[-1] is None:
        others.pop()
    y = call(_LAYERS[sums.node.target], *operands, *others, **sums.node.kwargs)
    _take_over_sizes(y.like(result), sums)
    return y


def _scale(scale: Value, weight: Tensor) -> Tensor:
    """A lone number gets the weight's name, so that layers don't differ in code."""
    if info_of(scale).shape != () or not isinstance(number := literal(scale), float):
        return as_tensor(scale)
    name = weight.stored.name.removesuffix("_quantized") if weight.stored else ""
    data = Stored.of(torch.tensor(number, device="cpu"), f"{name}_scale")
    data.initializer = True
    return constant(data)


def _take_over_sizes(y: Tensor, sums: Tensor) -> None:
    """Reading a size from `sums` would keep that product alive."""
    origins = active().origins
    for axis, dim in enumerate(y.shape or ()):
        if isinstance(dim, dims.Sym) and origins.get(dim, [None])[0] is sums.node:
            origins[dim] = y.node, axis
