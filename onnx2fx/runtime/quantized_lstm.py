from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onnx2fx.runtime.quantization import dynamic_quantize, integer_matmul
from onnx2fx.runtime.recurrent import lstm


def dynamic_linear(x: Tensor, weight: Sequence[Tensor]) -> Tensor:
    """Quantise `x`, and multiply it by a weight of (codes, scale, zero point)."""
    (a, a_scale, a_zero), (b, b_scale, b_zero) = dynamic_quantize(x), weight
    return (integer_matmul(a, b, a_zero, b_zero) * (a_scale * b_scale)).to(x.dtype)


def quantized_lstm(
    x: Tensor,
    weight_ih: Sequence[Tensor],
    weight_hh: Sequence[Tensor],
    bias: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    """An LSTM whose weights are (codes, scale, zero point), each by direction."""
    ih, hh = list(zip(*weight_ih, strict=True)), list(zip(*weight_hh, strict=True))
    return lstm(x, ih, hh, bias, linear=dynamic_linear, **settings)
