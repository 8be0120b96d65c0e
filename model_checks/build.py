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
from model_checks.errors import UnavailableError
from model_checks.families import CHECKS
from model_checks.toolkit.runtime import arrays, distance, oracle, outputs


def build(name: str) -> None:
    """Builds in a hidden folder and renames it, so that a visible one is complete."""
    target = cache.folder("models", name)
    target.parent.mkdir(parents=True, exist_ok=True)
    check = CHECKS[name]
    given = {"base": cache.folder("models", check.base)} if check.base else {}
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        os.environ.update(YOLO_CONFIG_DIR=scratch, YOLOV5_CONFIG_DIR=scratch)
        folder = Path(scratch, name)
        folder.mkdir()
        with torch.no_grad():
            feeds = list(map(arrays, check.recipe(folder / "model.onnx", **given)))
        require_signal(folder, feeds[0])
        for index, feed in enumerate(feeds):
            np.savez(folder / f"inputs_{index}.npz", **feed)
        if target.is_symlink():
            target.unlink()
        shutil.rmtree(target, ignore_errors=True)
        folder.rename(target)


def require_signal(folder: Path, feed: dict[str, np.ndarray]) -> None:
    """Random weights can make an output constant, and a check on it worthless."""
    runner = oracle(folder)
    ports = [port.name for port in runner.get_outputs()]
    unmoved = dict(zip(ports, outputs(runner, feed), strict=True))
    for port, plain in unmoved.items():
        if not plain.size or not np.isfinite(plain).all():
            raise ValueError(f"output {port} is empty or not finite")
    # Each axis in turn, since a model may ignore the order along one.
    axes = [(name, axis) for name in feed for axis in reversed(range(feed[name].ndim))]
    for name, axis in axes:
        mirrored = outputs(runner, {**feed, name: np.flip(feed[name], axis).copy()})
        for port, moved in zip(ports, mirrored, strict=True):
            if port in unmoved and distance(unmoved[port], moved) >= 1e-3:
                del unmoved[port]
        if not unmoved:
            return
    raise ValueError(f"output {next(iter(unmoved))} hardly depends on the inputs")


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
