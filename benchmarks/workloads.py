"""The models that are timed, their inputs, and the right answers."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx

import onnx2fx
from benchmarks.engines import Job
from benchmarks.operators import CASES
from model_checks.cache import folder
from model_checks.environment import ensure_built
from model_checks.families import CHECKS
from model_checks.toolkit.runtime import oracle, session


@dataclass(frozen=True)
class Workload:
    check: str  # the recipe in model_checks
    tokens: tuple[int, int] | None = None  # a batch of text, for the recipe's own
    past: int | None = None  # for a decoder, how many tokens its cache holds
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


def prepare(workload: Workload) -> tuple[Job, list[np.ndarray]]:
    """What an engine needs, and the outputs of onnxruntime with no optimisations."""
    source = model_file(workload.check)
    runner = oracle(source.parent)
    saved = np.load(source.with_name("inputs_0.npz"))
    given = _text(*workload.tokens) if workload.tokens else saved
    if workload.past is not None:
        given = _after_cache(runner, saved, *workload.tokens, workload.past)
    feed = {each.name: given[each.name] for each in runner.get_inputs()}
    job = Job(workload.check, source, _generated(workload.check), feed)
    return job, runner.run(None, feed)


def prepare_operator(name: str) -> tuple[Job, list[np.ndarray]]:
    case, out_dir = CASES[name](), folder("benchmarks", "operator")
    out_dir.mkdir(parents=True, exist_ok=True)
    onnx.save(case.model(), source := out_dir / "model.onnx")
    generated = onnx2fx.convert(source, out_dir, force=True).module_path
    return Job(name, source, generated, case.feed), session(source).run(None, case.feed)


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


def _after_cache(runner, saved, batch: int, length: int, past: int) -> dict:
    """Random words, after a cache that the decoder filled itself."""
    text = _text(batch, past + length)
    words, mask = text["input_ids"], text["attention_mask"]
    names = [each.name for each in runner.get_inputs() if "past" in each.name]
    cache = {name: saved[name][:batch] for name in names}  # these are empty
    if past:
        earlier = {"input_ids": words[:, :past], "attention_mask": mask[:, :past]}
        present = [name.replace("past_key_values", "present") for name in names]
        cache = dict(zip(names, runner.run(present, earlier | cache), strict=True))
    return {"input_ids": words[:, past:], "attention_mask": mask, **cache}
