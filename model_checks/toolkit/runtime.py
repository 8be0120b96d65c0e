"""Runs models under onnxruntime."""

import numpy as np
import onnxruntime
import torch


def session(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = (
        onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    )
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        path.resolve(), options, providers=["CPUExecutionProvider"]
    )


def arrays(feed):
    return {name: value.contiguous().numpy() for name, value in feed.items()}


def distance(a, b):
    """Relative L2 distance; infinite when the shapes differ."""
    if a.shape != b.shape:
        return float("inf")
    a, b = a.astype(np.float64), b.astype(np.float64)
    return float(np.linalg.norm(a - b) / (np.linalg.norm(a) + 1e-30))
