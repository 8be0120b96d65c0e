"""Makes up the values of a model's inputs, from their names, types and uses."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnx2fx.reader.model import Graph, Node, Port
from onnx2fx.samples.ports import declared_dims, is_sequence, numpy_dtype
from onnx2fx.samples.sizes import cached_tokens

# Operators that pass their first input's values on unchanged.
_CARRIERS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice"}
_CARRIERS |= {"Transpose", "Expand", "Gather"}
# For each input that holds indices, the one that has the table's rows.
_TABLES = {"Gather": {1: 0}, "GatherBlockQuantized": {1: 2}}
_TABLES |= {f"{q}EmbedLayerNormalization": {0: 2, 1: 4} for q in ("", "Q")}


@dataclass(frozen=True)
class Style:
    """How one set of made-up inputs differs from another of the same sizes."""

    seed: int = 0
    gain: float = 1.0  # multiplies signals and images, but no mask or setting
    centred: bool = False  # images lie around zero, as normalised ones do
    positive: bool = False  # for a model that takes a logarithm or a root
    padded: bool = False  # the first row of a batch has padding too
    switched: bool = False  # flags and sample rates take their other value
    largest: int = 1  # of the integers that nothing is known about


def make_inputs(
    graph: Graph, sizes: Mapping[str, int], given: Mapping[str, Any], style: Style
) -> dict[str, Any]:
    """An array for every input, in order. `sizes` has all dynamic dimensions."""
    missing = [port for port in graph.inputs if port.name not in given]
    tables, random = _table_sizes(graph), np.random.default_rng(style.seed)
    values = dict(given)
    for port in missing:
        shape = [sizes[d] if isinstance(d, str) else d for d in declared_dims(port)]
        arrays = [
            _make(port, shape, tables.get(port.name), style, random)
            for _ in range(1 + is_sequence(port))
        ]
        arrays = [np.array(each, numpy_dtype(port), order="C") for each in arrays]
        values[port.name] = arrays if is_sequence(port) else arrays[0]
    _fill_lengths(missing, values, style)
    if (past := cached_tokens(graph.inputs, sizes)) is not None:
        _follow_cache(missing, values, past, style)
    return {port.name: values[port.name] for port in graph.inputs} | dict(given)


def _table_sizes(graph: Graph) -> dict[str, int]:
    """For each input that indexes stored tables, the rows of the smallest."""
    users: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.all_nodes():
        for name in set(node.inputs):
            users[name].append(node)
    makers = {name: node.op for node in graph.all_nodes() for name in node.outputs}
    shapes, tables = _stored_shapes(graph), dict[str, int]()
    for port in graph.inputs:
        pending, seen = [port.name], set()
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            for node in users[name]:
                is_carried = node.op in _CARRIERS and node.inputs[0] == name
                if is_carried or _selects(node, name, makers):
                    pending += node.outputs
                elif rows := _rows_of_table(node, node.inputs.index(name), shapes):
                    tables[port.name] = min(rows, tables.get(port.name, rows))
    return tables


def _selects(node: Node, name: str, makers: Mapping[str, str]) -> bool:
    """Keras wraps negative ids so. tf2onnx writes the choice as a sum of products."""
    others = [makers.get(each) for each in node.inputs if each != name]
    if node.op == "Add":
        return others == ["Mul"] and makers.get(name) == "Mul"
    return node.op == "Where" or (node.op == "Mul" and others == ["Cast"])


def _stored_shapes(graph: Graph) -> dict[str, tuple[int, ...]]:
    """Also of the views of stored tensors: a tied embedding is one."""
    shapes = {k: v.shape for each in graph.walk() for k, v in each.constants.items()}
    for node in graph.all_nodes():
        if node.inputs and (shape := shapes.get(node.inputs[0])):
            if node.op in ("Identity", "Cast", "DequantizeLinear"):
                shapes[node.outputs[0]] = shape
            elif node.op == "Transpose" and len(shape) == 2:
                order = node.attributes.get("perm", (1, 0))
                shapes[node.outputs[0]] = tuple(shape[axis] for axis in order)
    return shapes


def _rows_of_table(node: Node, slot: int, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Of the stored table that this input of `node` indexes, or 0."""
    table = _TABLES.get(node.op, {}).get(slot, len(node.inputs))
    shape = shapes.get(node.inputs[table]) if table < len(node.inputs) else None
    axis: int = node.attributes.get("axis", node.attributes.get("gather_axis", 0))
    return shape[axis] if shape else 0


def _make(
    port: Port,
    shape: list[int],
    rows: int | None,
    style: Style,
    random: np.random.Generator,
) -> np.ndarray:
    name, dtype = port.name.lower(), numpy_dtype(port)
    if re.search(r"(^|_)(sr|sampl(e|ing)_?rate)$", name):
        return np.full(shape, 8000 if style.switched else 16000)
    if "mask" in name and (dtype.kind in "biu" or len(shape) == 2):
        return _mask(shape, style)
    if dtype.kind == "b":
        return np.asarray((random.random(shape) < 0.5) != style.switched)
    if dtype.kind in "iu" or rows:  # Keras takes its ids as floats
        if "position" in name and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        low = int(not rows and np.prod(shape) == 1)  # it may be a count or a size
        high = rows or (np.iinfo(dtype).max + 1 if dtype.itemsize == 1 else 2)
        if low and style.switched:
            return np.zeros(shape)
        if style.largest > 1 and not rows and dtype.itemsize > 1:
            low, high = 2, style.largest + 1
        values = random.integers(low, high, shape)
        if rows and style.padded and len(shape) == 2:
            values *= _mask(shape, style)  # some models take token 0 for padding
        return values
    if len(shape) < 2 and np.prod(shape) <= 4:  # a speed, a scale or a threshold
        return random.uniform(0.5, 1, shape)
    is_image = len(shape) == 4 and {1, 3} & {shape[1], shape[3]}
    if style.positive or (is_image and not style.centred):
        return random.uniform(0.01, 1, shape) * style.gain
    return random.standard_normal(shape) * style.gain


def _mask(shape: list[int], style: Style) -> np.ndarray:
    """Ones, but for padding at the end of the last axis."""
    mask = np.ones(shape, np.int64)
    if shape and shape[-1] > 2:
        if len(shape) > 1:
            mask[1:, ..., -2:] = 0
        if style.padded:
            mask[..., -1] = 0
    return mask


def _follow_cache(
    made: list[Port], values: dict[str, Any], past: int, style: Style
) -> None:
    """Positions go on from the cache, and a merged decoder is told if there is one."""
    for port in made:
        kind = numpy_dtype(port).kind
        if "position" in port.name.lower() and kind in "iu" and not is_sequence(port):
            values[port.name] += past
        elif "use_cache" in port.name and kind == "b" and not is_sequence(port):
            values[port.name][...] = (past > 0) != style.switched


def _fill_lengths(made: list[Port], values: dict[str, Any], style: Style) -> None:
    """An input such as `input_lengths` gets the length of the first padded batch."""
    batches = [v for v in values.values() if getattr(v, "ndim", 0) >= 2]
    for port in made:
        is_length = re.search(r"len(gth)?s?$", port.name, re.I)
        is_whole = numpy_dtype(port).kind in "iu" and not is_sequence(port)
        if batches and is_length and is_whole:
            length, lengths = batches[0].shape[1], values[port.name]
            lengths[...] = length
            if style.padded and length > 2 and lengths.size:
                lengths.flat[-1] = length - 2
