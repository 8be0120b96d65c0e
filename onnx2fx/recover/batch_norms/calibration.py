"""Measures each channel's mean and variance on a user's inputs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from onnx2fx.errors import UsageError
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.nodes import layer
from onnx2fx.ir.program import Program
from onnx2fx.ir.run import runnable
from onnx2fx.reader.model import Graph
from onnx2fx.reader.tensors import from_numpy
from onnx2fx.samples.given import read_inputs, read_npz
from onnx2fx.samples.ports import declared_dims

_BATCH = 8  # items at a time, where the model leaves that open


@dataclass
class Moments:
    """Of each channel, in float64, over all that `add` was given."""

    count: int = 0
    mean: Tensor = field(default_factory=lambda: torch.tensor(0.0).double())
    variance: Tensor = field(default_factory=lambda: torch.tensor(0.0).double())

    def add(self, _: nn.Module, operands: tuple[Tensor, ...]) -> None:
        [x] = operands
        if not (count := x.numel() // x.shape[1]):
            return
        axes = [0, *range(2, x.ndim)]
        variance, mean = torch.var_mean(x.double(), axes, correction=0)
        self.count += count
        share, gap = count / self.count, mean - self.mean
        self.mean = self.mean + share * gap
        self.variance = (1 - share) * (self.variance + share * gap**2)
        self.variance += share * variance


@torch.no_grad()
def measure(
    program: Program, norms: Sequence[Layer], inputs: str | os.PathLike[str]
) -> list[Moments]:
    """Of each norm's operand."""
    module = runnable(program).eval()
    targets = {layer(node): str(node.target) for node in module.graph.nodes}
    found = [Moments() for _ in norms]
    for norm, moments in zip(norms, found, strict=True):
        module.get_submodule(targets[norm]).register_forward_pre_hook(moments.add)
    for batch in _batches(program.model.graph, read_npz(inputs)):
        try:
            module(*batch)
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            reason = str(error).partition("\n")[0]
            raise UsageError(
                f"the model can't run on the inputs of --batch-norm: {reason}"
            ) from error
    for each in found:
        if not (each.mean.isfinite().all() and each.variance.isfinite().all()):
            raise UsageError("the inputs of --batch-norm lead to NaN or infinity")
        if each.count < 2 or not each.variance.any():
            raise UsageError(
                "the inputs of --batch-norm don't vary, so they show no variance; "
                "give a few dozen real items, stacked along the first axis"
            )
    return found


def _batches(graph: Graph, arrays: Mapping[str, Any]) -> Iterator[list[Any]]:
    """The file may stack more items than the model takes at once."""
    firsts = {port.name: declared_dims(port)[:1] for port in graph.inputs}
    counts = {n: len(a) for n, a in arrays.items() if firsts.get(n) and a.ndim}
    stacked = [name for name, count in counts.items() if [count] != firsts[name]]
    total, size = 1, 1
    if stacked and len({counts[name] for name in stacked}) == 1:
        total = counts[stacked[0]]
        fixed = [
            dim for name in stacked for dim in firsts[name] if isinstance(dim, int)
        ]
        size = fixed[0] if fixed else _BATCH
        total -= total % size if fixed and total > size else 0
    else:
        stacked = []
    for start in range(0, total or 1, size):
        part = {name: arrays[name][start : start + size] for name in stacked}
        given = read_inputs(graph, {**arrays, **part})
        if missing := [name for name in firsts if name not in given]:
            raise UsageError(f"the file of --batch-norm has no input {missing[0]!r}")
        yield [from_numpy(given[name]) for name in firsts]
