"""The checks can fail, and never pass a model that they didn't run."""

import numpy as np
import onnx
import pytest

from model_checks import cache, results
from model_checks.__main__ import main
from model_checks.comparisons import error_in_any_order, largest_error
from model_checks.expectations import at_most
from model_checks.families import CHECKS
from model_checks.registry import Origin, check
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


def test_wrong_outputs_and_unmet_expectations_fail():
    check("noise", Origin("a test", "random"), at_most(3))(lambda path: [])
    folder = cache.folder("models", "noise")
    folder.mkdir(parents=True)
    model = parse("g (float[9] x) => (y) { y = RandomNormalLike(x) }")
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs_0.npz", x=randn(9))
    assert main(["run", "noise"]) == 1
    found = "\n".join(results.latest("noise").problems)
    for problem in ("error is over", "--flat differs", "to_fx differs", "limit of 3"):
        assert problem in found


def test_comparisons():
    rows = randn(1, 5, 3)
    assert largest_error([rows * 1.01], [rows]) == pytest.approx(0.01, rel=1e-3)
    assert largest_error([rows * np.nan], [rows]) == np.inf
    assert largest_error([rows[0]], [rows]) == np.inf
    assert error_in_any_order([rows[:, ::-1]], [rows]) == 0
    assert error_in_any_order([rows[:, [0, 0, 2, 3, 4]]], [rows]) > 0.1
    # The rows of several outputs must move together.
    assert error_in_any_order([rows[:, ::-1], rows], [rows, rows]) > 0.1
