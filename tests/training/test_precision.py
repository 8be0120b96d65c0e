"""`.half()` and `.to(torch.bfloat16)`."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import check, parse, randn, run_onnxruntime
from tests.training.standins import (
    ConvNet,
    Transformer,
    assert_near,
    converted,
    original,
)

pytestmark = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])

POSITIONS = """
    shape = Shape (x)
    length = Gather (shape, zero)
    whole = Range (zero, length, one)
    positions = Cast <to = 1> (whole)"""
NUMBERS = {"zero": np.int64(0), "one": np.int64(1), "ratio": np.float32(0.7)}


def check_halved(model, x, dtype, share=0.02, **others):
    """Compare with onnxruntime in float32, on an input that `dtype` holds exactly."""
    x = torch.from_numpy(x).to(dtype)
    feeds = {"x": x.float().numpy(), **others}
    module = check(model, feeds, atol=1e-3).to(dtype)
    got = module(x, *map(torch.from_numpy, others.values()))
    assert got.dtype == dtype
    assert_near(got, torch.from_numpy(run_onnxruntime(model, feeds)[0]), share)


@pytest.mark.parametrize("cls", [Transformer, ConvNet])
def test_a_model_follows_its_dtype(cls, dtype):
    inputs = cls.inputs()
    model = converted(cls).to(dtype)
    got = model(*(x.to(dtype) if x.is_floating_point() else x for x in inputs))
    assert got.dtype == dtype
    assert_near(got, original(cls)(*inputs), 0.05)
    got.float().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("low", [-1e4, -1e5, -1e9, -1e30, np.finfo("f4").min])
@pytest.mark.parametrize(
    "masking",
    [
        "s = Where (keep, x, low)",
        "k = Cast <to = 1> (keep)  d = Sub (unit, k)  m = Mul (d, low)  s = Add (x, m)",
        "m = Where (keep, nothing, low)  s = Add (x, m)",
    ],
)
def test_a_mask_gives_no_nan_even_in_a_row_of_padding(masking, low, dtype):
    text = f"g (float[N, 5] x, bool[N, 5] keep) => (y) {{ {masking} y = Softmax (s) }}"
    numbers = {"low": low, "unit": 1, "nothing": 0}
    model = parse(text, **{name: np.float32(n) for name, n in numbers.items()})
    x = randn(3, 5) * np.float32([[0], [1], [1]])
    check_halved(model, x, dtype, keep=np.tri(3, 5, -1, dtype=bool))


def test_an_index_from_positions_stays_exact(dtype):
    text = f"""g (float[N] x) => (y) {{ {POSITIONS}
        scaled = Mul (positions, ratio)
        indices = Cast <to = 7> (scaled)
        y = Gather (x, indices) }}"""
    check_halved(parse(text, **NUMBERS), randn(3001), dtype, share=0)


def test_a_size_from_a_size_stays_exact(dtype):
    text = """g (float[N] x) => (y) {
        shape = Shape (x)
        real = Cast <to = 1> (shape)
        scaled = Mul (real, ratio)
        down = Floor (scaled)
        end = Cast <to = 7> (down)
        y = Slice (x, start, end) }"""
    model = parse(text, start=np.array([0]), **NUMBERS)
    check_halved(model, randn(5003), dtype, share=0)


def test_a_scale_from_a_size_stays_exact(dtype):
    text = """g (float[1, 1, N] x) => (y) {
        shape = Shape (x)
        real = Cast <to = 1> (shape)
        scales = Div (wanted, real)
        y = Resize (x, , scales) }"""
    model = parse(text, wanted=np.float32([1, 1, 1700.5]))
    check_halved(model, randn(1, 1, 1001), dtype, share=0)


def test_a_mask_from_positions_stays_exact(dtype):
    text = f"""g (float[N] x) => (y) {{ {POSITIONS}
        keep = Less (positions, limit)
        y = Where (keep, x, ratio) }}"""
    model = parse(text, limit=np.float32(2803.5), **NUMBERS)
    check_halved(model, randn(3001), dtype, share=0.002)


@pytest.mark.parametrize("op", ["Mul", "MatMul"])
def test_far_positions_keep_their_phase(op, dtype):
    text = f"""g (float[N, 6] x) => (y) {{ {POSITIONS}
        column = Unsqueeze (positions, last)
        angles = {op} (column, inv_freq)
        cos = Cos (angles)
        h = Mul (x, cos)
        y = MatMul (h, w) }}"""
    frequencies = np.float32([0.5 ** np.arange(6)])
    model = parse(
        text, last=np.array([1]), inv_freq=frequencies, w=randn(6, 6), **NUMBERS
    )
    check_halved(model, randn(3001, 6), dtype)


@pytest.mark.parametrize(
    ("node", "parts"),
    [
        ("DFT (x)", 1),
        ("DFT <inverse = 1> (x)", 2),
        ("DFT <onesided = 1> (x)", 1),
        ("STFT (x, step, window)", 1),
        ("STFT (x, step, , length)", 1),
    ],
)
def test_fourier_transforms(node, parts, dtype):
    text = f"g (float[2, 32, {parts}] x) => (y) {{ y = {node} }}"
    sizes = {"step": np.int64(4), "length": np.int64(8)}
    model = parse(text, window=np.hanning(8).astype("f4"), **sizes)
    check_halved(model, randn(2, 32, parts), dtype)


def test_a_dynamically_quantised_layer_follows_the_dtype(dtype):
    text = """g (float[N, 6] x) => (y) {
        q, step, zero = DynamicQuantizeLinear (x)
        total = MatMulInteger (q, w, zero)
        real = Cast <to = 1> (total)
        both = Mul (step, w_scale)
        h = Mul (real, both)
        y = Add (h, bias) }"""
    w, scale = np.full((6, 5), 220, np.uint8), np.full(5, 0.01, np.float32)
    x = np.abs(randn(4, 6)) / 10 + 1
    check_halved(parse(text, w=w, w_scale=scale, bias=randn(5)), x, dtype)


def test_a_module_with_no_float_of_its_own_follows_the_dtype(dtype):
    text = """g (float[N, 6] x, int64[N, 6] keep) => (y) {
        ["/pre/MatMul"] h = MatMul (x, w)
        ["/mask/Cast"] k = Cast <to = 1> (keep)
        ["/mask/Mul"] m = Mul (k, ratio)
        ["/mask/Exp"] e = Exp (m)
        ["/mask/Tanh"] t = Tanh (e)
        ["/Mul"] s = Mul (h, t)
        ["/post/MatMul"] y = MatMul (s, v) }"""
    model = parse(text, w=randn(6, 6), v=randn(6, 4), **NUMBERS)
    assert hasattr(onnx2fx.load(model), "pre")
    check_halved(model, randn(3, 6), dtype, keep=np.tri(3, 6, dtype=np.int64))


@pytest.mark.parametrize("low", [-1e9, np.finfo("f4").min])
def test_a_choice_of_two_numbers_follows_a_model_with_no_float_input(low, dtype):
    model = parse(
        """g (int64[N] a_long_name_for_the_ids, bool[N] a_long_name_for_the_mask) => (y)
        {
            m = Where (a_long_name_for_the_mask, nothing, lowest)
            x = Gather (table, a_long_name_for_the_ids)
            sum = Add (x, m)
            y = Max (sum, m)
        }""",
        nothing=np.float32(0),
        lowest=np.float32(low),
        table=randn(100, 1),
    )
    inputs = np.array([3, 4]), np.array([True, False])
    module = check(
        model, dict(zip((i.name for i in model.graph.input), inputs, strict=True))
    )
    for each in (dtype, torch.float64):
        assert module.to(each)(*map(torch.from_numpy, inputs)).dtype == each
