"""Measures the memory and time of `onnx2fx update` on the chain of `large_models`.

    python -m benchmarks.large_update --gigabytes 2.2

Needs Linux, and free disk space of three times the size.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from benchmarks.large_models import WEIGHT_BYTES, WIDTH, build
from onnx2fx import convert
from onnx2fx.updating.state import read_state

MARK = np.float32(7)


def mark(weights):
    """Changes item [0, 1] of every tensor, so that all are transposed and written."""
    with open(weights, "r+b") as file:
        for tensor in read_state(weights).values():
            file.seek(tensor.extent.offset + MARK.itemsize)
            file.write(MARK.tobytes())


def check(source, new):
    """Each matrix is the source's, but for the mark at [1, 0]."""
    models = [onnx.load(path, load_external_data=False) for path in (source, new)]
    for pair in zip(*(model.graph.initializer for model in models), strict=True):
        old, written = (
            np.fromfile(
                path.parent / at["location"],
                np.float32,
                WIDTH**2,
                "",
                int(at["offset"]),
            )
            for path, tensor in zip((source, new), pair, strict=True)
            for at in [{entry.key: entry.value for entry in tensor.external_data}]
        )
        old[WIDTH] = MARK
        assert np.array_equal(old, written)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2.2)
    parser.add_argument("--folder", type=Path, help="where to put the files")
    arguments = parser.parse_args()
    layers = math.ceil(arguments.gigabytes * 1e9 / WEIGHT_BYTES)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, _ = build(Path(folder), layers)
        result, new = convert(source, folder), Path(folder, "new.onnx")
        mark(result.weights_path)
        command = ["update", source, "--module", result.module_path, "-o", new]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "onnx2fx", *command])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        check(source, new)
    print(
        f"{layers * WEIGHT_BYTES / 1e9:.1f} GB: {usage.ru_maxrss * 1024 / 1e6:.0f} MB, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {seconds:.0f} s in all"
    )


if __name__ == "__main__":
    main()
