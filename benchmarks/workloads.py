"""The models that are timed, their inputs, and the right answers."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

import onnx2fx
from benchmarks.engines import Job
from model_checks.cache import folder
from model_checks.environment import ensure_built
from model_checks.families import CHECKS
from model_checks.toolkit.runtime import session


@dataclass(frozen=True)
class Workload:
    check: str  # the recipe in model_checks
    tokens: tuple[int, int] | None = None  # a batch of text, for the recipe's own
    tiny: bool = False  # a call takes microseconds, so overhead is all that it shows


WORKLOADS = {
    "minilm": Workload("minilm"),
    "minilm_8x128": Workload("minilm", tokens=(8, 128)),
    "bert_base": Workload("bert_base"),
    "resnet50": Workload("resnet50"),
    "yolo11n_dynamic": Workload("yolo11n_dynamic"),
    "depth_anything_v2_small": Workload("depth_anything_v2_small"),
    "sdxl_vae_decoder": Workload("sdxl_vae_decoder"),
    "silero_vad": Workload("silero_vad", tiny=True),
}


def model_file(check: str) -> Path:
    return ensure_built(CHECKS[check]) / "model.onnx"


@cache
def prepare(name: str) -> tuple[Job, list[np.ndarray]]:
    """What an engine needs, and the outputs of onnxruntime with no optimisations."""
    workload = WORKLOADS[name]
    source = model_file(workload.check)
    runner = session(source)
    saved = np.load(source.with_name("inputs_0.npz"))
    saved = _text(*workload.tokens) if workload.tokens else saved
    feed = {each.name: saved[each.name] for each in runner.get_inputs()}
    job = Job(workload.check, source, _generated(workload.check), feed)
    return job, runner.run(None, feed)


@cache
def _generated(check: str) -> Path:
    out_dir = folder("benchmarks", check)
    return onnx2fx.convert(model_file(check), out_dir, force=True).module_path


def _text(batch: int, length: int) -> dict[str, np.ndarray]:
    """Random words. Each row has more padding than the one before."""
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    words = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return {
        "input_ids": words * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(words),
    }
