"""Loop, Scan and SequenceMap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.builder import active
from onnx2fx.ir.coerce import Int, as_number, as_tensor
from onnx2fx.ir.containers import item_of
from onnx2fx.ir.info import Info
from onnx2fx.ir.scalars import Scalar
from onnx2fx.ir.types import to_info
from onnx2fx.ir.values import Host, Tensor, Value, call, info_of
from onnx2fx.ops.control.bodies import condition
from onnx2fx.ops.control.counting import is_implied
from onnx2fx.ops.control.repeat import Condition, Gathered, repeat
from onnx2fx.ops.registry import Subgraph, op
from onnx2fx.ops.sequences import known_as, length_of
from onnx2fx.ops.slicing import index
from onnx2fx.reader.model import Node
from onnx2fx.runtime.sequences import pad_rows

# Exporters write "no limit" as the largest int64 or thereabouts.
_ENDLESS = 2**62
Results = tuple[Condition, Sequence[Value]]


@op("Loop")
def loop(
    trips: Int | None = None,
    start: Value | None = None,
    *initial: Value,
    body: Subgraph,
    node: Node,
) -> list[Value]:
    _require_outputs(body, 1 + len(initial))
    if isinstance(trips, int) and trips >= _ENDLESS:
        trips = None
    shape = () if start is None else dims.static(info_of(start).shape) or ()
    running = Host(np.full(shape, True, object), torch.bool)

    def step(trip: Scalar, carried: list[Value]) -> Results:
        proceed, *results = body(Host.of(trip), running, *carried)
        flag = condition(proceed)
        if is_implied(flag, trip + 1, trips):
            flag = True
        if start is None and flag is not True:
            active().warnings.append(
                f"{node} has no initial condition, so the standard ignores the one"
                " that its body computes; it is heeded, as onnxruntime does"
            )
        return flag, results

    first = True if start is None else condition(start)
    if is_implied(first, 0, trips):
        first = True
    finals, gathered = repeat(trips, first, initial, step)
    return [*finals, *_stacked(body, gathered, [0] * len(gathered))]


@op("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    initial, scanned = _states_and_inputs(inputs, num_scan_inputs)
    _require_outputs(body, len(initial))
    count = len(body.graph.outputs) - len(initial)
    axes = _one_each(scan_input_axes, len(scanned))
    backwards = _one_each(scan_input_directions, len(scanned))
    sizes = [x.dim_at(axis) for x, axis in zip(scanned, axes, strict=True)]
    if len({size for size in sizes if isinstance(size, int)}) > 1:
        raise InvalidModelError("the scanned inputs differ in length")
    trips = scanned[0].size(axes[0])
    sources = [
        (x.flip(axis) if backward else x, axis)
        for x, axis, backward in zip(scanned, axes, backwards, strict=True)
    ]

    def step(trip: Scalar, carried: list[Value]) -> Results:
        return True, body(*carried, *(index(x, {axis: trip}) for x, axis in sources))

    finals, gathered = repeat(trips, True, initial, step)
    axes = _one_each(scan_output_axes, count)
    backwards = _one_each(scan_output_directions, count)
    outputs = zip(_stacked(body, gathered, axes), axes, backwards, strict=True)
    return [*finals, *(y.flip(axis) if back else y for y, axis, back in outputs)]


@op("Scan")
def scan_batches(
    lengths: Tensor | None = None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """In opset 8, every value has a batch axis, and each row is scanned by itself."""
    initial, scanned = _states_and_inputs(inputs, num_scan_inputs)

    def step(row: Scalar, _: list[Value]) -> Results:
        part: Any = row if lengths is None else (row, slice(as_number(lengths[row])))
        results = scan(
            *(as_tensor(state)[row] for state in initial),
            *(x[part] for x in scanned),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        if lengths is not None:
            longest = scanned[0].size(1)
            for place, y in enumerate(map(as_tensor, results[len(initial) :])):
                shape = None if y.shape is None else [longest, *y.shape[1:]]
                padded = call(pad_rows, y, longest).typed(y.dtype, shape)
                results[len(initial) + place] = padded
        return True, results

    _, gathered = repeat(scanned[0].size(0), True, [], step)
    return [each.stack() for each in gathered]


@op("SequenceMap")
def sequence_map(first: Tensor, *others: Value, body: Subgraph) -> list[Tensor]:
    def item(value: Value, trip: Scalar) -> Value:
        if isinstance(value, Tensor) and "sequence" in value.info.containers:
            return known_as(value[trip], item_of(value.info))
        return value

    def step(trip: Scalar, _: list[Value]) -> Results:
        return True, body(*(item(value, trip) for value in (first, *others)))

    _, gathered = repeat(length_of(first), True, [], step)
    return [each.items for each in gathered]


def _stacked(
    body: Subgraph, gathered: Sequence[Gathered], axes: Sequence[int]
) -> list[Tensor]:
    """The scan outputs, which are the last of the body's."""
    ports = body.graph.outputs[len(body.graph.outputs) - len(gathered) :]
    if any(each.item.containers for each in gathered):
        raise UnsupportedError("a scan output must be a tensor")
    declared: list[Info] = [to_info(port.type, lambda _: 0) for port in ports]
    rows = zip(gathered, axes, declared, strict=True)
    return [each.stack(axis, known) for each, axis, known in rows]


def _states_and_inputs(
    inputs: Sequence[Value], count: int
) -> tuple[Sequence[Value], list[Tensor]]:
    if not 1 <= count <= len(inputs):
        raise InvalidModelError(f"can't scan {count} of {len(inputs)} inputs")
    return inputs[:-count], [as_tensor(value) for value in inputs[-count:]]


def _one_each(numbers: Sequence[int], count: int) -> Sequence[int]:
    if numbers and len(numbers) != count:
        raise InvalidModelError(f"{list(numbers)} should have {count} entries")
    return numbers or [0] * count


def _require_outputs(body: Subgraph, count: int) -> None:
    if len(body.graph.outputs) < count:
        raise InvalidModelError(f"the body must have at least {count} outputs")
