"""A dequantised module's weights are quantised again, in the file's own scheme."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.reader.recipes import Opaque
from onnx2fx.updating import tiles
from tests.dequantize.models import cnn, quantised, text_model
from tests.ops.microsoft.test_experts import packed
from tests.ops.quantized_support import codes, microsoft, scales
from tests.support import arguments, parse, randn, run_onnxruntime
from tests.updating.trip import Trip, outline, tensors

U8 = np.uint8


def check(model, feeds, folder, rounding, tolerance, gain=1.5):
    """Weights grow past their old ranges, and come back within `rounding` of them."""
    trip = Trip(model, folder, dequantize=True)
    trip.update()
    assert trip.out.read_bytes() == trip.source.read_bytes()
    torch.manual_seed(0)
    for weight in trip.module.parameters():
        weight.data = (
            gain * weight.data + weight.data.std() * torch.randn_like(weight) / 3
        )
    result = trip.update()
    assert outline(trip.new()) == outline(model)
    stored = onnx2fx.load(trip.out, dequantize=True)
    for key, weight in trip.module.state_dict().items():
        error = float((stored.state_dict()[key] - weight).norm() / weight.norm())
        assert error <= rounding
        assert result.rounding.get(key, 0) == pytest.approx(error, abs=1e-5)
    got = stored(*arguments(model, feeds))
    got = (got[0] if isinstance(got, tuple) else got).detach()
    wanted = run_onnxruntime(trip.new(), feeds)[0]
    np.testing.assert_allclose(got, wanted, atol=tolerance * abs(wanted).max())
    return trip


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantisation(per_channel, tmp_path):
    original, feeds = text_model()
    model = quantised(original, feeds, tmp_path, "dynamic", per_channel=per_channel)
    check(model, feeds, tmp_path, 0.015, 0.03)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_static_bias_follows_its_weight_s_scale(form, per_channel, tmp_path):
    original, feeds = cnn()
    model = quantised(original, feeds, tmp_path, form, per_channel=per_channel)
    trip = check(model, feeds, tmp_path, 0.03, 0.05, gain=0.4)
    old, new = tensors(model), tensors(trip.new())
    assert (new["stem.weight_scale"] != old["stem.weight_scale"]).any()
    assert abs(new["stem.weight_quantized"]).max() <= 64  # the reduced range stays
    if form == "QDQ":
        product = new["x_scale"] * new["stem.weight_scale"]
        np.testing.assert_allclose(new["stem.bias_quantized_scale"], product, rtol=1e-5)
    assert "calibrated" in " ".join(trip.update().warnings)


def n_bits(zero, bits=4, blocks=None):
    inputs = randn(2, 40), codes(U8, 5, 3, 2 * bits), scales(5, 3), zero, blocks
    settings = {"K": 40, "N": 5, "block_size": 16, "bits": bits, "fixed": range(1, 5)}
    return microsoft("MatMulNBits", *inputs, **settings)


def gathered(*zero):
    inputs = codes(U8, 20, 2, 16), np.int64([[3, 19]]), scales(20, 2, 2), *zero
    settings = {"block_size": 16, "quantize_axis": 2, "fixed": [0, 2, 3]}
    return microsoft("GatherBlockQuantized", *inputs, **settings)


def blocked(dtype):
    text = """g (float[N, 40] x) => (y) {
        w = DequantizeLinear <axis = 0, block_size = 16> (q, step)
        y = MatMul (x, w) }"""
    kind = onnx.helper.tensor_dtype_to_np_dtype(dtype)
    weights = (codes(np.int8, 40, 256) // 16).astype(kind)
    return parse(text, opset=21, q=weights, step=scales(3, 256)), {"x": randn(2, 40)}


def bnb(kind):
    inputs = randn(2, 24), codes(U8, 60), scales(8)
    settings = {"K": 24, "N": 5, "block_size": 16, "quant_type": kind, "fixed": [1, 2]}
    return microsoft("MatMulBnb4", *inputs, **settings)


def lstm():
    inputs = [randn(5, 2, 6), codes(U8, 2, 6, 16) // 2, codes(U8, 2, 4, 16) // 2]
    inputs += [randn(2, 32), *[None] * 4, *[scales(2, around=0.01), U8([64, 60])] * 2]
    settings = {"hidden_size": 4, "direction": "bidirectional", "fixed": range(1, 12)}
    return microsoft("DynamicQuantizeLSTM", *inputs, **settings)


def embeddings():
    shapes = (9, 8), (5, 8), None, (8,), (8,)
    inputs = [np.int32([[1, 8, 3]]), None]
    inputs += [shape and codes(U8, *shape, seed=i) for i, shape in enumerate(shapes)]
    inputs += [None, *(shape and scales(seed=i) for i, shape in enumerate(shapes))]
    inputs += [shape and U8(120 + i) for i, shape in enumerate(shapes)]
    return microsoft("QEmbedLayerNormalization", *inputs, fixed=range(2, 18), outputs=2)


SCHEMES = {
    "experts": (lambda: packed(zeros=True), 0.1, 1e-4),
    "embeddings": (embeddings, 0.01, 1e-5),
    "symmetric": (lambda: n_bits(None), 0.1, 1e-5),
    "zero points": (lambda: n_bits(codes(U8, 5, 2)), 0.1, 1e-5),
    "float zero points": (lambda: n_bits(scales(5, 3, around=7)), 0.1, 1e-5),
    "8 bits": (lambda: n_bits(codes(U8, 5, 3), bits=8), 0.01, 1e-5),
    "table": (gathered, 0.1, 1e-5),
    "table with zero points": (lambda: gathered(codes(U8, 20, 2, 1)), 0.1, 1e-5),
    "int4": (lambda: blocked(onnx.TensorProto.INT4), 0.1, 1e-5),
    "nf4": (lambda: bnb(1), 0.12, 1e-5),
    "fp4": (lambda: bnb(0), 0.15, 1e-5),
    "lstm": (lstm, 0.02, 0.03),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_schemes(name, tmp_path):
    build, rounding, tolerance = SCHEMES[name]
    check(*build(), tmp_path, rounding, tolerance)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_a_new_head(form, per_channel, tmp_path):
    original, feeds = cnn()
    model = quantised(original, feeds, tmp_path, form, per_channel=per_channel)
    trip = Trip(model, tmp_path, dequantize=True)
    old, head = trip.module.head, nn.Linear(8, 7)
    # The outputs must stay within the range that the old ones were calibrated for.
    head.load_state_dict(
        {k: v[[4, 3, 2, 1, 0, 1, 2]] * 0.4 for k, v in old.state_dict().items()}
    )
    trip.module.head = head
    assert max(trip.update().rounding.values()) < 0.03
    trip.compare(feeds, atol=0.03 * abs(run_onnxruntime(model, feeds)[0]).max())


def test_more_packed_rows(tmp_path):
    model, feeds = n_bits(codes(U8, 5, 2))
    trip = Trip(model, tmp_path, dequantize=True)
    [(name, _)] = trip.module.named_children()
    setattr(trip.module, name, nn.Linear(40, 9, bias=False))
    assert max(trip.update().rounding.values()) < 0.1
    trip.compare(feeds, atol=0.2)


def test_bands_of_rows_give_what_the_whole_gives(tmp_path, monkeypatch):
    trip = Trip(n_bits(codes(U8, 5, 2))[0], tmp_path, dequantize=True).train(0.05)
    first, whole = trip.update(), trip.out.read_bytes()
    monkeypatch.setattr(tiles, "TILE_ITEMS", 320)
    monkeypatch.setattr(Opaque, "undo", None)
    assert trip.update().rounding == pytest.approx(first.rounding)
    assert trip.out.read_bytes() == whole


def test_blocks_that_training_left_alone_keep_their_bits(tmp_path):
    model, _ = n_bits(codes(U8, 5, 2))
    trip = Trip(model, tmp_path, dequantize=True)
    next(trip.module.parameters()).data[2] *= 3
    trip.update()
    for old, new in zip(
        tensors(model).values(), tensors(trip.new()).values(), strict=True
    ):
        assert np.array_equal(np.delete(old, 2, 0), np.delete(new, 2, 0))


def test_a_step_that_rounding_undoes_is_reported(tmp_path):
    trip = Trip(n_bits(None)[0], tmp_path, dequantize=True).train(1e-4)
    assert "rounding undoes" in trip.update().warnings[0]


def test_a_scale_that_an_activation_shares_stays(tmp_path):
    model = parse(
        """g (float[N, 6] x) => (y) {
            q = QuantizeLinear (x, step, zero)  a = DequantizeLinear (q, step, zero)
            w = DequantizeLinear (codes, step, zero)  y = MatMul (a, w) }""",
        codes=codes(U8, 6, 4),
        step=np.float32(0.03),
        zero=U8(120),
    )
    trip = Trip(model, tmp_path, dequantize=True).train()
    trip.update()
    new = tensors(trip.new())
    assert (new["step"], new["zero"]) == (np.float32(0.03), 120)
    wanted = (next(trip.module.parameters()).detach().T / 0.03).round() + 120
    np.testing.assert_array_equal(new["codes"], wanted.clamp(0, 255))


def test_the_float_weights_of_a_module_that_stayed_quantised(tmp_path):
    original, feeds = text_model()
    Trip(quantised(original, feeds, tmp_path, "dynamic"), tmp_path).check(
        feeds, atol=0.05
    )


def test_a_format_that_has_no_quantiser(tmp_path):
    model = parse(
        """g (float[N, 32] x) => (y) {
            w = DequantizePacked <format = "gguf:q4_0", shape = [3, 32]> (blocks)
            y = Gemm <transB = 1> (x, w) }""",
        opset=29,
        blocks=codes(U8, 54) % 60,
    )
    message = Trip(model, tmp_path, dequantize=True).train().refusal()
    assert "weight' can't go back" in message and "dequantised from 'blocks'" in message


def test_a_warning_gives_the_range_of_a_quantised_output(tmp_path):
    model = parse(
        """g (float[N, 4] x) => (float[N, 3] y) {
        h = MatMul(x, w) q = QuantizeLinear(h, s, z) y = DequantizeLinear(q, s, z) }""",
        w=randn(4, 3),
        s=np.float32(0.1),
        z=np.uint8(100),
    )
    [warning] = Trip(model, tmp_path, dequantize=True).train().update().warnings
    assert "'y' is clipped to [-10, 15.5]" in warning
