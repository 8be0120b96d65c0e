"""The public interface. It may grow, but nothing pinned here may change or go."""

import dataclasses
import inspect
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnx2fx
from onnx2fx.cli import main
from onnx2fx.ir.formulas import KEYWORDS
from onnx2fx.options import Options
from tests.support import parse, randn

STORED = Path(__file__).parent / "stamp_1"
SIGNATURES = {
    "convert": "(source, out_dir, name=None, force=False, **options)",
    "load": "(source, device=None, **options)",
    "to_fx": "(source, **options)",
    "verify": "(source, *, module=None, inputs=None, dims=None, device=None, "
    "rtol=None, atol=0.0, **options)",
    "update": "(source, module, out, weights=None, force=False)",
    "register_op": "(name, domain='', since=1)",
}
FLAGS = {
    "convert": "-o --output --jobs --force --verify --json --quiet --flat "
    "--explicit-broadcast --free-batch --dequantize --fix --cut --batch-norm --plugin",
    "verify": "--module --inputs --dim --device --rtol --atol --plugin --json",
    "update": "--module --weights -o --output --force --json",
    "inspect": "--values --tree --plugin --json",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_public_names():
    assert sorted(onnx2fx.__all__) == sorted([*SIGNATURES, "backend", "Error"])
    assert {
        name: signature(getattr(onnx2fx, name)) for name in SIGNATURES
    } == SIGNATURES
    assert issubclass(onnx2fx.Error, Exception)
    for name in (
        "prepare",
        "run_model",
        "run_node",
        "supports_device",
        "is_compatible",
    ):
        assert callable(getattr(onnx2fx.backend, name))


def test_the_options():
    assert dataclasses.asdict(Options()) == {
        "flat": False,
        "explicit_broadcast": False,
        "free_batch": False,
        "dequantize": False,
        "fix": {},
        "cut": (),
        "batch_norm": None,
        "plugin": (),
    }


@pytest.mark.parametrize("command", FLAGS)
def test_the_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    flags = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
    assert flags - {"-h", "--help"} == set(FLAGS[command].split())
    assert re.search(rf"(?i)examples?:\s+onnx2fx {command} ", text)


def test_results_reports_and_the_generated_file(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    result = onnx2fx.convert(model, tmp_path)
    assert result.module_path == tmp_path / "model.py"
    assert result.weights_path == tmp_path / "model.safetensors"
    assert result.warnings == []
    generated = runpy.run_path(str(result.module_path))
    assert signature(generated["load"]) == "(weights=None, *, device=None, dtype=None)"
    assert isinstance(generated["load"](), generated["Model"])
    report = onnx2fx.verify(model)
    assert (report.ok, report.status, report.first_divergence) == (True, "passed", None)
    assert [(o.name, o.error, o.ok) for o in report.outputs] == [("y", 0, True)]


def test_the_keywords_for_sizes(tmp_path):
    assert set(KEYWORDS) == {
        *("num_classes", "in_channels", "vocab_size", "num_layers"),
        *("hidden_size", "mlp_size", "num_heads", "num_kv_heads"),
    }
    text = "g (float[N, 2] x) => (y) { z = MatMul(x, w)  y = Softmax(z) }"
    result = onnx2fx.convert(parse(text, w=randn(2, 3)), tmp_path)
    generated = runpy.run_path(str(result.module_path))
    assert signature(generated["Model"]) == "(*, num_classes=3)"
    assert signature(generated["load"]).endswith("dtype=None, **sizes)")


def test_output_of_the_first_format_still_loads_and_is_recognised(tmp_path):
    """The files in `stamp_1` are never regenerated: they stand for what users have."""
    shutil.copy(STORED / "old.py.txt", tmp_path / "old.py")
    shutil.copy(STORED / "old.safetensors", tmp_path)
    source = onnx.parser.parse_model((STORED / "old.onnxtxt").read_text())
    module = runpy.run_path(str(tmp_path / "old.py"))["load"]()
    x = torch.tensor([[1.0, -2.0]])
    np.testing.assert_allclose(module(x).detach(), [[0.0, 0.0, 8.5]])
    torch.testing.assert_close(module(x), onnx2fx.load(source)(x))
    # Only a file that is known to be untouched is replaced without `force`.
    onnx2fx.convert(source, tmp_path, "old", flat=True)
    assert (tmp_path / "old.py").read_text() != (STORED / "old.py.txt").read_text()
