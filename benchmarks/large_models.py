"""Measures memory and speed on a made-up chain of 64 MB MatMul weights.

    python -m benchmarks.large_models --gigabytes 3 10 --folder /some/disk

Needs Linux, for its memory figures, and free disk space of twice the largest size.
"""

import argparse
import math
import os
import runpy
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import torch

from onnx2fx import convert

WIDTH = 4096
WEIGHT_BYTES = 4 * WIDTH**2
ROWS = 4  # the rows of each weight that make a difference to the result


def build(folder, layers, op="MatMul", dense=False):
    """Write the model. Returns its path, and a function that computes it in numpy.

    Without `dense`, most of the data file is a hole, which takes no time or space.
    With `op="Gemm"`, the weights are already in torch's layout.
    """
    graph = onnx.helper.make_graph([], "chain", [], [])
    for ports, name in ((graph.input, "x0"), (graph.output, f"x{layers}")):
        ports.append(onnx.helper.make_tensor_value_info(name, 1, ["batch", WIDTH]))
    attributes = {"transB": 1} if op == "Gemm" else {}
    rng, blocks = np.random.default_rng(0), []
    with open(folder / "weights.bin", "wb") as file:
        for index in range(layers):
            block = rng.standard_normal((ROWS, WIDTH), dtype=np.float32) / 8
            block[:, :ROWS] = np.linalg.qr(block[:, :ROWS])[0]
            blocks.append(block)
            file.seek(index * WEIGHT_BYTES)
            file.write(block.tobytes())
            file.write(bytes(WEIGHT_BYTES - block.nbytes if dense else 0))
            weight = graph.initializer.add(
                name=f"layers.{index}.weight", data_type=1, dims=[WIDTH, WIDTH]
            )
            weight.data_location = onnx.TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="weights.bin")
            weight.external_data.add(key="offset", value=str(index * WEIGHT_BYTES))
            inputs, outputs = [f"x{index}", weight.name], [f"x{index + 1}"]
            graph.node.append(onnx.helper.make_node(op, inputs, outputs, **attributes))
        file.truncate(layers * WEIGHT_BYTES)
    opsets = [onnx.helper.make_opsetid("", 18)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets), folder / "big.onnx")

    def reference(x):
        for block in blocks:
            if op == "Gemm":
                x = np.pad(x @ block.T, ((0, 0), (0, WIDTH - ROWS)))
            else:
                x = x[:, :ROWS] @ block
        return x

    return folder / "big.onnx", reference


def memory(field="RssAnon"):
    """This process's memory in bytes."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def measure(function):
    """The result, the seconds taken, and the most anonymous memory added, in MB."""
    samples, finished = [memory()], threading.Event()

    def watch():
        while not finished.wait(0.005):
            samples.append(memory())

    os.sync()
    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        result = function()
    finally:
        seconds = time.perf_counter() - start
        finished.set()
        watcher.join()
    return result, seconds, (max(*samples, memory()) - samples[0]) / 1e6


def run(folder, gigabytes, op, repeats):
    layers = math.ceil(gigabytes * 1e9 / WEIGHT_BYTES)
    source, reference = build(folder, layers, op, dense=True)
    out, copy = folder / "out", folder / "copy.bin"
    copies, conversions, peaks = [], [], []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        copies.append(measure(lambda: shutil.copyfile(folder / "weights.bin", copy))[1])
        copy.unlink()
        result, seconds, added = measure(lambda: convert(source, out))
        conversions.append(seconds)
        peaks.append(added)
    _, rerun, _ = measure(lambda: convert(source, out))
    load = runpy.run_path(str(result.module_path))["load"]
    model, loading, mapped = measure(load)
    x = np.random.default_rng(1).standard_normal((2, WIDTH), dtype=np.float32)
    with torch.no_grad():
        np.testing.assert_allclose(model(torch.from_numpy(x)), reference(x), atol=1e-3)
    copying, converting = map(statistics.median, (copies, conversions))
    print(
        f"| {layers * WEIGHT_BYTES / 1e9:.1f} GB, {op} | {max(peaks):.0f} MB "
        f"| {converting:.1f} s | {copying:.1f} s | {converting / copying:.2f} "
        f"| {rerun:.1f} s | {loading:.2f} s, {mapped:.0f} MB |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[3])
    parser.add_argument("--ops", nargs="+", default=["MatMul", "Gemm"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to put the files")
    arguments = parser.parse_args()
    print("| model | memory added | convert | copy | ratio | rerun | `load()` |")
    print("|---" * 7 + "|")
    for gigabytes in arguments.gigabytes:
        for op in arguments.ops:
            with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
                run(Path(folder), gigabytes, op, arguments.repeats)


if __name__ == "__main__":
    main()
