"""Runs a freed model on a batch, and the original on its items one by one."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import fx

from onnx2fx.codegen.graph_module import graph_module
from onnx2fx.errors import UnsupportedError
from onnx2fx.graph.info import Info
from onnx2fx.graph.nodes import info, placeholders, results
from onnx2fx.graph.notes import notes
from onnx2fx.graph.program import Program
from onnx2fx.structure import design

_ITEMS = 3
_SIZES = (32, 64, 224, 256, 8)  # to try for the other dynamic sizes
_TOLERANCE = 1e-4


class BatchError(UnsupportedError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"--free-batch can't free this model: {reason}")


class _Run(fx.Interpreter):
    """One run, which keeps its failure and, if asked, its ONNX values."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], keep: bool = False):
        super().__init__(module)
        self.keep, self.extra_traceback = keep, False
        self.values: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.failure: Exception | None = None
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                result = self.run(*inputs)
            self.outputs = list(result) if isinstance(result, tuple) else [result]
        except (RuntimeError, IndexError, ValueError, AssertionError) as error:
            self.failure = error

    def run_node(self, node: fx.Node) -> Any:
        self.last = node
        value = super().run_node(node)
        if self.keep:
            self.values.update(dict.fromkeys(notes(node).values, value))
        return value


def run_trial(original: Program, freed: Program, batched: list[int]) -> None:
    """Raises a `BatchError` unless they agree. Uses up both programs."""
    kinds = [info(n) for n in placeholders(original.graph) if not notes(n).keyword]
    ends = [notes(node).origin for node in results(freed.graph)]
    single, batch = (graph_module(design(p, flat=True)) for p in (original, freed))
    items, singly = _accepted_items(single, kinds, batched)
    inputs = [
        torch.cat(column) if index in batched else column[0]
        for index, column in enumerate(zip(*items, strict=True))
    ]
    run = _Run(batch, inputs)
    wrong = [
        index
        for index, output in enumerate(run.outputs)
        if not _agrees(output, [each.outputs[index] for each in singly], merged=False)
    ]
    if not run.failure and not wrong:
        return
    start = run.last
    if not run.failure:
        outputs = start.args[0]
        start = outputs[wrong[0]] if isinstance(outputs, tuple) else outputs  # type: ignore[assignment]
    singly = [_Run(single, item, keep=True) for item in items]
    kept = _Run(batch, inputs, keep=True)
    cause = _first_wrong(start, kept, singly, merged=True)
    if cause is start and not run.failure:  # the values may be right, but out of order
        cause = _first_wrong(start, kept, singly, merged=False)
    source = notes(cause).origin or (wrong and ends[wrong[0]]) or "an output"
    if cause is run.last and run.failure:
        reason = str(run.failure).partition("\n")[0]
        raise BatchError(f"{source} fails on a batch ({reason})")
    raise BatchError(f"{source} gives a batch other values than its items one by one")


def _accepted_items(
    module: fx.GraphModule, kinds: list[Info], batched: list[int]
) -> tuple[list[list[Any]], list[_Run]]:
    """Random inputs on which the original runs and gives numbers, and those runs."""
    if not all(kind.is_tensor and kind.shape is not None for kind in kinds):
        raise BatchError("every input must be a tensor with a declared rank")
    reason, tried = "", []
    for size in _SIZES:
        shapes = [
            [
                dim if isinstance(dim, int) else size if axis else 1
                for axis, dim in enumerate(kind.shape or ())
            ]
            for kind in kinds
        ]
        if shapes in tried:
            continue
        tried.append(shapes)
        items = [
            [
                _random(kind, shape, seed=index * _ITEMS + item * (index in batched))
                for index, (kind, shape) in enumerate(zip(kinds, shapes, strict=True))
            ]
            for item in range(_ITEMS)
        ]
        runs = []
        for item in items:
            runs.append(run := _Run(module, item))
            if run.failure or any(map(_is_all_nan, run.outputs)):
                source = notes(run.last).origin or "a node"
                reason = f"{source} fails" if run.failure else "an output is all NaN"
                break
        else:
            return items, runs
    raise BatchError(f"the result can't be checked, as {reason} on random inputs")


def _random(kind: Info, shape: list[int], seed: int) -> torch.Tensor:
    """Items differ in scale too, so that statistics of the whole batch show."""
    random = torch.Generator().manual_seed(seed)
    values = torch.rand(shape, generator=random, device="cpu")
    assert kind.dtype
    if kind.dtype.is_floating_point or kind.dtype.is_complex:
        return (values * (1 + seed % _ITEMS) / 2).to(kind.dtype)
    # Any table has rows 0 and 1. A lone number may be a length, so it isn't 0.
    high = 256 if kind.dtype == torch.uint8 and len(shape) > 2 else 2
    whole = (values * high).long() if math.prod(shape) > 1 else values.ceil()
    return whole.to(kind.dtype)


def _is_all_nan(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() > 0 and bool((value != value).all())


def _first_wrong(
    start: fx.Node, run: _Run, singly: list[_Run], merged: bool
) -> fx.Node:
    """The earliest of the wrong values that lead to `start` through no right one."""
    found, pending, seen = start, list(start.all_input_nodes), set()
    while pending:
        if (node := pending.pop()) in seen or info(node).host:
            continue
        seen.add(node)
        names = [n for n in notes(node).values if n in singly[0].values]
        if names and names[0] in run.values:
            items = [each.values[names[0]] for each in singly]
            if _agrees(run.values[names[0]], items, merged):
                continue
            found = min(found, node)
        pending += node.all_input_nodes
    return found


def _agrees(batch: Any, items: Sequence[Any], merged: bool) -> bool:
    """Whether `batch` is the items joined along an axis, or what they all equal.

    If `merged`, their elements may also take turns along that axis.
    """
    if not all(map(torch.is_tensor, [batch, *items])):
        return False
    shape = items[0].shape
    if batch.ndim != len(shape) or any(item.shape != shape for item in items):
        return False
    if batch.shape == shape:
        return all(_close(batch, item) for item in items)
    axis = next(axis for axis, size in enumerate(shape) if size != batch.shape[axis])
    if batch.shape != (*shape[:axis], _ITEMS * shape[axis], *shape[axis + 1 :]):
        return False
    for turns in _divisors(shape[axis]) if merged else [1]:
        parts = [item.unflatten(axis, (turns, -1)) for item in items]
        if _close(batch, torch.cat(parts, axis + 1).reshape(batch.shape)):
            return True
    return False


def _divisors(number: int) -> Iterable[int]:
    return (each for each in range(1, number + 1) if number % each == 0)


def _close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not wanted.is_floating_point() or not wanted.numel():
        return torch.equal(got, wanted)
    share = max(_TOLERANCE, 8 * torch.finfo(wanted.dtype).eps)
    got, wanted = got.float(), wanted.float()
    limit = share * float(wanted.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got, wanted, rtol=0, atol=limit, equal_nan=True)
