"""Brings back the ReLU or Clip that a quantiser folded into a value's range.

Quantising saturates, so quantisers drop an activation whose bounds are the range's.
Other ranges only record what the calibration data reached, and aren't enforced.
"""

import math

import torch
from onnx import TensorProto as T

from onnx2fx.dequantize.editor import Editor
from onnx2fx.reader.dtypes import ONNX_TYPES, bit_width, torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored

_BOUNDED = ("Clip", "Sigmoid", "HardSigmoid", "Softmax", "Tanh")
# Operators whose results stay within the range of their first input.
_RANGE_KEEPING = (
    *("Identity", "Cast", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("Slice", "Split", "Gather", "MaxPool", "AveragePool", "GlobalAveragePool"),
    "CastLike",
)


def integer_type(editor: Editor, quantiser: Node) -> tuple[torch.dtype, int] | None:
    """The dtype and the bits of what a QuantizeLinear makes, if they are integers."""
    to = quantiser.attributes.get("output_dtype") or T.UINT8
    if any(quantiser.inputs[2:]):
        if (zero := editor.constant(quantiser.inputs[2])) is None:
            return None
        to = zero.narrow or ONNX_TYPES[zero.dtype]
    dtype = torch_dtype(to)
    return None if dtype.is_floating_point else (dtype, bit_width(to))


def clipped(editor: Editor, quantiser: Node) -> str:
    """The input of a QuantizeLinear, with any activation that its range implies."""
    value, scale, zero, *_ = *quantiser.inputs, "", ""
    found, scales = integer_type(editor, quantiser), editor.constant(scale)
    if found is None:
        return value
    dtype, bits = found
    lowest = -(2 ** (bits - 1)) if dtype.is_signed else 0
    stored = editor.constant(zero)
    zeros = stored.read().long() if stored else torch.zeros((), device="cpu")
    origin = _origin(editor, value)
    if scales and scales.numel == 1 and not _is_bounded(editor, origin):
        step = float(scales.read().float())
        width, low = step * (2**bits - 1), step * (lowest - int(zeros))
        # Calibration gives a round width only by reaching both bounds of a Clip.
        if width >= 0.5 and math.isclose(width, round(width * 2) / 2, rel_tol=1e-5):
            bounds = [
                _bound(editor, quantiser, b) for b in (low, low + round(width, 1))
            ]
            return editor.add(quantiser, "Clip", [value, *bounds])
    if (zeros == lowest).all() and not _is_positive(editor, origin):
        return editor.add(quantiser, "Relu", [value])
    return value


def _origin(editor: Editor, name: str) -> str:
    while node := editor.producer(name, *_RANGE_KEEPING):
        name = node.inputs[0]
    return name


def _is_bounded(editor: Editor, name: str) -> bool:
    return editor.producer(name, *_BOUNDED) is not None


def _is_positive(editor: Editor, name: str, depth: int = 4) -> bool:
    """Whether the value provably has no negative element."""
    name = _origin(editor, name)
    if depth and (node := editor.producer(name, "Add", "Mul", "Concat")):
        return all(_is_positive(editor, each, depth - 1) for each in node.inputs)
    if (clip := editor.producer(name, "Clip")) and clip.inputs[1:]:
        low = editor.constant(_origin(editor, clip.inputs[1]))
        return low is not None and float(low.read()) >= 0
    return bool(editor.producer(name, "Relu", "Sigmoid", "HardSigmoid", "Softmax"))


def _bound(editor: Editor, quantiser: Node, number: float) -> str:
    data = Stored.of(torch.tensor(number, device="cpu"), "bound")
    return editor.add(quantiser, "CastLike", [editor.store(data), quantiser.inputs[0]])
