import math

import numpy as np
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.cli import main
from onnx2fx.dequantize import dequantize
from onnx2fx.reader import read
from tests.dequantize.models import cnn, conv_with_integer_bias, quantised, text_model
from tests.ops.quantized_support import codes, microsoft, parameters, scales
from tests.support import (
    arguments,
    check,
    code_of,
    parse,
    randn,
    run_onnxruntime,
    single,
)

U8 = np.uint8
FORMS = ["dynamic", "QDQ", "QOperator"]


def check_float(model, feeds, tolerance=1e-5):
    """It's near onnxruntime's result, relative to its scale, and all of it trains."""
    assert dequantize(read(model))[1] == []
    expected = run_onnxruntime(model, feeds)
    atol = tolerance * float(abs(expected[0]).max())
    module = check(model, feeds, expected=[expected], atol=atol, dequantize=True)
    assert all(t.is_floating_point() for t in module.state_dict().values())
    y = module(*arguments(model, feeds))
    (y[0] if isinstance(y, tuple) else y).square().sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())
    return module


@pytest.mark.parametrize("build", [cnn, text_model])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_quantised_models_become_the_float_one(build, form, per_channel, tmp_path):
    original, feeds = build()
    model = quantised(original, feeds, tmp_path, form, per_channel=per_channel)
    module, plain = check_float(model, feeds, 0.03), onnx2fx.load(original)
    assert "quantize" not in code_of(model, dequantize=True)
    found, wanted = dict(module.named_parameters()), dict(plain.named_parameters())
    assert found.keys() == wanted.keys()
    for name, weight in wanted.items():
        step = float(weight.detach().abs().max()) / 32
        torch.testing.assert_close(found[name], weight, rtol=0, atol=step)
        owner = name.rpartition(".")[0]
        assert type(module.get_submodule(owner)) is type(plain.get_submodule(owner))


@pytest.mark.parametrize("build", [cnn, text_model])
@pytest.mark.parametrize("form", FORMS)
def test_without_the_option_they_stay_quantised(build, form, tmp_path):
    original, feeds = build()
    model = quantised(original, feeds, tmp_path, form)
    module = check(model, feeds)
    assert all(math.prod(shape) == max(shape) for shape in parameters(module))
    assert "torch.tensor(" not in code_of(model)


@pytest.mark.parametrize(
    ("scale", "zero", "low", "high"),
    [
        (0.1003, 0, 0, None),
        (6 / 255, 0, 0, 6),
        (0.023528477177023888, 0, 0, 6),
        (5.96 / 255, 0, 0, 6),
        (5.8 / 255, 0, 0, None),
        (1 / 256, 0, 0, 1),
        (1 / 128, 128, -1, 1),
        (19.9992 / 255, 0, 0, 20),
        (6 / 255, 128, -3, 3),
        (0.1003, 255, None, 0),
        (1 / 85, 85, -1, 2),
        (0.01, 99, None, None),
    ],
)
def test_activations_in_the_range_come_back(scale, zero, low, high):
    model = parse(
        """g (float[N] x) => (y) {
            q = QuantizeLinear (x, scale, zero)
            y = DequantizeLinear (q, scale, zero)
        }""",
        scale=np.float32(scale),
        zero=U8(zero),
    )
    x = randn(50) * 20
    check(model, {"x": x}, expected=[[x.clip(low, high)]], dequantize=True)


@pytest.mark.parametrize(
    ("node", "scale", "zero", "function", "calls"),
    [
        ("Relu (x)", 6 / 127, 0, lambda x: x.clip(0, 6), 2),
        ("Tanh (x)", 1 / 255, 0, lambda x: np.tanh(x).clip(-0.5, 0.5), 2),
        ("Tanh (x)", 1 / 128, 0, np.tanh, 1),
        ("Clip (x, nought)", 6 / 255, -128, lambda x: x.clip(0, 6), 2),
        ("Clip (x, nought, six)", 6 / 255, -128, lambda x: x.clip(0, 6), 1),
    ],
)
def test_a_range_clips_only_what_can_exceed_it(node, scale, zero, function, calls):
    text = f"""g (float[N] x) => (y) {{
        h = {node}
        q = QuantizeLinear (h, scale, zero)
        y = DequantizeLinear (q, scale, zero) }}"""
    numbers = {"nought": np.float32(0), "six": np.float32(6)}
    model = parse(text, scale=np.float32(scale), zero=np.int8(zero), **numbers)
    x = randn(50) * 20
    check(model, {"x": x}, expected=[[function(x)]], dequantize=True)
    nodes = onnx2fx.to_fx(model, dequantize=True).graph.nodes
    assert sum(node.op.startswith("call") for node in nodes) <= calls


def test_a_change_of_scale_is_not_cancelled():
    model = parse(
        """g (float[N] x) => (y) {
            q = QuantizeLinear (x, one)
            y = DequantizeLinear (q, other)
        }""",
        one=np.float32(0.1),
        other=np.float32(0.3),
    )
    check(model, {"x": randn(9)}, dequantize=True)


def test_weights_that_are_rounded_at_run_time():
    model = parse(
        """g (float[N, 6] x) => (y) {
            q = QuantizeLinear <output_dtype = 22> (weight, step)
            w = DequantizeLinear (q, step)
            y = MatMul (x, w)
        }""",
        opset=21,
        weight=randn(6, 4),
        step=scales(4, around=0.1),
    )
    assert parameters(check_float(model, {"x": randn(2, 6)})) == [(4, 6)]


@pytest.mark.parametrize("flag", [True, False])
def test_a_weight_that_branches_share_stays_one(flag):
    model = parse(
        """g (float[N, 32] x, bool flag) => (y) {
            y = If (flag) <
                then_branch = a () => (float[N, 4] p) {
                    w = DequantizeLinear <axis = 0, block_size = 16> (codes, step)
                    p = MatMul (x, w)
                },
                else_branch = b () => (float[N, 4] q) {
                    w = DequantizeLinear <axis = 0, block_size = 16> (codes, step)
                    n = Neg (x)
                    q = MatMul (n, w)
                }
            >
        }""",
        opset=21,
        codes=codes(np.int8, 32, 4),
        step=scales(2, 4),
    )
    module = check_float(model, {"x": randn(2, 32), "flag": np.array(flag)})
    assert len(parameters(module)) == 1


def test_a_bias_that_is_quantised_at_run_time():
    module = check_float(*conv_with_integer_bias(), 0.01)
    assert [type(each) for each in module.children()] == [nn.Conv1d]
    assert parameters(module) == [(4,), (4, 2, 3)]


def test_matmul_n_bits():
    inputs = randn(2, 40), codes(U8, 5, 3, 8), scales(5, 3), codes(U8, 5, 2), None
    settings = {"K": 40, "N": 5, "block_size": 16, "fixed": range(1, 6)}
    module = check_float(*microsoft("MatMulNBits", *inputs, randn(5), **settings))
    [layer] = module.children()
    assert isinstance(layer, nn.Linear)
    assert layer.bias is not None


def test_gather_block_quantized():
    inputs = codes(U8, 20, 16), np.int64([[3, 19]]), scales(20, 2)
    case = microsoft("GatherBlockQuantized", *inputs, block_size=16, fixed=[0, 2])
    assert [type(each) for each in check_float(*case).children()] == [nn.Embedding]


def test_dynamic_quantize_matmul():
    inputs = randn(3, 20), codes(np.int8, 20, 6) // 2, scales(6), None, randn(6)
    case = microsoft("DynamicQuantizeMatMul", *inputs, fixed=range(1, 5))
    assert parameters(check_float(*case, 0.01)) == [(6,), (6, 20)]


def test_lstm():
    inputs = [randn(5, 2, 6), codes(U8, 2, 6, 16) // 2, codes(U8, 2, 4, 16) // 2]
    inputs += [randn(2, 32), *[None] * 4, *[scales(2, around=0.01), U8([64, 60])] * 2]
    settings = {"hidden_size": 4, "direction": "bidirectional", "fixed": range(1, 12)}
    module = check_float(*microsoft("DynamicQuantizeLSTM", *inputs, **settings), 0.03)
    assert [type(each) for each in module.children()] == [nn.LSTM]


def test_packed_blocks():
    model = parse(
        """g (float[N, 32] x) => (y) {
            w = DequantizePacked <format = "gguf:q4_0", shape = [3, 32]> (blocks)
            y = Gemm <transB = 1> (x, w)
        }""",
        opset=29,
        blocks=codes(U8, 54) % 60,
    )
    x = randn(2, 32)
    expected = [[onnx2fx.load(model)(torch.from_numpy(x))]]
    module = check(model, {"x": x}, expected=expected, dequantize=True)
    assert parameters(module) == [(3, 32)]


def test_qlinear_operators_and_moves_of_codes():
    model = parse(
        """g (float[N, 4, 6, 6] x, bool[6] keep) => (y) {
            a = QuantizeLinear (x, s, z)
            b = com.microsoft.QLinearLeakyRelu <alpha = 0.3> (a, s, z, s, z)
            c = Pad (b, pads, z)
            d = com.microsoft.QLinearAveragePool <kernel_shape = [3, 3]> (c, s, z, s, z)
            e, f = Split <axis = 1, num_outputs = 2> (d)
            g = com.microsoft.QLinearWhere (keep, e, s, z, f, s, z, s, z)
            h = com.microsoft.QLinearSoftmax <axis = 2, opset = 11> (g, s, z, t, zero)
            y = com.microsoft.MatMulIntegerToFloat (h, w, t, u, zero, z, bias)
        }""",
        s=np.float32(0.03),
        z=U8(128),
        t=np.float32(1 / 1024),
        zero=U8(0),
        pads=np.int64([0, 0, 1, 1] * 2),
        w=codes(U8, 6, 3),
        u=scales(),
        bias=randn(3) / 100,
    )
    feeds = {"x": randn(2, 4, 6, 6).clip(-3, 3), "keep": randn(6) > 0}
    assert parameters(check_float(model, feeds, 0.02)) == [(3,), (3, 6)]


def test_scales_that_dont_fit_name_their_weight():
    inputs = codes(U8, 4, 6), scales(5)
    model, _ = single("DequantizeLinear", *inputs, fixed=[0, 1])
    with pytest.raises(onnx2fx.Error, match="scales of tensor 'x0'"):
        onnx2fx.load(model, dequantize=True)


def test_integer_inputs_and_outputs_keep_their_types():
    inputs = [codes(U8, 3, 8), scales(), U8(128), codes(U8, 8, 4), scales(), U8(120)]
    inputs += [scales(around=0.1), U8(128)]
    model, feeds = single("QLinearMatMul", *inputs, fixed=range(1, 8))
    assert dequantize(read(model))[1] == []
    assert parameters(check(model, feeds, dequantize=True)) == [(4, 8)]


def test_what_stays_quantised_is_reported(tmp_path):
    model, feeds = single("MatMulInteger", codes(U8, 3, 8), codes(U8, 8, 4), fixed=[1])
    check(model, feeds, dequantize=True)
    [warning] = onnx2fx.convert(model, tmp_path, dequantize=True).warnings
    assert "MatMulInteger" in warning
    assert "no gradient" in warning


def test_a_float_model_is_unchanged():
    model, _ = cnn()
    assert code_of(model, dequantize=True) == code_of(model)


def test_the_flag(tmp_path):
    quantised(*cnn(), tmp_path, "QOperator")
    source = str(tmp_path / "quantised.onnx")
    assert main(["convert", source, "-o", str(tmp_path), "--dequantize"]) == 0
    assert "nn.Conv2d(" in (tmp_path / "quantised.py").read_text()
