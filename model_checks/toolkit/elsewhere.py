"""Calls a function of `exporters/`, in the environment that has its framework."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from model_checks.environment import python_of


def export_elsewhere(path, origin, module, function):
    """Returns the feeds."""
    command = [python_of(origin.exporter), "-m", "model_checks.exporters"]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "samples.npz")
        subprocess.run([*command, module, function, path, file], check=True)
        [port] = onnx.load(path).graph.input
        return [{port.name: sample} for sample in np.load(file).values()]
