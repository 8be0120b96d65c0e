"""python -m model_checks.exporters MODULE FUNCTION MODEL.onnx SAMPLES.npz"""

import importlib
import sys
from pathlib import Path

import numpy as np

module, function, path, samples = sys.argv[1:]
export = getattr(importlib.import_module(f"{__package__}.{module}"), function)
np.savez(samples, *export(Path(path)))
