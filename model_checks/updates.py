"""`python -m model_checks update`: changed weights go back into each model's file."""

import argparse
import copy
import hashlib
import runpy
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from safetensors.torch import save_file

import onnx2fx
from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.families import CHECKS
from model_checks.registry import Check
from model_checks.run import module_outputs
from model_checks.toolkit.runtime import distance, outputs, saved_feeds, session
from onnx2fx.dequantize import has_quantised_nodes
from onnx2fx.reader import read
from onnx2fx.reader.protos import all_tensors
from onnx2fx.verification.saturation import make_weights_unsigned

_STEP = 0.02  # of each parameter's root mean square
_FOUR_BITS = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_NOISE_MARGIN = 1.5
_MARGIN = 3  # times the source's own distance from its dequantised module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="by default, all")


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if unknown := [name for name in arguments.names if name not in CHECKS]:
        parser.error(f"no check is called {unknown[0]!r}")
    failed = False
    for name in arguments.names or sorted(CHECKS):
        start, facts, status, reason = time.monotonic(), [], "passed", ""
        try:
            with tempfile.TemporaryDirectory() as scratch:
                facts += _run(CHECKS[name], Path(scratch))
        except UnavailableError as error:
            status, reason = "skipped", str(error)
        except Exception as error:  # one model's crash must not stop the others
            status, reason, failed = "failed", f"{type(error).__name__}: {error}", True
        facts.append(f"{time.monotonic() - start:.0f} s")
        print(f"{status:8}{name:26}{', '.join(facts)}")
        if reason:
            print(textwrap.indent(reason, " " * 8))
        sys.stdout.flush()
    return int(failed)


def _run(check: Check, scratch: Path) -> list[str]:
    folder = ensure_built(check, False)
    source, out = folder / "model.onnx", scratch / "new" / "model.onnx"
    quantised = has_quantised_nodes(read(source))
    path = onnx2fx.convert(source, scratch, dequantize=quantised).module_path
    onnx2fx.update(source, path, out)
    _require(_contents(out) == _contents(source), "unchanged weights came back changed")

    module = runpy.run_path(str(path))["load"]()
    names = [port.name for port in read(source).graph.inputs]
    feeds = [{name: feed[name] for name in names} for feed in saved_feeds(folder)]

    def of_file(file: Path, optimised: bool = False) -> list[list[np.ndarray]]:
        runner = session(_runnable(file, folder, scratch), optimised)
        return [outputs(runner, feed) for feed in feeds]

    untrained, original = module_outputs(module, feeds), of_file(source)
    _perturb(module, _step(source) if quantised else _STEP)
    save_file(module.state_dict(), weights := scratch / "tuned.safetensors")
    result = onnx2fx.update(source, path, out, weights, force=True)
    trained, updated = module_outputs(module, feeds), of_file(out)
    facts = [f"{len(result.changed)} tensors"]
    if quantised:
        stored = onnx2fx.load(out, dequantize=True)
        rounding = _weights_apart(stored, module)
        moved = _weights_apart(onnx2fx.load(source, dequantize=True), module)
        _require(rounding < moved / 2, f"the weights are off by {rounding:.2g}")
        facts.append(f"weights within {rounding:.2g} of a step of {moved:.2g}")
        # The source's weights are on their grid, so the module gets the new file's.
        gap = _distance(module_outputs(stored, feeds), updated)
        floor = _distance(untrained, original)
        _require(gap <= _MARGIN * floor + 1e-4, f"off by {gap:.2g}, not {floor:.2g}")
        error, stale = _distance(trained, updated), _distance(trained, original)
        if stale > _MARGIN * floor:  # or else rounded activations hide the change
            _require(error < stale, f"off by {error:.2g}; the source by {stale:.2g}")
    else:
        error = max(map(check.compare.measure, trained, updated))
        stale = max(map(check.compare.measure, trained, original))
        limit = check.compare.limit
        if error > limit and result.check and result.check.node_by_node:
            # Such a limit is from onnxruntime's own noise, which other weights change.
            noise = max(map(check.compare.measure, of_file(out, True), updated))
            limit = _NOISE_MARGIN * noise
            facts.append(f"onnxruntime's two modes differ by {noise:.1e}")
        _require(error <= limit, f"the error is {error:.1e}")
        _require(stale > error or not result.changed, "the weights make no difference")
    return [*facts, f"error {error:.1e} against {stale:.1e} before"]


def _step(source: Path) -> float:
    """A few times the rounding error, or most of it would be rounded away."""
    ops = {node.op for node in read(source).graph.all_nodes()}
    return 0.3 if ops & _FOUR_BITS else 0.1


def _runnable(file: Path, folder: Path, scratch: Path) -> Path:
    """Where onnxruntime needs a twin of the model, that twin with `file`'s weights."""
    if not (path := folder / "oracle.onnx").exists():
        return file
    twin, source, new = map(onnx.load, (path, folder / "model.onnx", file))
    old = {tensor.name: copy.copy(tensor) for tensor in source.graph.initializer}
    make_weights_unsigned(source.graph)
    if twin == source:
        make_weights_unsigned((twin := new).graph)
    else:
        own = {tensor.name: tensor for tensor in twin.graph.initializer}
        for tensor in new.graph.initializer:
            if tensor != old.get(tensor.name):
                _require(tensor.name in own, f"the twin lacks {tensor.name!r}")
                own[tensor.name].CopyFrom(tensor)
    onnx.save(twin, scratch / "oracle.onnx")
    return scratch / "oracle.onnx"


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _contents(path: Path) -> bytes:
    """The model with a hash of its data, wherever in the data files that lies."""
    model = onnx.load(path.resolve())
    for tensor in all_tensors(model):
        tensor.ClearField("data_location")
        tensor.raw_data = hashlib.sha256(tensor.raw_data).digest()  # to stay under 2 GB
    return model.SerializeToString(deterministic=True)


def _perturb(module: torch.nn.Module, step: float) -> None:
    torch.manual_seed(0)
    for parameter in module.parameters():
        size = float(parameter.detach().float().square().mean().sqrt()) or 0.1
        noise = torch.randn(parameter.shape) * step * size
        parameter.data = (parameter.data + noise).to(parameter.dtype)


def _weights_apart(a: torch.nn.Module, b: torch.nn.Module) -> float:
    """The mean, over parameters, of their distance relative to their norm."""
    pairs = zip(a.parameters(), b.parameters(), strict=True)
    arrays = (
        (x.detach().float().numpy(), y.detach().float().numpy()) for x, y in pairs
    )
    return float(np.mean([distance(y, x) for x, y in arrays]))


def _distance(got: list[list[np.ndarray]], wanted: list[list[np.ndarray]]) -> float:
    """Of the first output, relative to its norm."""
    return max(distance(a[0], b[0]) for a, b in zip(got, wanted, strict=True))
