"""Installs what a recipe needs, apart from the project's environment, and runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from model_checks import cache
from model_checks.errors import UnavailableError
from model_checks.registry import CHECKS, Check

UNAVAILABLE = 3  # the exit status of a build whose downloads failed


def ensure_built(check: Check, rebuild: bool = False) -> Path:
    """The folder with `model.onnx` and `inputs_N.npz`."""
    folder = cache.folder("models", check.name)
    if (folder / "model.onnx").exists() and not rebuild:
        return folder
    if check.base:
        ensure_built(CHECKS[check.base])
    if check.origin.exporter:  # now, since what a recipe prints is hidden
        python_of(check.origin.exporter)
    python = Path(sys.executable) if check.origin.light else export_python()
    packages = [package(python, pin) for pin in check.origin.packages.split()]
    search_path = os.pathsep.join(map(str, [cache.CHECKOUT, *packages]))
    _announce(f"building {check.name}")
    # A process each, so that one model's stubs and memory don't reach the next.
    done = subprocess.run(
        [python, "-m", "model_checks.build", check.name],
        env={**os.environ, "PYTHONPATH": search_path},
        capture_output=True,
        text=True,
    )
    if done.returncode == UNAVAILABLE:
        raise UnavailableError(done.stderr.strip().splitlines()[-1])
    if done.returncode:
        raise RuntimeError(f"the recipe failed: {done.stderr.strip()[-2000:]}")
    return folder


def export_python() -> Path:
    if given := os.environ.get("ONNX2FX_EXPORT_PYTHON"):
        return Path(given)
    return python_of("export")


def python_of(name: str) -> Path:
    """The interpreter of the environment that `NAME-requirements.txt` describes."""
    requirements = Path(__file__).with_name(f"{name}-requirements.txt")
    folder = cache.folder("environment" if name == "export" else f"{name}-environment")
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed = folder / requirements.name
    if not installed.exists() or installed.read_text() != requirements.read_text():
        _announce(f"installing the {name} environment in {folder}")
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        _install(python, f"the {name} environment", "-r", str(requirements))
        shutil.copyfile(requirements, installed)
    return python


def package(python: Path, pin: str) -> Path:
    """One package in a folder of its own: several pin an older torch or numpy."""
    folder = cache.folder("packages", pin.replace("==", "-"))
    if not folder.exists():
        _announce(f"installing {pin}")
        partial = folder.with_name(f".{folder.name}")
        shutil.rmtree(partial, ignore_errors=True)
        _install(python, pin, "--no-deps", "--target", str(partial), pin)
        partial.rename(folder)
    return folder


def _install(python: Path, what: str, *arguments: str) -> None:
    command = [python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise UnavailableError(f"can't install {what}: {reason}")


def _announce(text: str) -> None:
    print(f"  {text}", file=sys.stderr, flush=True)
