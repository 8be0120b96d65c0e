"""Runs one check."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch

import onnx2fx
from model_checks import cache
from model_checks.comparisons import TOLERANCE, Outputs, largest_error
from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.expectations import Generated, formatted, lint_free
from model_checks.fitness.devices import full_precision, real_devices, tensors_in
from model_checks.registry import Check
from model_checks.results import Result
from model_checks.toolkit.runtime import oracle, outputs, saved_feeds
from onnx2fx.reader.protos import all_nodes
from onnx2fx.reader.wire import load_without_weights

Feed = dict[str, np.ndarray]

_STANDALONE = Path(__file__).with_name("standalone.py")


def run(check: Check, rebuild: bool = False) -> Result:
    result = Result(check.name)
    try:
        _run(check, ensure_built(check, rebuild), result)
    except UnavailableError as error:
        result.skipped = str(error)
    except Exception as error:  # one model's crash must not stop the others
        result.problems.append(f"{type(error).__name__}: {error}")
    return result


def _run(check: Check, folder: Path, result: Result) -> None:
    source, out_dir = folder / "model.onnx", cache.folder("generated", check.name)
    result.nodes = sum(1 for _ in all_nodes(load_without_weights(source)[0]))
    _python("-m", "onnx2fx", "convert", source, "-o", out_dir, "--force")
    generated = Generated(source, out_dir / "model.py")
    result.lines = generated.lines

    feeds, wanted = _ask_onnxruntime(folder)
    printed = _run_standalone(generated.path, feeds)
    measure, limit = check.compare.measure, check.compare.limit
    result.error = max(map(measure, printed, wanted))
    if result.error > limit:
        result.problems.append(f"the error is over the limit of {limit:g}")
    for device in real_devices():
        got = module_outputs(onnx2fx.load(source, device), feeds, device)
        result.devices[device] = max(map(measure, got, wanted))
        if result.devices[device] > limit:
            result.problems.append(f"on {device}, the error is over {limit:g}")
    if check.compare.node_by_node:
        for device, feed in product(["cpu", *real_devices()], feeds):
            report = onnx2fx.verify(
                source, module=generated.path, inputs=feed, device=device
            )
            if not report.ok:
                result.problems.append(f"verify doesn't pass it on {device}\n{report}")

    others = {
        "--flat": lambda: onnx2fx.load(source, flat=True),
        "to_fx": lambda: onnx2fx.to_fx(source),
    }
    # They run the file's own kernels, so what excuses onnxruntime doesn't excuse them.
    for form, make in others.items():
        error = max(map(largest_error, module_outputs(make(), feeds), printed))
        if error > TOLERANCE:
            result.problems.append(f"{form} differs from the file by {error:.1e}")

    for expectation in (formatted, lint_free, *check.expect):
        if problem := expectation(generated):
            result.problems.append(problem)


def _ask_onnxruntime(folder: Path) -> tuple[list[Feed], list[Outputs]]:
    """The feeds, in the order of the model's inputs, and the right outputs."""
    runner = oracle(folder)
    names = [each.name for each in runner.get_inputs()]
    feeds = [{name: feed[name] for name in names} for feed in saved_feeds(folder)]
    return feeds, [outputs(runner, feed) for feed in feeds]


def _run_standalone(module: Path, feeds: list[Feed]) -> list[Outputs]:
    with tempfile.TemporaryDirectory() as scratch:
        inputs = [Path(scratch, f"inputs_{i}.npz") for i in range(len(feeds))]
        for file, feed in zip(inputs, feeds, strict=True):
            np.savez(file, *feed.values())
        _python(_STANDALONE, module, scratch, *inputs)
        results = [Path(scratch, f"outputs_{i}.npz") for i in range(len(feeds))]
        return [list(np.load(file).values()) for file in results]


@torch.no_grad()
def module_outputs(
    module: Callable, feeds: list[Feed], device: str = "cpu"
) -> list[Outputs]:
    inputs = [[torch.tensor(x, device=device) for x in f.values()] for f in feeds]
    with full_precision():
        return [[y.cpu().numpy() for y in tensors_in(module(*xs))] for xs in inputs]


def _python(*arguments: str | os.PathLike[str]) -> None:
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cache.CHECKOUT,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        output = (done.stdout + done.stderr).strip()
        last = output.rpartition("\n")[2]
        raise RuntimeError(
            f"{last or f'exit status {done.returncode}'}\n{output[-1500:]}"
        )
