"""`fix` and `cut`. The oracle is onnxruntime on the whole file."""

import inspect
import json

import numpy as np
import onnx
import pytest
import torch

import onnx2fx
from onnx2fx import backend
from onnx2fx.cli import main
from onnx2fx.errors import UsageError
from onnx2fx.options import Options
from onnx2fx.output.stamp import stamped_options
from tests.support import assert_same, check, code_of, parse, randn, run_onnxruntime

X = randn(2, 4)


def two_rates():
    return parse(
        """g (float[N, 4] x, int64 sr) => (float[N, 3] y) {
            high = Constant <value = int64 {16000}> ()
            is_high = Equal(sr, high)
            y = If(is_high) <
                then_branch = a () => (t) { h = MatMul(x, w1)  t = Relu(h) },
                else_branch = b () => (e) { h = MatMul(x, w2)  e = Tanh(h) }>
        }""",
        w1=randn(4, 3),
        w2=randn(4, 3, seed=1),
    )


def classifier(tail="Softmax(logits)"):
    return parse(
        f"""g (float[N, 4] x, float[1] bias) => (float[N, 3] y) {{
            features = Relu(x)  logits = MatMul(features, w)
            scores = {tail}  y = Add(scores, bias)
        }}""",
        w=randn(4, 3),
    )


def parameters_of(module):
    return list(inspect.signature(module.forward).parameters)


@pytest.mark.parametrize("rate", [16000, 8000])
def test_a_fixed_input_leaves_one_branch(rate):
    model = two_rates()
    expected = run_onnxruntime(model, {"x": X, "sr": np.array(rate)})
    module = check(model, {"x": X}, expected=[expected], fix={"sr": rate})
    assert parameters_of(module) == ["x"]
    assert len(module.state_dict()) == 1
    assert "else" not in code_of(model, fix={"sr": rate}).partition("def load")[0]
    assert model == two_rates()


def test_a_dead_branch_may_be_unsupported():
    model = two_rates()
    expected = run_onnxruntime(model, {"x": X, "sr": np.array(16000)})
    model.graph.node[2].attribute[1].g.node[1].op_type = "Mystery"
    check(model, {"x": X}, expected=[expected], fix={"sr": 16000})
    with pytest.raises(onnx2fx.Error, match="Mystery"):
        onnx2fx.load(model, fix={"sr": 8000})


def test_branches_that_use_the_same_names_stay_apart():
    model = parse(
        """g (float[N, 4] x, bool[1] flag) => (y) {
            p = If(flag) <
                then_branch = a () => (t) { h = Neg(x)  t = Relu(h) },
                else_branch = b () => (t) { t = Abs(x) }>
            q = If(flag) <
                then_branch = c () => (t) { h = Exp(x)  t = Add(h, p) },
                else_branch = d () => (t) { t = Sin(p) }>
            y = Sub(p, q)
        }"""
    )
    expected = run_onnxruntime(model, {"x": X, "flag": np.array([True])})
    check(model, {"x": X}, expected=[expected], fix={"flag": True})


@pytest.mark.parametrize(
    ("declared", "value", "array"),
    [
        ("[N, 4]", 2, np.full((2, 4), 2)),
        ("[other, 4]", 0.5, np.full((1, 4), 0.5)),
        ("[4]", [1, 2, 3, 4], np.arange(1, 5)),
        ("[4]", torch.arange(4.0), np.arange(4)),
        ("", np.float32(3), np.array(3)),
    ],
)
def test_a_value_takes_the_type_of_its_input(declared, value, array):
    model = parse(
        f"g (float[N, 4] x, float{declared} k) => (y, z) {{y = Mul(x, k) z = Neg(k)}}"
    )
    expected = run_onnxruntime(model, {"x": X, "k": array.astype(np.float32)})
    module = check(model, {"x": X}, expected=[expected], fix={"k": value})
    assert not list(module.parameters())


def test_cut_returns_values_in_order_and_drops_the_rest():
    whole = classifier()
    whole.graph.output.extend(
        onnx.ValueInfoProto(name=n) for n in ("logits", "features")
    )
    _, *expected = run_onnxruntime(whole, {"x": X, "bias": randn(1)})
    model, cut = classifier("Mystery(logits)"), ["logits", "features"]
    module = check(model, {"x": X}, expected=[expected], cut=cut)
    assert parameters_of(module) == ["x"]
    assert not onnx2fx.load(model, cut="features").state_dict()
    assert backend.is_compatible(model, cut=cut)
    assert_same(
        tuple(map(torch.tensor, backend.run_model(model, [X], cut=cut))), expected
    )


def test_a_value_in_a_branch_can_be_cut_once_that_is_decided():
    with pytest.raises(UsageError, match=r"only inside If .*--fix"):
        onnx2fx.load(two_rates(), cut=["h"])
    expected = [X @ randn(4, 3)]
    check(two_rates(), {"x": X}, expected=[expected], cut=["h"], fix={"sr": 16000})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cut": ["is_hihg"]}, "no value 'is_hihg' to cut at; the nearest: 'is_high'"),
        ({"cut": ["y", "y"]}, "names 'y' twice"),
        ({"cut": [3]}, "must be a list of names"),
        ({"fix": {"SR": 1}}, "no input 'SR' to fix; the nearest: 'sr'"),
        ({"fix": {"rate": 1}}, "it has 'x', 'sr'"),
        ({"fix": {"sr": 0.5}}, "int64, which can't hold 0.5"),
        ({"fix": {"sr": "16k"}}, "give a bool, a number"),
        ({"fix": {"x": [1, 2]}}, r"has the shape \['N', 4\], not \[2\]"),
        ({"fix": {"x": [[1], []]}}, "differ in length"),
        ({"fix": {"x": 1e300}}, "float32, which can't hold"),
        ({"fix": ["sr=1"]}, "must map inputs to values"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        onnx2fx.load(two_rates(), **options)


def test_the_stamp_gives_back_any_options():
    options = Options(
        flat=True, fix={"a b=\n": [[1.5, float("inf")]]}, cut=["é\n#", "x"]
    )
    assert (
        Options.of_stamp(f"# options: {' '.join(options.stamp_words())}\n") == options
    )


def test_the_command_line_needs_to_be_told_once(tmp_path, capsys):
    source, module = tmp_path / "vad.onnx", tmp_path / "vad.py"
    onnx.save(two_rates(), source)

    def convert(*flags):
        main(["convert", str(source), "-o", str(tmp_path), "--json", *flags])
        return json.loads(capsys.readouterr().out)["models"][0]["status"]

    assert convert("--fix", "sr=8000", "--cut", "h") == "converted"
    assert stamped_options(module) == Options(fix={"sr": 8000}, cut=["h"])
    np.savez(tmp_path / "real.npz", x=X, sr=8000)
    assert onnx2fx.verify(source, module=module, inputs=tmp_path / "real.npz").ok
    assert convert("--fix", "sr=8000", "--cut", "h") == "skipped"
    assert convert("--fix", "sr=16000", "--cut", "h") == "converted"
    assert not onnx2fx.verify(source, module=module, fix={"sr": 8000}).ok
    with pytest.raises(SystemExit):
        convert("--fix", "sr")
    assert "is not INPUT=VALUE" in capsys.readouterr().err


def test_inspect_lists_the_values(tmp_path, capsys):
    onnx.save(classifier("Mystery(logits)"), tmp_path / "model.onnx")
    main(["inspect", str(tmp_path / "model.onnx"), "--values"])
    assert capsys.readouterr().out.split("\n\n")[1] == (
        "Relu     features: float32 [N, 4]\n"
        "MatMul   logits: float32 [N, 3]\n"
        "Mystery  scores: unknown of any shape\n"
        "Add      y: float32 [N, 3]\n"
    )
    main(["inspect", str(tmp_path / "model.onnx"), "--values", "--json"])
    logits = {"name": "logits", "op": "MatMul", "type": "float32", "shape": ["N", 3]}
    assert json.loads(capsys.readouterr().out)["values"][1] == logits


def test_a_table_of_text_labels_is_refused_with_the_advice_to_cut():
    model = parse(
        """g (float[N, 2] x) => (string[N] y) <string[2] labels = {"a", "b"}> {
        p = Softmax(x) i = ArgMax<axis = 1, keepdims = 0>(p) y = Gather(labels, i) }"""
    )
    with pytest.raises(onnx2fx.Error, match=r"'labels'.*--cut"):
        onnx2fx.load(model)
    assert onnx2fx.load(model, cut=["p"])(torch.zeros(1, 2)).tolist() == [[0.5, 0.5]]
