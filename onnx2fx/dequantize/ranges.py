"""Brings back the ReLU or Clip that a quantiser folded into a value's range.

Quantising saturates, so quantisers drop an activation whose bounds are the range's.
Other ranges only record what the calibration data reached, and aren't enforced.
"""

import math

import torch
from onnx import TensorProto as T

from onnx2fx.dequantize.draft import Draft
from onnx2fx.reader.dtypes import ONNX_TYPES, bit_width, torch_dtype
from onnx2fx.reader.model import Node
from onnx2fx.reader.stored import Stored

Interval = tuple[float, float]

_ANYTHING = -math.inf, math.inf
# ReLU6, and the unit clips. A range that is learned, or averaged over batches, only
# approaches their bounds: TFLite's usual one for ReLU6 ends at 5.99976.
_USUAL_CLIPS = (0.0, 6.0), (0.0, 1.0), (-1.0, 1.0)
_SLACK = 0.01  # as a share of the width
_RESULTS: dict[str, Interval] = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0, 1)),
    "Relu": (0, math.inf),
    "Tanh": (-1, 1),
    "LogSoftmax": (-math.inf, 0),
}
# Operators whose results stay within the range of their first input.
_RANGE_KEEPING = (
    *("Identity", "Cast", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
    *("Slice", "Split", "Gather", "MaxPool", "AveragePool", "GlobalAveragePool"),
    *("CastLike", "ReduceMean", "ReduceMax", "GlobalMaxPool"),
)


def integer_type(draft: Draft, quantiser: Node) -> tuple[torch.dtype, int] | None:
    """The dtype and the bits of what a QuantizeLinear makes, if they are integers."""
    to = quantiser.attributes.get("output_dtype") or T.UINT8
    if any(quantiser.inputs[2:]):
        if (zero := draft.constant(quantiser.inputs[2])) is None:
            return None
        to = zero.narrow or ONNX_TYPES[zero.dtype]
    dtype = torch_dtype(to)
    return None if dtype.is_floating_point else (dtype, bit_width(to))


def clipped(draft: Draft, quantiser: Node) -> str:
    """The input of a QuantizeLinear, with any activation that its range implies."""
    value, scale, zero, *_ = *quantiser.inputs, "", ""
    found, scales = integer_type(draft, quantiser), draft.constant(scale)
    if found is None:
        return value
    dtype, bits = found
    lowest = -(2 ** (bits - 1)) if dtype.is_signed else 0
    highest = lowest + 2**bits - 1
    stored = draft.constant(zero)
    zeros = stored.read().long() if stored else torch.zeros((), device="cpu")
    least, most = _interval(draft, value)
    if scales and scales.numel == 1:
        step = float(scales.read().float())
        low, high = (step * (code - int(zeros)) for code in (lowest, highest))
        # A symmetric range has a half that a ReLU's results never reach.
        clip = _clip(low, high, step) or (least >= 0 > low and _usual_clip(0, high))
        if clip and (least < clip[0] - step or most > clip[1] + step):
            bounds = [_bound(draft, quantiser, bound) for bound in clip]
            return draft.add(quantiser, "Clip", [value, *bounds])
    if (zeros == lowest).all() and least < 0:
        return draft.add(quantiser, "Relu", [value])
    if (zeros == highest).all() and most > 0:
        return draft.add(quantiser, "Clip", [value, "", _bound(draft, quantiser, 0.0)])
    return value


def _clip(low: float, high: float, step: float) -> Interval | None:
    """The bounds of the Clip that this range evidently comes from."""
    if usual := _usual_clip(low, high):
        return usual
    # Calibration gives a round width only by reaching both bounds of a Clip.
    width = _nearest_half(high - low)
    if not width or not math.isclose(high - low, width, rel_tol=5e-5):
        return None
    # The range has moved by up to half a step, to give zero a code of its own.
    if abs(low - _nearest_half(low)) <= 0.501 * step:
        low = _nearest_half(low)
    return low, low + width


def _usual_clip(low: float, high: float) -> Interval | None:
    for start, end in _USUAL_CLIPS:
        if max(abs(low - start), abs(high - end)) <= _SLACK * (end - start):
            return start, end
    return None


def _nearest_half(number: float) -> float:
    return round(number * 2) / 2 if math.isfinite(number) else 0.0


def _interval(draft: Draft, name: str, depth: int = 4) -> Interval:
    """Bounds that the value provably keeps."""
    name = _origin(draft, name)
    if node := draft.producer(name, *_RESULTS):
        return _RESULTS[node.op]
    if node := draft.producer(name, "Clip"):
        return _limit(draft, node, "min"), _limit(draft, node, "max")
    if not depth or not (node := draft.producer(name, "Add", "Mul", "Concat")):
        return _ANYTHING
    parts = [_interval(draft, each, depth - 1) for each in node.inputs]
    lows, highs = zip(*parts, strict=True)
    if node.op == "Concat":
        return min(lows), max(highs)
    if node.op == "Add":
        return sum(lows), sum(highs)
    return (0, math.prod(highs)) if min(lows) >= 0 else _ANYTHING


def _limit(draft: Draft, clip: Node, end: str) -> float:
    """A Clip's "min" or "max": an attribute before opset 11, and then an input."""
    side = int(end == "max")
    name = [*clip.inputs, "", ""][1 + side]
    data = draft.constant(_origin(draft, name))
    return float(data.read() if data else clip.attributes.get(end, _ANYTHING[side]))


def _origin(draft: Draft, name: str) -> str:
    while node := draft.producer(name, *_RANGE_KEEPING):
        name = node.inputs[0]
    return name


def _bound(draft: Draft, quantiser: Node, number: float) -> str:
    data = Stored.of(torch.tensor(number, device="cpu"), "bound")
    return draft.add(quantiser, "CastLike", [draft.store(data), quantiser.inputs[0]])
