"""Takes one model through the steps of the fitness check."""

import copy
import re
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

import onnx2fx
from model_checks.environment import ensure_built
from model_checks.errors import UnavailableError
from model_checks.fitness import compiling, devices, extras, sizes
from model_checks.fitness.compiling import error, gradient_error, gradients, outputs_of
from model_checks.fitness.limits import (
    FIXED,
    GRAPH_BREAKS,
    HOST_READS,
    NO_GRADIENT,
    OVERFLOWS_FLOAT16,
    STATIC_IN_INDUCTOR,
)
from model_checks.fitness.results import Fitness
from model_checks.registry import Check
from model_checks.toolkit.runtime import saved_feeds
from onnx2fx.reader.wire import load_without_weights

_GRADIENT_LIMIT = 1e-3


def run(check: Check, backend: str, device: str, only: list[str] | None) -> Fitness:
    result = Fitness(check.name)
    try:
        candidate = Candidate(check, ensure_built(check), backend, device, result)
    except UnavailableError as reason:
        result.skipped = str(reason)
        return result
    except Exception as failure:  # one model's crash must not stop the others
        result.problems.append(f"{type(failure).__name__}: {failure}")
        return result
    for name in only or STEPS:
        try:
            with warnings.catch_warnings(action="ignore"), devices.full_precision():
                STEPS[name](candidate)
        except Exception as failure:
            text = f"{type(failure).__name__}: {failure}"
            result.problems.append(f"{name}: {text.strip()[:2000]}")
    return result


class Candidate:
    def __init__(
        self, check: Check, folder: Path, backend: str, device: str, result: Fitness
    ):
        self.name, self.limit = check.name, check.compare.limit
        self.backend, self.result = backend, result
        self.source = folder / "model.onnx"
        self.fix = fix = FIXED.get(check.name, {})
        self.model = onnx2fx.load(self.source, device, fix=fix)
        self.whole = check.name not in GRAPH_BREAKS
        graph = load_without_weights(self.source)[0].graph
        feeds = [
            {name: value for name, value in feed.items() if name not in fix}
            for feed in saved_feeds(folder)
            if all(feed[name] == value for name, value in fix.items())
        ]
        self.ports = [port for port in graph.input if port.name in feeds[0]]
        self.all_inputs = [
            [torch.tensor(feed[port.name], device=device) for port in self.ports]
            for feed in feeds
        ]
        self.inputs = self.all_inputs[0]

    @cached_property
    def wanted(self) -> list[torch.Tensor]:
        with torch.no_grad():
            return outputs_of(self.model, self.inputs)

    def require_close(self, got, wanted, what: str) -> None:
        if (found := error(got, wanted)) > self.limit:
            raise AssertionError(f"{what} differs by {found:.1e}")

    def two_sizes(self) -> list[list[torch.Tensor]]:
        """Inputs that agree on which sizes are 0 or 1, as torch specialises on them."""
        if len(self.all_inputs) == 1 or not self.whole:
            return self.all_inputs
        first, second = self.all_inputs[:2]
        pair = [self._rebatched(first, 2), self._rebatched(second, 3)]
        a, b = ([min(size, 2) for x in inputs for size in x.shape] for inputs in pair)
        return pair if a == b else [self._rebatched(second, 2), pair[1]]

    def _rebatched(self, inputs: list[torch.Tensor], size: int) -> list[torch.Tensor]:
        shapes = [port.type.tensor_type.shape.dim for port in self.ports]
        batch = shapes[0][0].dim_param if shapes[0] else ""
        rebatched = []
        for x, dims in zip(inputs, shapes, strict=True):
            names = [dim.dim_param for dim in dims]
            if batch and batch in names:
                axis = names.index(batch)
                x = x.index_select(
                    axis, torch.arange(size).to(x.device) % x.shape[axis]
                )
            rebatched.append(x)
        return rebatched


def _train(candidate: Candidate) -> None:
    found = gradients(candidate.model, outputs_of(candidate.model, candidate.inputs))
    missed = [name for name, gradient in found.items() if gradient is None]
    if pattern := NO_GRADIENT.get(candidate.name):
        missed = [name for name in missed if not re.search(pattern, name)]
    if missed:
        raise AssertionError(f"no gradient reaches {len(missed)}: {missed[:5]}")
    if bad := [n for n, g in found.items() if g is not None and not g.isfinite().all()]:
        raise AssertionError(f"{len(bad)} gradients aren't finite: {bad[-5:]}")


def _devices(candidate: Candidate) -> None:
    model, inputs = candidate.model, candidate.inputs
    found = devices.watch(model, inputs)
    if not candidate.whole:
        found.host_reads.clear()
    found.host_reads -= HOST_READS.get(candidate.name, set())
    if any(x.dtype == torch.float64 for x in [*inputs, *model.state_dict().values()]):
        found.float64.clear()
    if found != devices.Findings():
        raise AssertionError(found)
    if candidate.whole and candidate.name not in HOST_READS:  # fakes hold no values
        devices.run_on_fake_cuda(model, inputs)


def _half(candidate: Candidate) -> None:
    stored = {parameter.dtype for parameter in candidate.model.parameters()}
    for dtype in (torch.bfloat16, torch.float16):
        if dtype == torch.float16 and candidate.name in OVERFLOWS_FLOAT16:
            continue
        inputs = [x.to(dtype) if x.is_floating_point() else x for x in candidate.inputs]
        with torch.no_grad():
            got = outputs_of(copy.deepcopy(candidate.model).to(dtype), inputs)
        for y, wanted in zip(got, candidate.wanted, strict=True):
            # A float16 file with float32 ports casts its outputs, and goes on doing so.
            widened = stored == {torch.float16} and wanted.dtype == torch.float32
            if wanted.is_floating_point() and y.dtype != (
                wanted.dtype if widened else dtype
            ):
                raise AssertionError(f"an output is {y.dtype}, not {dtype}")
            if y.isnan().any():
                raise AssertionError(f"an output has NaN in {dtype}")


def _compile(candidate: Candidate) -> None:
    candidate.result.compiles = "fails"
    model, all_inputs = candidate.model, candidate.two_sizes()
    if candidate.backend == "inductor" and candidate.name in STATIC_IN_INDUCTOR:
        all_inputs = all_inputs[:1]
    outputs, found = compiling.compiled_results(
        model, all_inputs, candidate.backend, candidate.whole
    )
    for index, (inputs, got) in enumerate(zip(all_inputs, outputs, strict=True)):
        with torch.set_grad_enabled(index == 0):
            wanted = outputs_of(model, inputs)
        candidate.require_close(got, wanted, "the output")
        if index == 0:
            _require_gradients(candidate, inputs, found, gradients(model, wanted))
    whole = "one graph, dynamic" if len(all_inputs) > 1 else "one graph"
    how = whole if candidate.whole else f"graph breaks: {GRAPH_BREAKS[candidate.name]}"
    candidate.result.compiles = f"{how} (`{candidate.backend}`)"


def _require_gradients(
    candidate: Candidate, inputs: list, got: dict, eager: dict
) -> None:
    """They must be eager's, or else be nearer to float64's than eager's are.

    One ReLU at the edge of zero moves all the gradients before it.
    """
    distance = gradient_error(got, eager)
    if distance > max(_GRADIENT_LIMIT, candidate.limit):
        model = copy.deepcopy(candidate.model).double()
        wide = [x.double() if x.is_floating_point() else x for x in inputs]
        exact = gradients(model, outputs_of(model, wide))
        if not gradient_error(got, exact) < gradient_error(eager, exact):
            raise AssertionError(f"the gradients differ by {distance:.1e}")


def _export(candidate: Candidate) -> None:
    if candidate.whole:
        with torch.no_grad():
            module = compiling.exported(candidate.model, candidate.inputs)
            got = outputs_of(module, candidate.inputs)
        candidate.require_close(got, candidate.wanted, "the output")


def _extras(candidate: Candidate) -> None:
    for extra in extras.BY_MODEL.get(candidate.name, ()):
        extra(candidate)


STEPS: dict[str, Callable[[Candidate], None]] = {
    "train": _train,
    "devices": _devices,
    "half": _half,
    "compile": _compile,
    "export": _export,
    "sizes": sizes.doubled,
    "extras": _extras,
}
