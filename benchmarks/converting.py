"""Measures the converter itself: on real models, as models grow, and at start-up."""

import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import onnx

from benchmarks import synthetic
from benchmarks.engines import OURS
from benchmarks.processes import Process, Settings, announce
from benchmarks.workloads import model_file
from model_checks.cache import CHECKOUT

BASELINE = "onnx2pytorch"
LIMITS = {"bert_base": 1.5, "sdxl_unet_small": 2.0}  # as multiples of the baseline

_TRIES = 2


def real_models(models: list[str], settings: Settings) -> dict[str, list[float]]:
    """By model: onnx2fx's time and the baseline's."""
    times = {}
    for name in models:
        announce(f"converting {name}")
        source = model_file(name)
        times[name] = _best([(OURS, source), (BASELINE, source)], settings)
    return times


def scaling(settings: Settings) -> dict[str, list[float]]:
    """By kind of model: the processor time at its size, and at ten times that."""
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind in synthetic.KINDS.items():
            announce(f"converting made-up models: {name}")
            jobs = []
            for size in (kind.size, 10 * kind.size):
                onnx.save(
                    kind.make(size), source := Path(scratch, f"model_{size}.onnx")
                )
                jobs.append((OURS, source))
            times[name] = _best(jobs, settings, time.process_time)
    return times


def startup(flag: str) -> tuple[float, bool]:
    """How long the command takes, and whether it imports torch."""
    command = [sys.executable, "-X", "importtime", "-m", "onnx2fx", flag]
    start = time.perf_counter()
    done = subprocess.run(
        command, cwd=CHECKOUT, capture_output=True, text=True, check=True
    )
    seconds = time.perf_counter() - start
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    return seconds, "torch" in imported


def _best(
    jobs: list[tuple[str, Path]], settings: Settings, clock=time.perf_counter
) -> list[float]:
    tries = [[_once(*job, settings, clock) for job in jobs] for _ in range(_TRIES)]
    return list(map(min, zip(*tries, strict=True)))


def _once(engine: str, source: Path, settings: Settings, clock) -> float:
    """In a new process, so that nothing is cached."""
    python = Path(sys.executable) if engine == OURS else None
    with closing(Process(engine, settings, python)) as process:
        return process.ask("conversion_time", source, clock)
