"""Keras 3 through tf2onnx, and what other tools make of those files."""

from torch import nn

from model_checks.comparisons import Comparison, largest_difference
from model_checks.expectations import (
    as_in_the_readme,
    at_most,
    fused,
    nothing_frozen,
    one_attention_call,
    recurrent,
)
from model_checks.registry import Origin, check
from model_checks.toolkit.edits import erfc_as_erf
from model_checks.toolkit.elsewhere import export_elsewhere
from model_checks.toolkit.runtime import saved_feeds

KERAS = Origin("Keras 3, tf2onnx", "random", light=True, exporter="tensorflow")
QUANTISER = Origin("Keras 3, tf2onnx, onnxruntime's quantiser", "random", light=True)
TRANSFORMER = nothing_frozen, at_most(130), fused, one_attention_call

# The probabilities are quantised too, in steps of 1/255.
ONE_STEP = Comparison(
    largest_difference, 1.5 / 255, "one step, and node by node", node_by_node=True
)


def _layers(*layers):
    return nothing_frozen, recurrent(*layers), at_most(90)


@check("keras_mobilenetv2", KERAS, nothing_frozen, at_most(150), net="mobilenetv2")
@check(
    "keras_resnet50",
    KERAS,
    nothing_frozen,
    at_most(150),
    as_in_the_readme,
    net="resnet50",
)
@check("keras_unet", KERAS, nothing_frozen, net="unet")
@check("keras_bilstm_text", KERAS, *_layers(nn.LSTM, nn.LSTM), net="bilstm_text")
@check("keras_masked_lstm", KERAS, *_layers(nn.LSTM), net="masked_lstm")
@check("keras_conv_gru", KERAS, *_layers(nn.GRU, nn.GRU), net="conv_gru")
def keras(path, net):
    return export_elsewhere(path, KERAS, "keras_nets", net)


@check("keras_transformer", KERAS, *TRANSFORMER)
def keras_transformer(path):
    feeds = keras(path, "transformer")
    erfc_as_erf(path, path.with_name("oracle.onnx"))
    return feeds


@check("keras_transformer_erf", KERAS, *TRANSFORMER, base="keras_transformer")
def keras_transformer_erf(path, base):
    erfc_as_erf(base / "model.onnx", path)
    return saved_feeds(base)


@check(
    "mobilenetv2_qdq",
    QUANTISER,
    at_most(300),
    compare=ONE_STEP,
    base="keras_mobilenetv2",
    form="QDQ",
)
@check(
    "mobilenetv2_qop",
    QUANTISER,
    at_most(300),
    compare=ONE_STEP,
    base="keras_mobilenetv2",
    form="QOperator",
)
def quantised(path, base, form):
    import onnx
    from onnxruntime import quantization

    from onnx2fx.verification.saturation import make_weights_unsigned

    feeds = saved_feeds(base)

    class Reader(quantization.CalibrationDataReader):
        unread = iter(feeds)

        def get_next(self):
            return next(self.unread, None)

    quantization.quantize_static(
        base / "model.onnx",
        path,
        Reader(),
        quant_format=quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    twin = onnx.load(path)
    make_weights_unsigned(twin.graph)  # or onnxruntime's sums saturate on some CPUs
    onnx.save(twin, path.with_name("oracle.onnx"))
    return feeds
