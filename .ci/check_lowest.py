"""Runs quick tests with each dependency at its lower bound, in `.venv-lowest`.

    python dev.py lowest [ARG...]

Arguments go to pytest, in place of the quick set.
"""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-lowest"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# They need no operator, exporter or compiler feature that came after the bounds.
QUICK = """cases emit/test_generated_file.py emit/test_control.py
output/test_overwriting.py cli/test_inspect_command.py cli/test_verify_command.py
recover/test_quantized_layers.py updating/test_places.py updating/test_quantised.py
updating/test_norms.py verification/test_verify.py language/test_genai_files.py
training/test_gradients.py""".split()
# The oldest onnxruntime is itself wrong in the first two (see docs/installing.md), and
# can't load the third's model.
WRONG_ORACLE = (
    "test_sequences_are_made_and_compared or packed_table_with_zero_points"
    " or (test_schemes and experts)"
)


def lowest() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    bounds = [*project["dependencies"], *project["optional-dependencies"]["verify"]]
    return [bound.replace(">=", "==") for bound in bounds]


def main(arguments: list[str]) -> int:
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    tools = ["hypothesis", "pytest", "pytest-xdist", "ruff"]
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, *lowest(), *tools], check=True)
    quick = [
        "-n",
        "auto",
        "-q",
        "-k",
        f"not ({WRONG_ORACLE})",
        *(f"tests/{path}" for path in QUICK),
    ]
    command = [PYTHON, "-m", "pytest", "-p", "no:cacheprovider", *(arguments or quick)]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.call(command, cwd=ROOT, env=variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
