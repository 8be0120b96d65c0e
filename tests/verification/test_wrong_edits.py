"""Wrong edits that one run, held to one scale, doesn't show."""

import re

import numpy as np
import onnx
import pytest

import onnx2fx
from onnx2fx.cli import main
from tests.support import parse, randn

DETECTOR = """g (float[1, 2, 8, 8] image) => (y)
    <float[2] b = {-9, -9}, float k = {640}> {
    p = Conv(image, box)  s = Sigmoid(p)  boxes = Mul(s, k)
    c = Conv(image, kind, b)  scores = Sigmoid(c)
    y = Concat <axis = 1> (boxes, scores)
}"""


def wrapped(model, folder, body, **options):
    """A file whose `forward` is `body`, in which `right` is the generated one."""
    path = onnx2fx.convert(model, folder, **options).module_path
    with path.open("a") as file:
        file.write(
            "\n_right = Model.forward\n"
            "def forward(self, x, *rest):\n"
            "    right = lambda *inputs: _right(self, *inputs)\n"
            f"    {body}\n"
            "Model.forward = forward\n"
        )
    return path


def verified(model, folder, body, **keywords):
    return onnx2fx.verify(model, module=wrapped(model, folder, body), **keywords)


@pytest.mark.parametrize("factor", [0, 1.05])
def test_small_scores_beside_large_boxes(tmp_path, factor):
    model = parse(DETECTOR, box=randn(2, 2, 1, 1), kind=randn(2, 2, 1, 1, seed=1))
    body = f"y = right(x); y[:, 2:] *= {factor}; return y"
    report = verified(model, tmp_path, body, inputs={"image": randn(1, 2, 8, 8) / 4})
    assert report.ok is False
    assert report.outputs[0].error < 1e-4
    assert "a part with a scale of its own" in report.notes[0]


@pytest.mark.parametrize("shape", ["1, n", "1, 8", "1, 1, 8"])
def test_a_mask_at_a_batch_of_one(tmp_path, shape):
    model = parse(f"""g (float[{shape}] x, int64[{shape}] mask) => (y) {{
        kept = Cast <to = 1> (mask)  y = Mul(x, kept)
    }}""")
    body = "return right(x, torch.ones_like(rest[0]))"
    assert verified(model, tmp_path, body).ok is False


@pytest.mark.parametrize(
    "body",
    [
        "return right(x[:2])",
        "return right(x[:, :12])",
        "return right(x[:, : x.shape[1] // 2 * 2])",
        "return right(x).squeeze(0)",
    ],
    ids=["batch", "length", "odd length", "batch of one"],
)
def test_code_that_is_right_at_one_size(tmp_path, body):
    model = parse("g (float[batch, length] x) => (y) { y = Cos(x) }")
    report = verified(model, tmp_path, body)
    assert report.ok is False
    assert report.inputs != {"x": "float32 [2, 12]"}
    assert verified(model, tmp_path / "fixed", body, inputs={"x": randn(2, 12)}).ok


@pytest.mark.parametrize("call", ["torch.cos(", "torch.sin("])
@pytest.mark.parametrize(
    ("port", "condition"),
    [("bool flag", "Not(flag)"), ("int64 sr", "Equal(sr, usual)")],
    ids=["flag", "sample rate"],
)
def test_either_branch(tmp_path, port, condition, call):
    model = parse(f"""g (float[4] x, {port}) => (y) <int64 usual = {{16000}}> {{
        c = {condition}
        y = If <then_branch = a () => (float[4] p) {{ p = Cos(x) }},
                else_branch = b () => (float[4] q) {{ q = Sin(x) }}> (c)
    }}""")
    path = onnx2fx.convert(model, tmp_path).module_path
    assert onnx2fx.verify(model, module=path).ok
    path.write_text(path.read_text().replace(call, "torch.tanh("))
    assert onnx2fx.verify(model, module=path).ok is False


def test_the_limit_of_a_relu6(tmp_path):
    model = parse(
        """g (float[1, 3, 4, 4] x) => (y) <float low = {0}, float high = {6}> {
            h = Conv(x, w)  y = Clip(h, low, high)
        }""",
        w=randn(4, 3, 1, 1) / 30,
    )
    path = onnx2fx.convert(model, tmp_path).module_path
    assert onnx2fx.verify(model, module=path).ok
    path.write_text(path.read_text().replace("relu6", "relu"))
    report = onnx2fx.verify(model, module=path)
    assert (report.ok, report.first_divergence.op) == (False, "Clip")
    assert "255 times the usual range" in str(report)


def test_a_float16_cast_loosens_only_what_it_rounds(tmp_path):
    model = parse("""g (float[4, 8] x, bool[4, 8] mask) => (y, half, masked) {
        y = Cos(x)  half = Cast <to = 10> (y)
        h = Cast <to = 10> (mask)  f = Cast <to = 1> (h)  masked = Mul(y, f)
    }""")
    body = "y, half, masked = right(x, *rest); return y * 1.002, half, masked * 1.002"
    report = verified(model, tmp_path, body)
    assert [output.ok for output in report.outputs] == [False, True, False]
    assert report.ok is False


@pytest.mark.parametrize("factor", [-1000, 0, 1.02])
def test_a_wrong_dequantised_module(tmp_path, factor):
    model = parse(
        """g (float[4, 8] x) => (y) <float scale = {0.05}, int8 zero = {0}> {
            q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)
            y = Cos(d)
        }"""
    )
    onnx.save(model, source := tmp_path / "model.onnx")
    path = wrapped(source, tmp_path, f"return right(x) * {factor}", dequantize=True)
    assert main(["verify", str(source), "--module", str(path)]) == 1


def test_a_module_that_raises_with_autograd_on(tmp_path):
    model = parse("g (float[2, 3] x) => (y) { y = MatMul(x, w) }", w=randn(3, 3))
    report = verified(model, tmp_path, "return torch.from_numpy(right(x).numpy())")
    assert report.ok is False
    assert "with autograd on, the module raised RuntimeError" in report.notes[0]


def test_an_input_with_a_default(tmp_path):
    model = parse("""g (float[n, 2] x, float strength) => (y) <float strength = {0.7}> {
        y = Mul(x, strength)
    }""")
    given = {"strength": np.float32(3)}
    assert onnx2fx.verify(model, inputs=given).ok
    # A file from a release that had no such keyword is right as far as it goes.
    path = wrapped(model, tmp_path, "return right(x)")
    path.write_text(path.read_text().replace("x, *rest)", "x)"))
    assert onnx2fx.verify(model, module=path).ok
    assert onnx2fx.verify(model, module=path, inputs=given).ok is False
    path.write_text(path.read_text().replace("(self, x):", "(self, x, strength=None):"))
    assert onnx2fx.verify(model, module=path).ok is False


def passes_only_unedited(model, folder, line):
    """`line` goes at the top of the generated `forward`. Gives the edit's report."""
    path = onnx2fx.convert(model, folder).module_path
    assert onnx2fx.verify(model, module=path).ok
    start = r"def forward\(.*?:\n"
    edited = re.sub(start, rf"\g<0>        {line}\n", path.read_text(), flags=re.S)
    path.write_text(edited)
    report = onnx2fx.verify(model, module=path)
    assert report.ok is False
    return report


@pytest.mark.parametrize(
    ("port", "nodes", "default"),
    [
        ("bool[N, 4] k", "y = Where(k, x, zero)", np.ones((1, 4), bool)),
        ("int64[1] k", "y, i = TopK(x, k)", np.array([1])),
        ("int64[1] k", "y, i = TopK(x, k)", np.array([4])),
        ("int64 k", "y = Gather<axis=1>(x, k)", np.array(0)),
    ],
    ids=["mask", "least count", "greatest count", "index"],
)
def test_an_ignored_default_that_is_no_float(tmp_path, port, nodes, default):
    text = f"g (float[N, 4] x, {port}) => (y) <float zero = {{0}}> {{ {nodes} }}"
    report = passes_only_unedited(parse(text, k=default), tmp_path, "k = None")
    assert "k" in report.inputs


@pytest.mark.parametrize(
    "nodes",
    [
        "f = Cast<to=1>(t)  y = Mul(x, f)",
        "y = GatherElements(x, t)",  # onnxruntime rejects an index over 3
    ],
    ids=["factor", "index"],
)
def test_integers_over_one(tmp_path, nodes):
    model = parse(f"g (float[4] x, int64[4] t) => (y) {{ {nodes} }}")
    report = passes_only_unedited(model, tmp_path, "t = t.clamp(max=1)")
    assert "times the usual range" in str(report)


def test_an_overwritten_input(tmp_path):
    model = parse("g (float[N, 4] x) => (y) { y = Relu(x) }")
    report = passes_only_unedited(model, tmp_path, "x.relu_()")
    assert report.notes == ["the module overwrote its input 'x'"]


@pytest.mark.parametrize(
    ("port", "nodes", "default"),
    [
        ("bool k", "y = Dropout(x, half, k)", np.array(False)),
        ("int64[2] k", "y = Reshape(x, k)", np.array([-1, 2])),
        ("int64[1] k", "y = ReduceSum(x, k)", np.array([0])),
        ("int64 k", "n = Cast<to=7>(x)  y = Div(n, k)", np.array(1)),
    ],
    ids=["training mode", "shape", "axis", "divisor"],
)
def test_other_values_of_a_default_raise_no_false_alarm(port, nodes, default):
    text = f"g (float[N, 4] x, {port}) => (y) <float half = {{0.5}}> {{ {nodes} }}"
    assert onnx2fx.verify(parse(text, k=default)).ok
