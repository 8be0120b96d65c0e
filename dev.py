"""Runs the example, the tests or the checks, in a virtual environment of its own.

    python dev.py example        convert a small model, run it, and compare
    python dev.py finetune       fine-tune a converted MiniLM; see docs/training.md
    python dev.py round-trip     a new head, trained and put back into its ONNX file
    python dev.py test [ARG...]  the tests; arguments go to pytest
    python dev.py lint           ruff on all code, mypy on the source
    python dev.py wheel          install a built wheel elsewhere, and use it there
    python dev.py lowest [ARG...]  quick tests with the oldest packages that are allowed
    python dev.py models [ARG...]  checks on real models; see docs/models.md
    python dev.py benchmark [ARG...]  timings; see docs/performance.md

Needs nothing but Python 3.11 or newer. The environment is `.venv`, beside this file.
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP = ["-m", "pip", "install", "--quiet"]
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def commands(task: str, arguments: list[str]) -> list[list[str]]:
    match task:
        case "example":
            return [["examples/quickstart.py", *arguments]]
        case "finetune":
            return [["examples/finetune.py", *arguments]]
        case "round-trip":
            return [["examples/round_trip.py", *arguments]]
        case "test":
            return [["-m", "pytest", *(arguments or ["-n", "auto", "-q"])]]
        case "lint":
            return [
                ["-m", "ruff", "check"],
                ["-m", "ruff", "format", "--check"],
                ["-m", "mypy"],
            ]
        case "wheel":
            return [[".ci/check_wheel.py", *arguments]]
        case "lowest":
            return [[".ci/check_lowest.py", *arguments]]
        case "models":
            return [["-m", "model_checks", *(arguments or ["run", "--quick"])]]
        case "benchmark":
            return [["-m", "benchmarks", *arguments]]
    return []


def set_up() -> None:
    """Install the checkout, unless that was done for this `pyproject.toml`."""
    receipt = ENVIRONMENT / "installed.txt"
    project = (ROOT / "pyproject.toml").read_text("utf-8")
    wanted = hashlib.sha256(project.encode()).hexdigest()
    if receipt.exists() and receipt.read_text() == wanted:
        return
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        sys.exit(
            "torch has no wheels for Intel Macs since 2.2. On Apple silicon, use an "
            "arm64 Python; otherwise install torch with conda, and then this checkout."
        )
    print(f"Installing into {ENVIRONMENT}; this takes a few minutes.", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        install_cpu_build(re.findall(r"torch==[\d.]+", project)[0])
    run([*PIP, "--editable", ".[dev]"])
    receipt.write_text(wanted)


def install_cpu_build(pin: str) -> None:
    """Linux's usual torch brings several GB of CUDA. pip's own index is asked first."""
    command = [PYTHON, *PIP, "--no-deps", "--retries=1", f"{pin}+cpu"]
    for index in ([], ["--index-url", CPU_BUILDS]):
        if subprocess.run([*command, *index], capture_output=True).returncode == 0:
            return
    print("Found no CPU build of torch, so pip takes the usual one.", file=sys.stderr)


def run(arguments: list[str]) -> None:
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("onnx2fx needs Python 3.11 or newer.")
    steps = commands(sys.argv[1], sys.argv[2:]) if len(sys.argv) > 1 else []
    if not steps:
        sys.exit(__doc__)
    set_up()
    for step in steps:
        run(step)


if __name__ == "__main__":
    main()
