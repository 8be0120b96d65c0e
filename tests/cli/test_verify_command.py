"""`onnx2fx verify`."""

import json

import numpy as np
import onnx
import pytest

import onnx2fx
from onnx2fx.cli import main
from tests.support import parse, randn


@pytest.fixture
def source(tmp_path):
    model = parse('g (float[n, 3] x) => (y) { ["wave"] y = Cos(x) }')
    onnx.save(model, tmp_path / "wave.onnx")
    return str(tmp_path / "wave.onnx")


def test_it_reports_each_output(source, capsys):
    assert main(["verify", source, "--dim", "n=5"]) == 0
    first, second, tried, last = capsys.readouterr().out.splitlines()
    assert first == "input   x  float32 [5, 3]"
    assert second.startswith("output  y  error ")
    assert tried == "tried 5 sets of inputs, of 1 size"
    assert last.startswith("passed")


def test_a_failure_as_json(source, tmp_path, capsys):
    path = onnx2fx.convert(source, tmp_path).module_path
    path.write_text(path.read_text().replace("torch.cos(x)", "torch.cos(x)[1:]"))
    np.savez(tmp_path / "in.npz", x=randn(4, 3))
    flags = ["--module", str(path), "--inputs", str(tmp_path / "in.npz"), "--json"]
    assert main(["verify", source, *flags]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], report["first_divergence"]["node"]) == (False, "wave")
    problem = "float32 [3, 3], expected float32 [4, 3]"
    output = {"name": "y", "error": None, "ok": False, "problem": problem}
    assert report["outputs"] == [output]


def test_a_random_model_is_no_failure(tmp_path, capsys):
    model = parse("g (float[9] x) => (y) { y = RandomUniformLike(x) }")
    onnx.save(model, tmp_path / "noise.onnx")
    assert main(["verify", str(tmp_path / "noise.onnx")]) == 0
    assert capsys.readouterr().out.endswith("random: neither passed nor failed\n")


def test_errors_set_the_exit_status(source, capsys):
    assert main(["verify", source, "--dim", "m=5"]) == 2
    assert main(["verify", f"{source}.absent", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "error"
    with pytest.raises(SystemExit, match="2"):
        main(["verify", source, "--dim", "n"])


def test_an_edit_may_print_and_import_its_neighbour(source, tmp_path, capsys):
    path = onnx2fx.convert(source, tmp_path).module_path
    (tmp_path / "my_logging.py").write_text("def log(x):\n    print(x)\n    return x\n")
    code = path.read_text().replace("torch.cos(x)", "log(torch.cos(x))")
    path.write_text(f"from my_logging import log\n{code}")
    assert main(["verify", source, "--module", str(path), "--json"]) == 0
    captured = capsys.readouterr()
    assert json.loads(captured.out)["ok"] and "tensor(" in captured.err
