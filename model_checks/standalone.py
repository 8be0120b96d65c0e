"""Runs a printed file where neither onnx2fx nor onnx can be imported.

python standalone.py MODULE.py OUT_DIR INPUTS.npz...
"""

import importlib
import sys
from pathlib import Path

import numpy as np
import torch


def main(module: Path, out_dir: Path, *all_inputs: Path) -> None:
    sys.modules.update(dict.fromkeys(["onnx2fx", "onnx", "onnxruntime"]))
    sys.path[0] = str(module.parent)
    sys.dont_write_bytecode = True  # or a rewritten file could run stale bytecode
    model = importlib.import_module(module.stem).load()
    for index, inputs in enumerate(all_inputs):
        with torch.no_grad():
            result = model(*map(torch.from_numpy, np.load(inputs).values()))
        outputs = result if isinstance(result, tuple) else (result,)
        np.savez(out_dir / f"outputs_{index}.npz", *(y.numpy() for y in outputs))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
