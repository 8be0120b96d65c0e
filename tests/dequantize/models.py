"""Small float models, and what onnxruntime's quantisers make of them."""

import logging

import numpy as np
import onnx
from onnxruntime import quantization

from tests.ops.quantized_support import codes, scales
from tests.support import parse, randn


def cnn():
    """Its ReLU and its ReLU6 both matter, and quantisers fold both into a range."""
    model = parse(
        """g (float[N, 3, 8, 8] x) => (float[N, 5] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, "stem.weight", "stem.bias")
            b = Clip (a, low, high)
            c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
            d = Conv <pads = [1, 1, 1, 1], group = 2> (c, "conv.weight", "conv.bias")
            e = Relu (d)
            f = Add (e, c)
            g = Concat <axis = 1> (f, e)
            h = GlobalAveragePool (g)
            i = Flatten (h)
            y = Gemm <transB = 1> (i, "head.weight", "head.bias")
        }""",
        low=np.array(0, np.float32),
        high=np.array(6, np.float32),
        **{
            "stem.weight": randn(4, 3, 3, 3),
            "stem.bias": randn(4),
            "conv.weight": randn(4, 2, 3, 3) / 4,
            "conv.bias": randn(4, seed=1),
            "head.weight": randn(5, 8) / 4,
            "head.bias": randn(5),
        },
    )
    return _named(model), {"x": randn(4, 3, 8, 8)}


def text_model():
    model = parse(
        """g (int64[N, T] ids) => (float[N, T, 32] y) {
            a = Gather ("embed.weight", ids)
            b = MatMul (a, "up.weight")
            c = Add (b, "up.bias")
            d = Sigmoid (c)
            e = MatMul (a, "gate.weight")
            f = Mul (d, e)
            y = MatMul (f, "down.weight")
        }""",
        opset=21,
        **{
            "embed.weight": randn(20, 32),
            "up.weight": randn(32, 48) / 6,
            "up.bias": randn(48),
            "gate.weight": randn(32, 48, seed=1) / 6,
            "down.weight": randn(48, 32) / 6,
        },
    )
    return _named(model), {"ids": abs(randn(4, 9) * 9).astype("int64") % 20}


def conv_with_integer_bias(last="factor"):
    """As older versions of the dynamic quantiser write a Conv."""
    model = parse(
        f"""g (float[N, 2, T] x) => (y) {{
            a, scale, zero = DynamicQuantizeLinear (x)
            sums = ConvInteger <pads = [1, 1]> (a, w, zero, w_zero)
            factor = Mul (scale, w_scale)
            steps = Div (bias, factor)
            whole = Floor (steps)
            offsets = Cast <to = 6> (whole)
            column = Reshape (offsets, shape)
            total = Add (sums, column)
            wide = Cast <to = 1> (total)
            again = Mul (scale, w_scale)
            other = Mul (scale, scale)
            y = Mul (wide, {last})
        }}""",
        w=codes(np.uint8, 4, 2, 3),
        w_zero=np.uint8(120),
        w_scale=scales(),
        bias=randn(4),
        shape=np.int64([1, -1, 1]),
    )
    return model, {"x": randn(2, 2, 9)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.pending = [feeds]

    def get_next(self):
        return self.pending.pop() if self.pending else None


def quantised(model, feeds, folder, form, **settings):
    """`form` is "dynamic", "QDQ" or "QOperator"."""
    source, target = folder / "float.onnx", folder / "quantised.onnx"
    onnx.save(model, source)
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            settings = {"weight_type": quantization.QuantType.QUInt8, **settings}
            quantization.quantize_dynamic(source, target, **settings)
        else:
            settings["quant_format"] = quantization.QuantFormat[form]
            settings["activation_type"] = quantization.QuantType.QUInt8
            reader = Calibration(feeds)
            quantization.quantize_static(
                source, target, reader, reduce_range=True, **settings
            )
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(target)


def _named(model):
    for node in model.graph.node:
        scope = next((n.partition(".")[0] for n in node.input if "." in n), "")
        node.name = f"/{scope}/{node.op_type}" if scope else f"/{node.output[0]}"
    return model
