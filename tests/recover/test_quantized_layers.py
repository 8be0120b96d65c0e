import numpy as np
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx import pipeline
from onnx2fx.ir.run import runnable
from onnx2fx.options import Options
from onnx2fx.reader import read
from tests.dequantize.models import cnn, quantised, text_model
from tests.ops.quantized_support import codes, scales
from tests.support import arguments, check, code_of, parse, randn

FORMS = ["QDQ", "QOperator", "dynamic"]
X = {"x": randn(2, 4, 7, 7)}
GRIDS = {
    "s": np.float32(0.03),
    "z": np.uint8(120),
    "t": np.float32(0.11),
    "u": np.uint8(97),
}


def converted(model, feeds, step=0.0):
    """The module, which gives to the bit what the calls that it replaces give."""
    calls = runnable(pipeline.to_program(read(model), Options()))
    with torch.no_grad():
        wanted = calls(*arguments(model, feeds))
    wanted = wanted if isinstance(wanted, tuple) else (wanted,)
    check(model, feeds, expected=[wanted], rtol=0, atol=0)
    return check(model, feeds, atol=1.01 * step + 1e-5)


def kinds(module):
    """The classes of the members, leaving out those inside a layer."""
    return [type(each).__name__ for each in module.children()]


def model_code(model):
    return code_of(model).partition("\nclass Model")[2]


def blocks(depth):
    """Residual blocks as TensorFlow exports them, with no names."""
    lines, tensors = ["h0 = Conv (x, c_0)"], {"c_0": randn(4, 4, 1, 1)}
    for i in range(1, depth + 1):
        lines += [
            f"p{i} = Pad (h{i - 1}, pads)",
            f"a{i} = Conv <group = 4> (p{i}, c_{i}1)",
            f"b{i} = Mul (a{i}, c_{i}2)  c{i} = Add (b{i}, c_{i}3)  r{i} = Relu (c{i})",
            f"d{i} = Conv <pads = [0, 1, 1, 0]> (r{i}, c_{i}4, c_{i}5)",
            f"h{i} = Add (h{i - 1}, d{i})",
        ]
        shapes = (4, 1, 3, 3), (1, 4, 1, 1), (1, 4, 1, 1), (4, 4, 2, 2), (4,)
        for j, shape in enumerate(shapes, 1):
            tensors[f"c_{i}{j}"] = randn(*shape, seed=10 * i + j) / 2
    ports = f"(float[N, 4, H, W] x) => (float[N, 4, H, W] h{depth})"
    text = f"g {ports} {{ {' '.join(lines)} }}"
    return parse(text, pads=np.int64([0, 0, 1, 1, 0, 0, 1, 1]), **tensors)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_named_layers_keep_their_places(form, per_channel, tmp_path):
    original, feeds = cnn()
    model = quantised(original, feeds, tmp_path, form, per_channel=per_channel)
    module = converted(model, feeds, step=0.1)
    assert isinstance(module.stem, nn.Conv2d) and isinstance(module.head, nn.Linear)
    assert module.conv.groups == 2
    for layer in (module.stem, module.conv, module.head):
        assert layer.weight.dtype in (torch.int8, torch.uint8)
        assert {"weight", "scale", "zero_point"} <= dict(layer.named_buffers()).keys()
    assert "quantize(" not in model_code(model)
    learned = ["conv.bias", "head.bias", "stem.bias"] * (form == "dynamic")
    assert sorted(dict(module.named_parameters())) == learned


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_repeated_blocks_share_a_class(form, tmp_path):
    model = quantised(blocks(4), X, tmp_path, form, per_channel=True)
    converted(model, X, step=1.0)
    code = code_of(model)
    assert code.count("= QuantizedAffine(") == 1
    assert "quantize(" not in code


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_quantised_layers_halve(form, dtype, tmp_path):
    module = onnx2fx.load(quantised(blocks(1), X, tmp_path, form))
    x = torch.from_numpy(X["x"])
    wanted = module(x).detach()
    got = module.to(dtype)(x.to(dtype))
    assert got.dtype == dtype
    assert (got - wanted).abs().max() < 0.06 * wanted.abs().max()


@pytest.mark.parametrize("form", FORMS)
def test_quantised_layers_compile_and_load_into_a_fresh_model(form, tmp_path):
    original, feeds = cnn()
    module = onnx2fx.load(quantised(original, feeds, tmp_path, form))
    fresh, x = type(module)(), torch.from_numpy(feeds["x"])
    fresh.load_state_dict(module.state_dict())
    compiled = torch.compile(fresh, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x), module(x))


@pytest.mark.parametrize(
    ("form", "dense"), [("QDQ", "QuantizedDense"), ("QOperator", "IntegerDense")]
)
def test_a_bias_that_is_rounded_apart_joins_its_layer(form, dense, tmp_path):
    original, feeds = text_model()
    module = converted(quantised(original, feeds, tmp_path, form), feeds, 0.05)
    assert type(module.up).__name__ == dense
    assert module.up.bias.shape == (48,)
    assert isinstance(module.embed, nn.Embedding)


def test_a_float_bias_after_a_rounded_product_joins_its_layer(tmp_path):
    original, feeds = text_model()
    model = quantised(original, feeds, tmp_path, "QDQ", op_types_to_quantize=["MatMul"])
    module = converted(model, feeds, 0.05)
    assert type(module.up).__name__ == "QuantizedMatMul"
    with torch.no_grad():
        module.up.bias += 1
    module(*arguments(model, feeds)).sum().backward()
    assert module.up.bias.grad.any()
    onnx2fx.convert(model, tmp_path, name="net")
    tuned = tmp_path / "tuned.onnx"
    onnx2fx.update(model, tmp_path / "net.py", tuned, module.state_dict())
    assert torch.equal(onnx2fx.load(tuned).up.bias, module.up.bias)


def test_dynamic_layers_take_the_quantisers_names(tmp_path):
    text = """g (int64[N, T] ids) => (float[N, T, 6] y) {
        a = Gather ("embed.weight", ids)  b = Tanh (a)
        c = MatMul (b, "up.weight")  y = Add (c, "up.bias") }"""
    tensors = {
        "embed.weight": randn(9, 8),
        "up.weight": randn(8, 6),
        "up.bias": randn(6),
    }
    feeds = {"ids": np.int64([[0, 8, -2]])}
    model = quantised(parse(text, **tensors), feeds, tmp_path, "dynamic")
    module = converted(model, feeds)
    assert kinds(module) == ["QuantizedEmbedding", "DynamicLinear"]
    older = {
        key.replace(".weight", ".weight_quantized")
        .replace(".scale", ".weight_scale")
        .replace(".zero_point", ".weight_zero_point"): torch.ones_like(value)
        for key, value in module.state_dict().items()
    }
    module.load_state_dict(older)
    assert all((value == 1).all() for value in module.state_dict().values())


@pytest.mark.parametrize(
    ("node", "shape", "axis", "kind"),
    [
        ("Conv <strides = [2, 1]> (x, w, b)", (6, 4, 3, 3), 0, "QuantizedConv2d"),
        (
            "ConvTranspose <strides = [2, 2], group = 2> (x, w, b)",
            (4, 3, 2, 2),
            1,
            "QuantizedConvTranspose2d",
        ),
        ("MatMul (x, w)", (7, 6), 1, "QuantizedLinear"),
        ("MatMul (x, w)", (7, 6), 0, None),
        ("Conv (x, w, b)", (6, 4, 3, 3), 1, None),
    ],
)
def test_a_quantised_weight_alone_leaves_the_bias_to_train(node, shape, axis, kind):
    text = f"""g (float[N, 4, 7, 7] x) => (y) {{
        w = DequantizeLinear <axis = {axis}> (c_1, c_2)  y = {node} }}"""
    model = parse(text, c_1=codes(np.int8, *shape), c_2=scales(shape[axis]), b=randn(6))
    module = check(model, X)
    assert kinds(module) == [kind] * bool(kind)
    if ", b)" in node:
        module(torch.from_numpy(X["x"])).sum().backward()
        [bias] = module.parameters()
        assert bias.grad.all()


@pytest.mark.parametrize(("last", "count"), [("c_2", 1), ("c_3", 2)])
def test_a_dynamic_layer_that_is_called_twice_is_one(last, count, tmp_path):
    text = f"""g (float[N, 4, 7, 7] x) => (float[N, 4, 7, 7] y) {{
        a = MatMul (x, c_1)  b = Add (a, c_2)  c = MatMul (b, c_1)  y = Add (c, {last})
    }}"""
    model = parse(text, c_1=randn(7, 7), c_2=randn(7), c_3=randn(7, seed=1))
    module = converted(quantised(model, X, tmp_path, "dynamic"), X, step=0.1)
    [linear] = [each for each in module.modules() if isinstance(each, nn.Linear)]
    assert len([*module.parameters()]) == count
    assert (linear.bias is None) == (count == 2)


def test_a_checkpoint_in_the_files_layout_still_loads():
    text = """g (float[N, 4, 7, 7] x) => (y) {
        w = DequantizeLinear ("fc.weight_quantized", "fc.weight_scale", "fc.zero")
        y = MatMul (x, w) }"""
    tensors = {
        "fc.weight_quantized": codes(np.int8, 7, 7),
        "fc.weight_scale": np.float32(0.02),
        "fc.zero": np.int8(3),
    }
    module, x = check(parse(text, **tensors), X), torch.from_numpy(X["x"])
    fresh = onnx2fx.load(
        parse(text, **{k: np.zeros_like(v) for k, v in tensors.items()})
    )
    fresh.load_state_dict({key: torch.tensor(v) for key, v in tensors.items()})
    assert isinstance(fresh.fc, nn.Linear)
    assert torch.equal(fresh(x), module(x))


def test_a_shared_weight_is_stored_once():
    text = """g (float[N, 4, 7, 7] x) => (y) {
        w = DequantizeLinear (c_1, s)  h = Conv (x, w)  y = Conv (h, w) }"""
    module = check(parse(text, c_1=codes(np.int8, 4, 4, 1, 1), **GRIDS), X, atol=1e-4)
    assert sum(t.dtype == torch.int8 for t in module.state_dict().values()) == 1


@pytest.mark.parametrize(
    ("step", "count"),
    [
        ("Transpose (a)", 1),
        ("Pad (a, pads)", 1),
        ("MaxPool <kernel_shape = [2, 2]> (a)", 1),
        ("Pad (a, pads, t)", 2),
        ("AveragePool <kernel_shape = [3, 3]> (a)", 2),
    ],
)
def test_what_is_already_rounded_is_not_rounded_again(step, count):
    text = f"""g (float[N, 4, 7, 7] x) => (y) {{
        q = QuantizeLinear (x, s, z)  a = DequantizeLinear (q, s, z)  b = {step}
        r = QuantizeLinear (b, s, z)  y = DequantizeLinear (r, s, z) }}"""
    model = parse(text, pads=np.int64([0, 0, 1, 1, 0, 0, 0, 1]), **GRIDS)
    assert kinds(converted(model, X)) == ["Quantizer"] * count


@pytest.mark.parametrize(
    ("step", "back", "is_layer"),
    [
        ("Pad (q, pads, z)", "s, z", True),
        ("MaxPool <kernel_shape = [2, 2]> (q)", "s, z", True),
        ("MaxPool <kernel_shape = [3, 3], pads = [0, 0, 2, 2]> (q)", "s, z", True),
        ("Pad (q, pads)", "s, z", False),
        ("Transpose (q)", "t, z", False),
        ("Transpose (q)", "s, u", False),
    ],
)
def test_integers_stay_where_floats_would_differ(step, back, is_layer):
    text = f"""g (float[N, 4, 7, 7] x) => (y) {{
        q = QuantizeLinear (x, s, z)  r = {step}  y = DequantizeLinear (r, {back}) }}"""
    model = parse(text, pads=np.int64([0, 0, 1, 1, 0, 0, 0, 1]), **GRIDS)
    assert kinds(converted(model, X)) == ["Quantizer"] * is_layer


@pytest.mark.parametrize(
    "window", ["pads = [1, 1, 1, 1]", "pads = [0, 0, 1, 2]", 'auto_pad = "SAME_UPPER"']
)
def test_integer_inputs_and_outputs_keep_their_types(window):
    text = f"""g (uint8[N, 4, H, W] x) => (y, h) {{
        h = QLinearConv <{window}, strides = [2, 2]> (x, s, z, v, k, n, t, u, b)
        y = QLinearConv <{window}> (h, t, u, w, k, n, s, z) }}"""
    weights = {
        "v": codes(np.int8, 6, 4, 3, 3) // 2,
        "w": codes(np.int8, 6, 6, 2, 2) // 2,
    }
    bias = codes(np.int8, 6).astype(np.int32) * 9
    k, n = scales(6, around=0.003), np.zeros(6, np.int8)
    model = parse(text, k=k, n=n, b=bias, **weights, **GRIDS)
    module = converted(model, {"x": codes(np.uint8, 2, 4, 7, 8)})
    assert kinds(module) == ["IntegerConv2d"] * 2
    assert "integer_conv(" not in model_code(model)


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_packed_layer_is_a_linear_that_passes_gradients(bits, zero_points):
    text = f"""g (float[N, 40] x) => (y) {{
        ["/up/MatMul"] h = com.microsoft.MatMulNBits
            <K = 40, N = 6, bits = {bits}, block_size = 16>
            (x, "up.weight_Q{bits}", "up.weight_scales"{", zeros" * zero_points})
        ["/up/Add"] y = Add (h, "up.bias") }}"""
    tensors = {
        f"up.weight_Q{bits}": codes(np.uint8, 6, 3, 2 * bits),
        "up.weight_scales": scales(18),
        "up.bias": randn(6),
        "zeros": codes(np.uint8, 6 * -(-3 * bits // 8)),
    }
    module = converted(parse(text, **tensors), {"x": randn(2, 40)}, step=1e-4)
    assert isinstance(module.up, nn.Linear)
    assert (module.up.in_features, module.up.weight.dtype) == (40, torch.uint8)
    x = torch.ones(1, 40, requires_grad=True)
    module(x).sum().backward()
    assert x.grad.any() and module.up.bias.grad.all()
