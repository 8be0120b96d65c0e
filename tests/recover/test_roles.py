"""Which stored tensors are learned, and which are fixed."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import onnx2fx
from onnx2fx.lower import numbers
from tests.recover.test_layers import with_constant_nodes
from tests.support import check, code_of, parse, randn

stores = pytest.mark.parametrize("store", [lambda model: model, with_constant_nodes])


def sinusoids(length, width):
    angles = np.arange(length)[:, None] * 1e4 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1)


def grid(side, anchors=1):
    cells = np.stack(np.meshgrid(*[np.arange(side) + 0.5] * 2), -1).reshape(-1, 2)
    return cells.repeat(anchors, 0)


def boxes():
    halves = np.array([[22.627, 11.314], [16, 16], [11.314, 22.627]])
    centres, halves = grid(6, 3) * 8, np.tile(halves, (36, 1))
    return np.concatenate([centres - halves, centres + halves], 1)


FIXED = {
    "half": 0.5,
    "eps": 1e-12,
    "root": math.sqrt(2),
    "typed root": 0.70711,
    "head": [15**-0.5],
    "pixel": 1 / 255,
    "sample": 1 / 32767,
    "degree": 180 / math.pi,
    "gelu": 0.044715,
    "imagenet": np.reshape([0.485, 0.456, 0.406], (3, 1, 1)),
    "clip": 1 / np.array([0.26862954, 0.26130258, 0.27577711]) / 255,
    "range": np.linspace(-1, 1, 7),
    "frequencies": 1e4 ** -np.linspace(0, 1, 16),
    "window": np.hanning(33)[:-1],
    "sinusoids": sinusoids(30, 16),
    "widened sinusoids": sinusoids(30, 16).astype("f2"),
    "image sinusoids": np.tile(sinusoids(7, 8), (7, 1))[None],
    "rotary": np.cos(np.arange(12)[:, None] * [1, 0.1, 1, 0.1]),
    "mask": np.triu(np.full((5, 7), -np.inf), 1),
    "grid": grid(7).T[None] / 7,
    "boxes": boxes(),
    "alibi": -(2 ** -np.linspace(0.5, 2, 4))[:, None] * np.arange(12),
}
LEARNED = {
    "number": -0.14967325,
    "item": [0.8731942],
    "colours": randn(3, 1, 1),
    "vector": randn(6),
    "barely trained": 1 + 1e-4 * randn(64),
    "halved": randn(64).astype("f2"),
    "pruned": randn(64) * (np.arange(64) % 16 == 3),
    "table": randn(1, 12, 16),
    "repeated": np.tile(randn(1, 16), (12, 1)),
    "positive": np.abs(randn(12, 16)),
}


def applied(values, name, op="Mul", dtype="f4"):
    kind = {"f4": "float", "f2": "float16"}[dtype]
    text = f'g ({kind}[N, 1, 1, 1] x) => (y) {{ y = {op} (x, "{name}") }}'
    return parse(text, **{name: np.asarray(values).astype(dtype)})


def learned_items(model):
    return sum(p.numel() for p in onnx2fx.load(model).parameters())


@pytest.mark.parametrize("case", FIXED)
@stores
def test_what_a_formula_made_is_fixed(case, store):
    assert learned_items(store(applied(FIXED[case], "onnx::Mul_7"))) == 0


@pytest.mark.parametrize("case", LEARNED)
@stores
def test_anything_else_is_learned(case, store):
    model = store(applied(LEARNED[case], "const_fold_opt__7"))
    assert learned_items(model) == np.size(LEARNED[case])


@pytest.mark.parametrize("name", ["enc.pe", "norm.std", "anchors", "mask", "val_3"])
def test_a_name_alone_freezes_nothing(name):
    assert learned_items(applied(randn(6), name, "Div")) == 6


@pytest.mark.parametrize("name", ["norm.weight", "block.layer_scale", "affine_0.w_0"])
def test_a_name_shows_a_parameter_that_was_never_trained(name):
    assert learned_items(applied([1.0], name)) == 1


def test_a_fixed_table_keeps_the_name_of_a_weight():
    name = "embed_positions.weight"
    text = f'g (float[N, 30, 16] x) => (y) {{ t = Neg ("{name}")  y = Add (x, t) }}'
    model = parse(text, **{name: sinusoids(30, 16).astype("f2").astype("f4")})
    module = check(model, {"x": randn(2, 30, 16)})
    assert [*dict(module.named_buffers())] == [name] and not [*module.parameters()]


@pytest.mark.parametrize("fixed", [True, False])
def test_a_table_of_positions_may_have_a_row_for_padding(fixed):
    values = (sinusoids(30, 16) if fixed else randn(30, 16)).astype("f4")
    values[1] = 0
    model = parse("g (int64[N] x) => (y) { y = Gather (c_7, x) }", c_7=values)
    module = check(with_constant_nodes(model), {"x": np.array([1, 2, 29])})
    assert len([*module.parameters()]) == (not fixed)
    module.load_state_dict({"embedding.weight": torch.ones(30, 16)})  # as in 0.1.0
    assert module(torch.tensor([1]))[0].tolist() == [1] * 16


@stores
def test_half_precision(store):
    for values, count in [(0.8731942, 1), (randn(3), 3), (0.044715, 0), (0.1, 0)]:
        assert learned_items(store(applied(values, "c", dtype="f2"))) == count


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_an_attention_scale_is_fixed_and_fuses(dtype):
    kind = {"f4": "float", "f2": "float16"}[dtype]
    text = f"""g ({kind}[1, 2, 5, 20] q, {kind}[1, 2, 20, 5] k) => (y) {{
        p = MatMul (q, k)  s = Mul (p, c)  a = Softmax (s)  y = MatMul (a, q) }}"""
    code = code_of(parse(text, c=np.array(20**-0.5, dtype)))
    assert "scaled_dot_product_attention" in code and "Parameter" not in code


def test_a_boolean_mask_makes_no_quantisation_scale():
    text = """g (float[N, 3] x) => (y) {
        m = Cast <to = 1> (flags)  w = Mul (m, bn1_scale)  y = Mul (x, w) }"""
    model = parse(text, flags=np.array([True, False, True]), bn1_scale=randn(3))
    assert learned_items(model) == 3


def test_few_random_numbers_pass_for_round():
    values = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    assert sum(numbers.is_round(x) or numbers.is_famous(x) for x in values) <= 8


@stores
def test_folding_leaves_a_learned_tensor_alone(store):
    text = """g (float[N, 3, 2] x) => (y) <int64[1] axes = {1}> {
        wide = Cast <to = 1> (c)  column = Unsqueeze (wide, axes)
        root = Exp (column)  y = Mul (x, root) }"""
    module = check(store(parse(text, c=randn(3).astype("f2"))), {"x": randn(2, 3, 2)})
    assert [p.numel() for p in module.parameters()] == [3]


def test_uses_that_take_no_gradient():
    text = """g (float[N, 6] x) => (y, z, w) {
        v = Add (variance, eps)  s = Sqrt (v)  y = Div (x, s)  z = Greater (x, limit)
        n = Shape (x)  f = Cast <to = 1> (n)  w = Mul (f, ratio) }"""
    odd = dict.fromkeys(["eps", "limit"], np.float32(0.013579246))
    model = parse(text, variance=randn(6) ** 2, ratio=np.float32(0.3719245), **odd)
    assert not [*check(model, {"x": randn(2, 6)}).parameters()]


BIASES = {
    "conv": ("h = Conv (x, w)", (2, 4, 3, 3), (3, 4, 1, 1), (3, 1, 1)),
    "one channel": ("h = Conv (x, w)", (2, 4, 3, 3), (1, 4, 1, 1), (1, 1, 1, 1)),
    "transposed": (
        "h = ConvTranspose <group = 2, strides = [2]> (x, w)",
        *((2, 4, 3), (4, 3, 2), (1, 6, 1)),
    ),
    "channels last": (
        "c = Conv (x, w)  h = Transpose <perm = [0, 2, 3, 1]> (c)",
        *((2, 4, 3, 3), (3, 4, 1, 1), (3,)),
    ),
    "squeezed": (
        "c = Conv (x, w)  a = Constant <value_ints = [2]> ()  h = Squeeze (c, a)",
        *((2, 4, 1, 3), (3, 4, 1, 1), (1, 3, 1)),
    ),
    "one output": ("h = MatMul (x, w)", (2, 4), (4, 1), (1,)),
    "gemm": ("h = Gemm (x, w)", (2, 4), (4, 3), (1, 3)),
    "heads": (
        "p = MatMul (x, w) s = Constant <value_ints = [0, 2, 3]> () h = Reshape (p, s)",
        *((2, 4), (4, 6), (2, 3)),
    ),
}


def biased(steps, x, w, b, fill=randn):
    text = f"g (float{list(x)} x) => (y) {{ {steps}  y = Add (b, h) }}"
    return parse(text, w=randn(*w), b=fill(*b)), {"x": randn(*x)}


@pytest.mark.parametrize("case", BIASES)
@stores
def test_an_added_bias_joins_its_layer(case, store):
    model, feeds = biased(*BIASES[case])
    module = check(store(model), feeds)
    (layer,) = module.children()
    assert layer.bias is not None and len(module.state_dict()) == 2


@pytest.mark.parametrize("case", ["conv", "one output"])
def test_a_bias_that_is_still_zero_is_learned(case):
    model, feeds = biased(*BIASES[case], fill=lambda *shape: np.zeros(shape, "f4"))
    (layer,) = check(with_constant_nodes(model), feeds).children()
    assert layer.bias is not None


@pytest.mark.parametrize(
    ("steps", "shape"),
    [
        ("h = Conv (x, w)", (3,)),
        ("h = Conv (x, w)", (1, 1, 3, 1, 1)),
        ("c = Conv (x, w)  h = Transpose <perm = [0, 2, 1, 3]> (c)", (3, 1, 1)),
        ("c = Conv (x, w)  h = Relu (c)", (3, 1, 1)),
    ],
)
def test_other_sums_are_no_bias(steps, shape):
    module = check(*biased(steps, (2, 4, 3, 3), (3, 4, 1, 1), shape))
    assert [m.bias for m in module.modules() if isinstance(m, nn.Conv2d)] == [None]


def test_a_result_that_is_also_used_bare_takes_no_bias():
    text = "g (float[N, 4, 3] x) => (y, h) { h = Conv (x, w)  y = Add (h, b) }"
    model = parse(text, w=randn(3, 4, 1), b=randn(3, 1))
    check(model, {"x": randn(2, 4, 3)})
    assert "bias=False" in code_of(model)


def test_a_fixed_table_loads_under_any_name_if_its_values_are_the_same():
    module = onnx2fx.load(applied(FIXED["sinusoids"], "onnx::Mul_7"))
    [table] = module.state_dict().values()
    module.load_state_dict({"elsewhere": table.clone()})
    with pytest.raises(RuntimeError, match="elsewhere"):
        module.load_state_dict({"elsewhere": table + 1})
