"""Each way to run a model. Imports are local: an engine's process has only its own."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch

from benchmarks.operators import Native

OURS = "onnx2fx"
COMPILED = "onnx2fx, compiled"
ORIGINAL = "original"
ORIGINAL_COMPILED = "original, compiled"
NATIVE = "torch or torchvision"
ONNXRUNTIME = "onnxruntime"
RIVALS = {
    "onnx2torch": "onnx2torch==1.5.15",
    "onnx2pytorch": "onnx2pytorch==0.6.0",
    "PyPI namesake": "onnx2fx==0.0.1",  # an unrelated project
}


@dataclass(frozen=True)
class Job:
    check: str
    source: Path
    generated: Path
    feed: dict[str, np.ndarray]  # in the order of the model's inputs


def rival(engine: str) -> Callable[[Path], torch.nn.Module]:
    """Its conversion, from the file to a module in memory, with default settings."""
    if engine == "onnx2torch":
        from onnx2torch import convert
    elif engine == "onnx2pytorch":
        from onnx2pytorch import ConvertModel as convert
    else:
        from onnx2fx import convert
    return lambda source: convert(onnx.load(source.resolve()))


def build(engine: str, job: Job, device: str) -> tuple[Callable, list]:
    """The model, and the arguments to call it with."""
    if engine == ONNXRUNTIME:
        return _session(job.source, device).run, [None, job.feed]
    if engine in RIVALS:
        model = rival(engine)(job.source)
    elif engine in (OURS, COMPILED):
        model = runpy.run_path(str(job.generated))["load"]()
    elif engine == NATIVE:
        model = Native(job.check)
    else:
        from benchmarks.originals import original

        model = original(job.check, list(job.feed))
    model = model.eval().to(device)
    if engine in (COMPILED, ORIGINAL_COMPILED):
        torch.compiler.reset()
        # The recipe in docs/performance.md. Freezing is set in the environment.
        torch.backends.mkldnn.matmul.fp32_precision = "tf32"
        model = torch.compile(model, options={"cpp_wrapper": True})
    return model, [torch.tensor(x, device=device) for x in job.feed.values()]


def _session(source: Path, device: str):
    """With all optimisations, which is the default."""
    import onnxruntime

    provider = f"{torch.device(device).type.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise RuntimeError(f"this onnxruntime has no {provider}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(source.resolve(), options, providers=[provider])
