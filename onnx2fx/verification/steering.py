"""Recognises onnxruntime's values among the results of a module's torch calls.

This works on the module as it is, edited or not. A result is recognised as an ONNX
value by its contents alone, and is only ever replaced by one that is within the
tolerance. So a wrong result stays wrong.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from onnx2fx.compare import (
    ABSOLUTE_ROUNDING,
    Tolerance,
    describe,
    is_inexact,
    relative_errors,
    scale_of,
    widened,
)
from onnx2fx.reader.model import Graph
from onnx2fx.verification.grids import Grid, grids
from onnx2fx.verification.hooks import Hook
from onnx2fx.verification.precision import RTOL, coarse_values, quantises

_SAMPLES = 64
_ROUNDING_SHARE = 0.01  # of quantised numbers may fall on the other side of a step
_STATE_STEP = 2 / 255  # of a quantised recurrent state, as a share of its scale
_SUM_ROUNDING = 1e-6  # of a tensor's scale, also in a part where the terms cancel
_GATE_ROUNDING = 2e-6  # `x * (1 + erf(x))` is no more exact, however small it gets
_SMALLEST_HALF = 2.0**-24
# Kernels compute these to a fixed number of places, not of significant digits.
_SQUASHING = {"Sigmoid", "Elu", "Celu", "Selu", "Softplus", "LogSoftmax", "LSTM", "GRU"}


class Matcher(Hook):
    """Notes which of onnxruntime's values the module computes.

    With `steer`, it goes on from onnxruntime's value, so that errors can't add up.
    """

    def __init__(
        self,
        values: Mapping[str, torch.Tensor],
        graph: Graph,
        rtol: float | None,
        atol: float,
        steer: bool,
        own_errors: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.values, self.steer = values, steer
        self.quantised = {node.outputs[0] for node in graph.nodes if quantises(node)}
        self.tolerances = _step_tolerances(graph, values, rtol, atol)
        for name, error in (own_errors or {}).items():
            usual = self.tolerances[name]
            self.tolerances[name] = replace(usual, atol=usual.atol + 2 * error)
        self.seen = {name for name, value in values.items() if not value.numel()}
        alike: defaultdict[Any, list[str]] = defaultdict(list)
        for name, value in values.items():
            if value.numel():
                alike[value.dtype, value.shape].append(name)
        self.groups = {kind: self._group(names) for kind, names in alike.items()}
        self.grids: defaultdict[torch.Size, dict[str, Grid]] = defaultdict(dict)
        for name, grid in grids(graph, values).items():
            self.grids[values[name].shape][name] = grid

    def _group(self, names: list[str]) -> tuple[Any, ...]:
        scales = [scale_of(self.values[name]) for name in names]
        limits = [
            self.tolerances[name].limit(scale) + _SUM_ROUNDING
            if is_inexact(self.values[name])
            else 1.01 / scale
            for name, scale in zip(names, scales, strict=True)
        ]
        samples = torch.stack([_sample(self.values[name]) for name in names])
        return names, samples, torch.tensor(scales), torch.tensor(limits)

    def visit(self, tensor: torch.Tensor) -> torch.Tensor:
        errors = self._matches(tensor)
        on_grid = {} if errors else self._matches_as_codes(tensor)
        errors |= on_grid
        self.seen.update(errors)
        if not self.steer or not errors or min(errors.values()) == 0:
            return tensor
        name = min(errors, key=errors.__getitem__)
        value = self.values[name]
        return self.grids[tensor.shape][name].floats(value) if on_grid else value

    def _matches(self, tensor: torch.Tensor) -> dict[str, float]:
        if (tensor.dtype, tensor.shape) not in self.groups:
            return {}
        names, samples, scales, limits = self.groups[tensor.dtype, tensor.shape]
        got = tensor.detach().cpu()
        # A few items rule out nearly all values cheaply.
        rough = relative_errors(_sample(got), samples, scales[:, None]).amax(dim=1)
        errors = {}
        for index in (rough <= limits).nonzero().flatten().tolist():
            if (error := self._error(got, names[index])) is not None:
                errors[names[index]] = error
        return errors

    def _matches_as_codes(self, tensor: torch.Tensor) -> dict[str, float]:
        """A quantised layer gives the floats that its integers stand for."""
        if tensor.dtype != torch.float32 or tensor.shape not in self.grids:
            return {}
        got, errors = tensor.detach().cpu(), {}
        sample = _sample(got).float()
        for name, grid in self.grids[tensor.shape].items():
            if grid.codes(sample) is None or (codes := grid.codes(got)) is None:
                continue
            if (error := _few_steps(codes, self.values[name])) is not None:
                errors[name] = error
        return errors

    def agrees(self, got: Any, name: str) -> bool:
        if describe(got) != describe(self.values[name]):
            return False
        return not got.numel() or self._error(got, name) is not None

    def _error(self, got: torch.Tensor, name: str) -> float | None:
        """How far `got` is from this value; None if it is another one."""
        wanted = self.values[name]
        if torch.equal(got, wanted):
            return 0.0
        if is_inexact(got):
            steps = (widened(got) - widened(wanted)).abs()
            near = self.tolerances[name].compare(got, wanted).ok
            return float(steps.nan_to_num(0).double().mean()) if near else None
        return _few_steps(got, wanted) if name in self.quantised else None


def _few_steps(got: torch.Tensor, wanted: torch.Tensor) -> float | None:
    """The mean difference of integers, if rounding the other way explains it."""
    steps = (widened(got) - widened(wanted)).abs()
    few = steps.sum() <= max(1, _ROUNDING_SHARE * got.numel())
    return float(steps.mean()) if few and steps.max() <= 1 else None


def _step_tolerances(
    graph: Graph, values: Mapping[str, torch.Tensor], rtol: float | None, atol: float
) -> defaultdict[str, Tolerance]:
    """For each value, when it is computed from onnxruntime's own inputs to its node."""
    usual = Tolerance(RTOL, atol, by_part=True, floor=_SUM_ROUNDING)
    found = defaultdict[str, Tolerance](
        lambda: usual if rtol is None else Tolerance(rtol, atol)
    )
    coarse, gated = coarse_values(graph), _gated(graph)
    for node in graph.nodes:
        least = atol + ABSOLUTE_ROUNDING * (node.op in _SQUASHING)
        least += _GATE_ROUNDING * (not gated.isdisjoint(node.outputs))
        for name in node.outputs:
            is_wide = name in values and values[name].itemsize >= 4
            may_round = not is_wide or node.op.startswith("Cast") or node.graphs
            if node.op == "DynamicQuantizeLSTM":
                # It quantises its state at each time step, where no steering reaches.
                found[name] = Tolerance(found[name].rtol + _STATE_STEP, atol)
            elif rtol is None and name in coarse and may_round:
                found[name] = Tolerance(coarse[name], least + _SMALLEST_HALF)
            elif rtol is None:
                found[name] = replace(usual, atol=least)
    return found


def _gated(graph: Graph) -> set[str]:
    """The results of a GELU or its kin, and of the steps that spell one out."""
    left: dict[str, int] = {}  # how many further steps may belong to it
    for node in graph.nodes:
        steps = max((left.get(name, 0) for name in node.inputs), default=0)
        if node.op in ("Erf", "Tanh", "Sigmoid") or "Gelu" in node.op:
            left[node.outputs[0]] = 0 if "Gelu" in node.op else 3
        elif steps and node.op in ("Add", "Mul"):
            left[node.outputs[0]] = steps - 1
    return {name for name, steps in left.items() if steps < 3}


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    where = torch.arange(_SAMPLES) * 2654435761 % tensor.numel()  # a large prime
    return widened(tensor.reshape(-1)[where])
