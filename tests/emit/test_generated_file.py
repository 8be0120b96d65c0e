"""What every generated file promises."""

import subprocess
import sys
from pathlib import Path

import black
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

import onnx2fx
from tests.recover.random_models import RandomModel
from tests.support import arguments, assert_same, check, code_of, parse, randn

GOLDEN = Path(__file__).parent / "golden"


def golden_model(name):
    """The weights are declared as inputs named `w...`, to keep the text short."""
    model = onnx.parser.parse_model((GOLDEN / f"{name}.onnxtxt").read_text())
    for seed, value in enumerate(model.graph.input):
        if value.name.endswith(("weight", "bias")) or value.name.startswith("onnx::"):
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            tensor = onnx.numpy_helper.from_array(
                0.3 * randn(*shape, seed=seed), value.name
            )
            model.graph.initializer.append(tensor)
    return model


@pytest.mark.parametrize(
    ("name", "feeds"),
    [
        ("attention", {"tokens": randn(2, 5, 8), "mask": randn(2, 5) > -1}),
        ("convnet", {"image": randn(2, 3, 9, 12)}),
        ("indexing", {"x": randn(3, 4, 6)}),
    ],
)
def test_golden_files(name, feeds, request):
    model = golden_model(name)
    check(model, feeds)
    path = GOLDEN / f"{name}.txt"
    if request.config.getoption("--update-golden"):
        path.write_text(code_of(model))
    assert code_of(model) == path.read_text()


def test_files_pass_black_and_ruff(tmp_path):
    for seed in range(12):
        path = onnx2fx.convert(
            RandomModel(seed).build(), tmp_path, f"m{seed}"
        ).module_path
        code = path.read_text()
        assert black.format_str(code, mode=black.Mode()) == code
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F,I"]
    subprocess.run([*ruff, "--no-cache", tmp_path], check=True)


def test_the_file_runs_elsewhere_without_onnx_and_reloads_saved_weights(tmp_path):
    model, feeds = golden_model("convnet"), {"image": randn(1, 3, 8, 8)}
    onnx2fx.convert(model, tmp_path / "out", "net")
    module, inputs = check(model, feeds), arguments(model, feeds)
    before = module(*inputs)
    for parameter in module.parameters():
        parameter.data += 0.1
    save_file(module.state_dict(), tmp_path / "tuned.safetensors")
    torch.save((inputs, before, module(*inputs)), tmp_path / "case.pt")
    script = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnx2fx", "onnxruntime", "black"]))
sys.path.insert(0, "out")
import torch, net
inputs, before, after = torch.load("case.pt")
assert not net.load().training
torch.testing.assert_close(net.load()(*inputs), before)
torch.testing.assert_close(net.load("tuned.safetensors")(*inputs), after)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_last_inputs_that_nothing_reads_may_be_left_out():
    model = parse(
        """g (float[N, 3] x, float[1] a, float[N, 3] b, float[3] c) => (y) {
            s = Sub(x, val_1)  y = Mul(s, b)
        }""",
        val_1=np.float32([0.485, 0.456, 0.406]).reshape(1, 1, 1, 1, 1, 3),
    )
    feeds = {"x": randn(2, 3), "a": randn(1), "b": randn(2, 3, seed=1), "c": randn(3)}
    module, (x, a, b, c) = check(model, feeds), arguments(model, feeds)
    assert torch.equal(module(x, a, b), module(x, a, b, c))
    with pytest.raises(TypeError, match="'b'"):
        module(x, a)
    code = code_of(model)
    assert "c: float32[3], unused" in code and "mean = torch.tensor(" in code


def test_inputs_go_by_position_or_by_sanitised_name():
    model = parse(
        """g (float[2] "in:0", float[2] "class", float[2] input) => (y) {
            d = Sub("in:0", "class")  y = Mul(d, input)
        }"""
    )
    a, b, c = torch.randn(3, 2)
    assert_same(onnx2fx.load(model)(input=c, class_=b, in_0=a), [(a - b) * c])


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("a = Sub(x, z)  y = Sub(x, a)", "x - (x - z)"),
        ("a = Mul(x, z)  y = Div(x, a)", "x / (x * z)"),
        ("a = Neg(x)  y = Pow(a, two)", "(-x) ** 2"),
        ("a = Abs(x)  b = Pow(a, z)  y = Pow(b, z)", "(torch.abs(x) ** z) ** z"),
        ("a = Less(x, z)  b = Less(z, two)  y = Equal(a, b)", "(x < z) == (z < 2)"),
        ("a = Less(x, z)  b = Less(z, two)  y = And(a, b)", "(x < z) & (z < 2)"),
        ("a = Add(x, z)  y = Softmax(a)", "(x + z).softmax(dim=-1)"),
        ("y = Mul(x, tiny)", "x * 1e-5"),
    ],
)
def test_expressions_have_just_the_brackets_that_they_need(body, text):
    constants = {"two": np.array(2, np.float32), "tiny": np.array(1e-5, np.float32)}
    model = parse(f"g (float[3, 2] x, float[3, 2] z) => (y) {{ {body} }}", **constants)
    check(model, {"x": randn(3, 2), "z": randn(3, 2, seed=1)})
    assert f"return {text}\n" in code_of(model)


def test_a_model_with_no_inputs_follows_its_device():
    model = parse("g () => (y) { y = Constant <value = int64[2] {3, 4}> () }")
    assert check(model, {}).to("meta")().device.type == "meta"
