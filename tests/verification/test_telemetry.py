"""onnxruntime's telemetry is off before it is imported, unless the user has chosen."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnx2fx.verification.oracle import import_onnxruntime
from onnx2fx.verification.session import OracleError, Session

VARIABLE = "ORT_DISABLE_TELEMETRY"
ROOT = Path(__file__).parents[2]


@pytest.fixture(params=[None, "0"], ids=["unset", "chosen"])
def seen(request, tmp_path, monkeypatch):
    """What a stand-in for onnxruntime, which fails to import, should say it saw."""
    (tmp_path / "onnxruntime.py").write_text(
        f"import os\nraise RuntimeError('saw ' + os.environ.get({VARIABLE!r}, 'none'))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.setenv(VARIABLE, request.param or "")
    if request.param is None:
        monkeypatch.delenv(VARIABLE)
    return f"saw {request.param or 1}"


def test_in_the_package(seen):
    with pytest.raises(RuntimeError, match=seen):
        import_onnxruntime()


def test_in_the_process_of_a_session(seen):
    with pytest.raises(OracleError, match=seen):
        Session(b"", None, threads=1)


@pytest.mark.parametrize(
    "arguments", [["-c", "import tests, onnxruntime"], ["examples/quickstart.py"]]
)
def test_in_the_tests_and_the_example(seen, arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert seen in done.stderr
