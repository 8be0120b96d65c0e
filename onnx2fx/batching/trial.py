"""Runs a freed model on a few different items: one by one, and as a batch."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from onnx2fx.batching.places import BatchError, KnownSizes, Place, State, origin
from onnx2fx.batching.run import RunError, Watch, run
from onnx2fx.compare import Tolerance
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.nodes import info, placeholders, results
from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.reader.model import Graph, Port
from onnx2fx.samples.inputs import Style, make_inputs
from onnx2fx.samples.sizes import guesses, resolve

_STYLES = (
    Style(0, centred=True),
    Style(1, gain=3, positive=True),
    Style(2, gain=0.25, centred=True, padded=True),
)
_TOLERANCE = 1e-4


class Trial:
    """Finds items on which the model runs and gives numbers."""

    def __init__(self, program: Program, batched: Sequence[int]) -> None:
        self.program, self.batched = program, batched
        self.types = [
            info(n) for n in placeholders(program.graph) if not notes(n).keyword
        ]
        if not all(each.is_tensor and each.shape is not None for each in self.types):
            raise BatchError("every input must be a tensor with a declared rank")
        reason = ""
        for items in self._candidates():
            try:
                self.items, self.singly = items, [run(program, item) for item in items]
            except RunError as error:
                reason = f"{origin(error.node)} fails"
                continue
            if not any(_is_all_nan(y) for outputs in self.singly for y in outputs):
                return
            reason = "an output is all NaN"
        raise BatchError(f"the result can't be checked, as {reason} on made-up inputs")

    def _candidates(self) -> Iterator[list[list[torch.Tensor]]]:
        graph, tried = self.program.model.graph, []
        ports = [
            _for_one_item(port) if index in self.batched else port
            for index, port in enumerate(graph.inputs)
        ]
        graph = replace(graph, inputs=ports)
        for guess in guesses():
            if (sizes := resolve(ports, {}, replace(guess, batch=1))) in tried:
                continue
            tried.append(sizes)
            # Logarithms need positive numbers, and not every count or index is valid.
            for mild in (False, True):
                items = [self._item(graph, sizes, n, mild) for n in range(len(_STYLES))]
                yield [self._joined([item], items[0]) for item in items]

    def _item(
        self, graph: Graph, sizes: dict[str, int], number: int, mild: bool
    ) -> list[torch.Tensor]:
        style = replace(_STYLES[number], positive=True) if mild else _STYLES[number]
        arrays = make_inputs(graph, sizes, {}, style).values()
        item = []
        for known, array in zip(self.types, arrays, strict=True):
            native = array if array.dtype.kind in "biufc" else array.astype(np.float32)
            item.append(torch.from_numpy(native).to(known.dtype))
        for index in self.batched:
            if (
                item[index].numel() == 1
                and item[index].dtype == torch.int64
                and not mild
            ):
                item[index] += number
        return item

    def _joined(self, items: Sequence[Any], shared: Any) -> list[torch.Tensor]:
        return [
            torch.cat(column) if index in self.batched else shared[index]
            for index, column in enumerate(zip(*items, strict=True))
        ]

    def _run(self, count: int, watch: Watch | None = None) -> tuple[Any, ...]:
        """Runs a batch in which the items take turns."""
        items = [self.items[n % len(self.items)] for n in range(count)]
        try:
            return run(self.program, self._joined(items, items[0]), watch)
        except RunError as error:
            raise BatchError(f"fails on a batch ({error})", error.node) from error

    def sizes(self, batch: Sym) -> KnownSizes:
        """The sizes of each node that runs, from batches of 2 and 3."""
        twos, threes = (self._measured(count) for count in (2, 3))

        def size(two: int, three: int) -> Dim:
            if two == three:
                return two
            return (
                dims.mul(batch, three - two) if 3 * two == 2 * three else dims.fresh()
            )

        found = KnownSizes(batch)
        for node in twos.keys() & threes.keys():
            a, b = twos[node], threes[node]
            if isinstance(a, int):
                found.integers[node] = size(a, b)
            elif len(a) == len(b):
                found.shapes[node] = tuple(map(size, a, b))
        return found

    def _measured(self, count: int) -> dict[fx.Node, Any]:
        found: dict[fx.Node, Any] = {}

        def watch(node: fx.Node, value: Any) -> None:
            item = value[0] if isinstance(value, list | tuple) and value else value
            if torch.is_tensor(item) or type(value) is int:
                found[node] = getattr(item, "shape", item)

        self._run(count, watch)
        return found

    def check(self, count: int, states: Mapping[fx.Node, State]) -> None:
        """Raises a `BatchError` unless a batch gives what its items do."""
        outputs = zip(results(self.program.graph), self._run(count), strict=True)
        for index, (node, got) in enumerate(outputs):
            if not _agrees(got, [y[index] for y in self.singly], states[node], count):
                cause = self._first_wrong(count, states) or node
                reason = "gives a batch other values than its items one by one"
                raise BatchError(reason, cause)

    def _first_wrong(
        self, count: int, states: Mapping[fx.Node, State]
    ) -> fx.Node | None:
        batch: dict[fx.Node, Any] = {}
        self._run(count, batch.__setitem__)
        singly = [dict[fx.Node, Any]() for _ in self.items]
        for item, values in zip(self.items, singly, strict=True):
            run(self.program, item, values.__setitem__)
        for node, state in states.items():
            if node.graph is not self.program.graph:
                continue
            if not isinstance(state, Place) or state != Place(state.axis):
                continue
            if not _agrees(batch[node], [y[node] for y in singly], state, count):
                return node
        return None


def _for_one_item(port: Port) -> Port:
    declared = copy.deepcopy(port.type)
    declared.tensor_type.shape.dim[0].dim_value = 1
    return replace(port, type=declared)


def _is_all_nan(value: Any) -> bool:
    return torch.is_tensor(value) and value.numel() > 0 and bool((value != value).all())


def _agrees(batch: Any, singly: Sequence[Any], state: State, count: int) -> bool:
    """Whether each item's part of `batch`, or all of it if shared, is right."""
    if isinstance(batch, list | tuple):
        if any(len(each) != len(batch) for each in singly):
            return False
        rows = zip(batch, *singly, strict=True)
        return all(_agrees(part, others, state, count) for part, *others in rows)
    parts, rtol = [batch] * count, _TOLERANCE
    if torch.is_tensor(batch) and batch.is_floating_point():
        rtol = max(rtol, 8 * torch.finfo(batch.dtype).eps)
    # One side of a branch may give a shared value where the other has the batch.
    grew = torch.is_tensor(batch) and batch.shape != singly[0].shape
    if isinstance(state, Place) and grew and batch.ndim > state.axis:
        parts = list(batch.tensor_split(count, state.axis))
    return all(
        Tolerance(rtol).compare(part, singly[n % len(singly)]).ok
        for n, part in enumerate(parts)
    )
