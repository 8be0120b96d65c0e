"""The checks can fail, and never pass a model that they didn't run."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

from model_checks import cache, results
from model_checks.__main__ import main
from model_checks.build import require_signal
from model_checks.comparisons import (
    Comparison,
    error_in_any_order,
    largest_error,
    length_error,
)
from model_checks.expectations import Generated, at_most, fixed, nothing_frozen
from model_checks.families import CHECKS
from model_checks.families.keras import ONE_STEP
from model_checks.registry import Origin, check
from model_checks.toolkit.edits import erfc_as_erf, sigmoid_as_exp
from model_checks.toolkit.runtime import oracle, outputs
from tests.support import parse, randn


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2FX_CHECKS_CACHE", str(tmp_path))
    yield
    CHECKS.pop("noise", None)


def test_a_model_that_is_absent_is_skipped(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ONNX2FX_MODEL_FILES", str(tmp_path))
    assert main(["run", "face_detector_640"]) == 0
    assert "0 passed, 0 failed, 1 skipped" in capsys.readouterr().out
    page = results.page([CHECKS["face_detector_640"], CHECKS["minilm"]])
    assert "| skipped: face_detector_640.onnx is absent" in page
    assert "| skipped: not run |" in page


def test_a_model_made_from_an_absent_one_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2FX_MODEL_FILES", str(tmp_path))
    assert main(["run", "yunet_fp16"]) == 0
    assert results.latest("yunet_fp16").skipped.startswith("yunet_320.onnx is absent")


def problems_of_noise(*expect, **options):
    check("noise", Origin("a test", "random"), *expect, **options)(lambda path: [])
    folder = cache.folder("models", "noise")
    folder.mkdir(parents=True)
    model = parse("g (float[9] x) => (y) { y = RandomNormalLike(x) }")
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs_0.npz", x=randn(9))
    assert main(["run", "noise"]) == 1
    return "\n".join(results.latest("noise").problems)


def test_wrong_outputs_and_unmet_expectations_fail():
    found = problems_of_noise(at_most(3))
    for problem in ("error is over", "--flat differs", "to_fx differs", "limit of 3"):
        assert problem in found


def test_a_loose_comparison_does_not_excuse_the_other_forms():
    found = problems_of_noise(compare=Comparison(length_error))
    assert "error is over" not in found
    assert "--flat differs" in found and "to_fx differs" in found


def generated_with(tmp_path, statement):
    (tmp_path / "model.py").write_text(
        "import torch\nfrom torch import nn\n\n"
        f"def load():\n    m = nn.BatchNorm1d(3)\n    {statement}\n    return m\n"
    )
    return Generated(tmp_path / "model.onnx", tmp_path / "model.py")


@pytest.mark.parametrize(
    ("statement", "frozen"),
    [
        ("m.shift = nn.Buffer(torch.rand(3))", True),
        ("m.shift = -0.14967325", True),
        ("m.state = nn.Buffer(torch.zeros(3))", False),
        ("m.scale, m.eps = 0.70710677, 0.001", False),
    ],
)
def test_a_frozen_weight_is_noticed(tmp_path, statement, frozen):
    assert bool(nothing_frozen(generated_with(tmp_path, statement))) == frozen


@pytest.mark.parametrize(
    ("statement", "problem"),
    [
        ("m.grid = nn.Buffer(torch.ones(2, 7))", None),
        (
            "m.grid = nn.Parameter(torch.ones(2, 7))",
            "grid is a parameter, but holds it",
        ),
        ("pass", "no buffer holds it"),
    ],
)
def test_a_table_that_trains_is_noticed(tmp_path, statement, problem):
    assert fixed("it", 7)(generated_with(tmp_path, statement)) == problem


def test_the_quick_tier_needs_no_other_environment():
    for each in CHECKS.values():
        if each.quick:
            assert each.origin.light and not each.origin.exporter and not each.base


def test_an_output_must_depend_on_the_input(tmp_path):
    def require(body):
        model = parse(f"g (float[3, 4] x) => (y) {{ {body} }}", opset=17)
        onnx.save(model, tmp_path / "model.onnx")
        require_signal(tmp_path, {"x": randn(3, 4)})

    require("y = ReduceMax<axes=[1]>(x)")
    with pytest.raises(ValueError, match="y hardly depends on the inputs"):
        require("y = Sub(x, x)")


@pytest.mark.parametrize(
    ("op", "respell", "exact", "x"),
    [
        ("Erfc", erfc_as_erf, torch.erfc, [-2, 0, 0.5]),
        ("Sigmoid", sigmoid_as_exp, torch.sigmoid, [-30, -17, 3]),
    ],
)
def test_the_oracle_runs_a_twin(tmp_path, op, respell, exact, x):
    model = parse(f"g (float[3] x) => (y) {{ y = {op}(x) }}")
    onnx.save(model, tmp_path / "model.onnx")
    respell(tmp_path / "model.onnx", tmp_path / "oracle.onnx")
    [got] = outputs(oracle(tmp_path), {"x": np.float32(x)})
    np.testing.assert_allclose(got, exact(torch.tensor(x).double()), rtol=1e-5)


@pytest.mark.parametrize("package", ["model_checks", "benchmarks"])
@pytest.mark.parametrize(("given", "wanted"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_chose(package, given, wanted, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if given:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", given)
    code = f"import {package}, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    said = subprocess.check_output([sys.executable, "-c", code], cwd=cache.CHECKOUT)
    assert said.decode().strip() == wanted


def test_one_step_allows_one_step():
    steps = np.float32([[0, 3, 200]])
    errors = [ONE_STEP.measure([(steps + n) / 255], [steps / 255]) for n in (1, 2)]
    assert errors[0] < ONE_STEP.limit < errors[1]


def test_comparisons():
    rows = randn(1, 5, 3)
    assert largest_error([rows * 1.01], [rows]) == pytest.approx(0.01, rel=1e-3)
    assert largest_error([rows * np.nan], [rows]) == np.inf
    assert largest_error([rows[0]], [rows]) == np.inf
    assert error_in_any_order([rows[:, ::-1]], [rows]) == 0
    assert error_in_any_order([rows[:, [0, 0, 2, 3, 4]]], [rows]) > 0.1
    # The rows of several outputs must move together.
    assert error_in_any_order([rows[:, ::-1], rows], [rows, rows]) > 0.1
