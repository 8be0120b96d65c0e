"""Runs one recipe, in the interpreter that has its packages."""

import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from model_checks import cache
from model_checks.environment import UNAVAILABLE
from model_checks.families import CHECKS
from model_checks.registry import UnavailableError
from model_checks.toolkit.runtime import arrays, distance, session


def build(name: str) -> None:
    """Builds in a hidden folder and renames it, so that a visible one is complete."""
    target = cache.folder("models", name)
    target.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        os.environ.update(YOLO_CONFIG_DIR=scratch, YOLOV5_CONFIG_DIR=scratch)
        folder = Path(scratch, name)
        folder.mkdir()
        with torch.no_grad():
            feeds = list(map(arrays, CHECKS[name].recipe(folder / "model.onnx")))
        require_signal(folder / "model.onnx", feeds[0])
        for index, feed in enumerate(feeds):
            np.savez(folder / f"inputs_{index}.npz", **feed)
        if target.is_symlink():
            target.unlink()
        shutil.rmtree(target, ignore_errors=True)
        folder.rename(target)


def require_signal(path: Path, feed: dict[str, np.ndarray]) -> None:
    """Random weights can make an output constant, and a check on it worthless."""
    runner = session(path)
    name, first = next(iter(feed.items()))
    mirrored = np.flip(first, 2 if first.ndim == 4 else -1).copy()
    results = runner.run(None, feed), runner.run(None, {**feed, name: mirrored})
    for output, plain, moved in zip(runner.get_outputs(), *results, strict=True):
        if not plain.size or not np.isfinite(plain).all():
            raise ValueError(f"output {output.name} is empty or not finite")
        if distance(plain, moved) < 1e-3:
            raise ValueError(f"output {output.name} hardly depends on input {name}")


if __name__ == "__main__":
    os.environ.update(
        YOLO_OFFLINE="1",
        YOLO_AUTOINSTALL="false",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
    )
    warnings.simplefilter("ignore")
    try:
        build(sys.argv[1])
    except UnavailableError as error:
        print(f"\n{error}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
