from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onnx2fx.runtime.quantization import dynamic_linear
from onnx2fx.runtime.recurrent import lstm


def quantized_lstm(
    x: Tensor,
    weight_ih: Sequence[Tensor],
    weight_hh: Sequence[Tensor],
    bias: Tensor | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    """An LSTM whose weights are (codes, scale, zero point), each by direction."""
    ih, hh = list(zip(*weight_ih, strict=True)), list(zip(*weight_hh, strict=True))
    return lstm(x, ih, hh, bias, linear=lambda x, w: dynamic_linear(x, *w), **settings)
