"""`python -m model_checks update`: changed weights go back into each model's file."""

import argparse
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

_STEP = 0.02  # of each parameter's root mean square
_FOUR_BITS = {"MatMulNBits", "MatMulBnb4", "GatherBlockQuantized"}
_MARGIN = 3  # times the source's own distance from its dequantised module
_WORST_ROUNDING = 0.2  # four bits are off by about 0.1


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

    def of_file(file: Path) -> list[list[np.ndarray]]:
        runner = session(_runnable(file, folder, scratch))
        return [outputs(runner, feed) for feed in feeds]

    untrained, original = module_outputs(module, feeds), of_file(source)
    _perturb(module, _step(source) if quantised else _STEP)
    save_file(module.state_dict(), weights := scratch / "tuned.safetensors")
    result = onnx2fx.update(source, path, out, weights, force=True)
    trained, updated = module_outputs(module, feeds), of_file(out)
    facts = [f"{len(result.changed)} tensors"]
    if quantised:
        rounding = max(result.rounding.values(), default=0)
        _require(rounding <= _WORST_ROUNDING, f"a weight is off by {rounding:.2g}")
        facts.append(f"weights within {rounding:.2g}")
        # The source's weights are on their grid, so both sides get the new file's.
        rounded = module_outputs(onnx2fx.load(out, dequantize=True), feeds)
        error, stale = _distance(trained, updated), _distance(trained, original)
        floor, gap = _distance(untrained, original), _distance(rounded, updated)
        _require(gap <= _MARGIN * floor + 1e-4, f"off by {gap:.2g}, not {floor:.2g}")
        _require(error < stale, f"off by {error:.2g}; the source is by {stale:.2g}")
    else:
        error = max(map(check.compare.measure, trained, updated))
        stale = max(map(check.compare.measure, trained, original))
        _require(error <= check.compare.limit, f"the error is {error:.1e}")
        _require(stale > error or not result.changed, "the weights make no difference")
    return [*facts, f"error {error:.1e} against {stale:.1e} before"]


def _step(source: Path) -> float:
    """A few times the rounding error, or most of it would be rounded away."""
    ops = {node.op for node in read(source).graph.all_nodes()}
    return 0.2 if ops & _FOUR_BITS else 0.04


def _runnable(file: Path, folder: Path, scratch: Path) -> Path:
    """Where onnxruntime needs a twin of the model, that twin with `file`'s weights."""
    if not (path := folder / "oracle.onnx").exists():
        return file
    twin = onnx.load(path)
    old, new = (
        {t.name: t for t in onnx.load(each.resolve()).graph.initializer}
        for each in (folder / "model.onnx", file)
    )
    own = {tensor.name: tensor for tensor in twin.graph.initializer}
    for name, tensor in new.items():
        if tensor != old.get(name):
            _require(name in own, f"the twin has no tensor {name!r}")
            own[name].CopyFrom(tensor)
    onnx.save(twin, scratch / "oracle.onnx")
    return scratch / "oracle.onnx"


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def _contents(path: Path) -> bytes:
    """The model with its data, wherever in the data files that lies."""
    model = onnx.load(path.resolve())
    for tensor in all_tensors(model):
        tensor.ClearField("data_location")
    return model.SerializeToString(deterministic=True)


def _perturb(module: torch.nn.Module, step: float) -> None:
    torch.manual_seed(0)
    for parameter in module.parameters():
        size = float(parameter.detach().float().square().mean().sqrt()) or 0.1
        noise = torch.randn(parameter.shape) * step * size
        parameter.data = (parameter.data + noise).to(parameter.dtype)


def _distance(got: list[list[np.ndarray]], wanted: list[list[np.ndarray]]) -> float:
    """Of the first output, relative to its norm."""
    return max(distance(a[0], b[0]) for a, b in zip(got, wanted, strict=True))
