"""Runs models under onnxruntime."""

import numpy as np
import onnxruntime
import torch


def session(path, optimised=False):
    options = onnxruntime.SessionOptions()
    if not optimised:
        options.graph_optimization_level = (
            onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        )
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        path.resolve(), options, providers=["CPUExecutionProvider"]
    )


def oracle(folder):
    """The session that gives the right outputs for the model in this folder."""
    twin = folder / "oracle.onnx"
    return session(twin if twin.exists() else folder / "model.onnx")


def outputs(runner, feed):
    """As arrays. ZipMap's dictionaries become rows of scores, in the labels' order."""
    return [
        np.float32([[row[label] for label in sorted(row)] for row in output])
        if isinstance(output, list)
        else output
        for output in runner.run(None, feed)
    ]


def saved_feeds(folder):
    return [dict(np.load(file)) for file in sorted(folder.glob("inputs_*.npz"))]


def arrays(feed):
    return {name: np.array(value, order="C") for name, value in feed.items()}


def distance(a, b):
    """Relative L2 distance; infinite when the shapes differ."""
    if a.shape != b.shape:
        return float("inf")
    a, b = a.astype(np.float64), b.astype(np.float64)
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) + 1e-30))
