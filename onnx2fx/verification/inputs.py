"""Makes inputs that a model accepts, around those that the user gives."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import torch

from onnx2fx.errors import UsageError
from onnx2fx.reader.model import Graph, Node, Port
from onnx2fx.verification.oracle import Oracle
from onnx2fx.verification.session import OracleError
from onnx2fx.verification.sizes import declared_dims, guesses, resolve, tensor_type

Inputs = str | os.PathLike[str] | Mapping[str, Any]

# Operators that pass their first input's values on unchanged.
_CARRIERS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice"}
_CARRIERS |= {"Transpose", "Expand", "Gather"}


def find_inputs(
    oracle: Oracle, inputs: Inputs | None, dims: Mapping[str, int]
) -> tuple[dict[str, Any], list[Any]]:
    """The first inputs that onnxruntime accepts, and its outputs for them."""
    graph = oracle.model.graph
    given = _given(graph, inputs)
    known = _known_sizes(graph, given, dims)
    missing = [port for port in graph.inputs if port.name not in given]
    tables = _table_sizes(graph)
    oracle.open()
    tried: list[list[list[int]]] = []
    errors = []
    for guess in guesses():
        sizes = resolve(graph.inputs, known, guess)
        shapes = [
            [sizes[dim] if isinstance(dim, str) else dim for dim in declared_dims(port)]
            for port in missing
        ]
        if shapes in tried:
            continue
        tried.append(shapes)
        try:
            # A logarithm or a root of the input needs positive numbers.
            for positive in (False, True):
                random, values = np.random.default_rng(0), dict(given)
                for port, shape in zip(missing, shapes, strict=True):
                    rows = tables.get(port.name)
                    values[port.name] = _make(port, shape, rows, positive, random)
                _fill_lengths(missing, values)
                feeds = {port.name: values[port.name] for port in graph.inputs}
                outputs = oracle.outputs(feeds)
                if not missing or not any(map(_has_nan, outputs)):
                    break
            return feeds, outputs
        except OracleError as error:
            errors.append(error)
    if not missing:
        raise errors[0]
    raise OracleError(
        f"found no inputs that the model accepts; give them with --inputs or --dim. "
        f"At the first try, {errors[0]}"
    )


def _given(graph: Graph, inputs: Inputs | None) -> dict[str, Any]:
    if isinstance(inputs, str | os.PathLike):
        inputs = _read_npz(inputs)
    ports = {port.name: port for port in graph.inputs}
    given = {}
    for name, value in (inputs or {}).items():
        if name not in ports:
            listing = ", ".join(map(repr, ports)) or "none"
            raise UsageError(f"the model has no input {name!r}; it has {listing}")
        is_sequence = isinstance(value, list) and _is_sequence(ports[name])
        arrays = [_array(ports[name], v) for v in (value if is_sequence else [value])]
        given[name] = arrays if is_sequence else arrays[0]
    return given


def _read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is not an .npz file of plain arrays") from error


def _array(port: Port, value: Any) -> np.ndarray | None:
    """`value` in the input's dtype: numpy's default is seldom the model's."""
    if value is None:
        return None
    array = np.asarray(value.detach().cpu() if torch.is_tensor(value) else value)
    dtype = _dtype(port)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise UsageError(f"input {port.name!r} must be {dtype}, not {array.dtype}")
    dims = declared_dims(port)
    fits = len(dims) == array.ndim and all(
        isinstance(dim, str) or dim == size
        for dim, size in zip(dims, array.shape, strict=True)
    )
    if not fits and tensor_type(port).HasField("shape") and not _is_sequence(port):
        raise UsageError(
            f"input {port.name!r} must have the shape {dims}, not {list(array.shape)}"
        )
    return array.astype(dtype, order="C")


def _known_sizes(
    graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int]
) -> dict[str, int]:
    declared = {port.name: declared_dims(port) for port in graph.inputs}
    names = [dim for each in declared.values() for dim in each if isinstance(dim, str)]
    for name, size in dims.items():
        if name not in names:
            listing = ", ".join(map(repr, dict.fromkeys(names))) or "none"
            raise UsageError(
                f"the model has no dynamic dimension {name!r}; it has {listing}"
            )
        if size < 0:
            raise UsageError(f"dimension {name!r} can't be {size}")
    known = dict(dims)
    for name, value in given.items():
        for dim, size in zip(declared[name], getattr(value, "shape", ()), strict=False):
            if isinstance(dim, str):
                if dims.get(dim, size) != size:
                    raise UsageError(
                        f"dimension {dim!r} is set to {dims[dim]}, "
                        f"but is {size} in input {name!r}"
                    )
                known[dim] = size
    return known


def _table_sizes(graph: Graph) -> dict[str, int]:
    """For each input that indexes stored tables, the rows of the smallest."""
    users: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.all_nodes():
        for name in set(node.inputs):
            users[name].append(node)
    constants = {k: v for each in graph.walk() for k, v in each.constants.items()}
    for node in graph.all_nodes():
        keeps_shape = node.op in ("Identity", "Cast", "DequantizeLinear")
        if keeps_shape and node.inputs[0] in constants:
            constants[node.outputs[0]] = constants[node.inputs[0]]
    tables: dict[str, int] = {}
    for port in graph.inputs:
        pending = [port.name]
        while pending:
            name = pending.pop()
            for node in users[name]:
                if node.op in _CARRIERS and node.inputs[0] == name:
                    pending += node.outputs
                elif node.op == "Gather" and (table := constants.get(node.inputs[0])):
                    rows = table.shape[node.attributes.get("axis", 0)]
                    tables[port.name] = min(rows, tables.get(port.name, rows))
    return tables


def _make(
    port: Port,
    shape: list[int],
    rows: int | None,
    positive: bool,
    random: np.random.Generator,
) -> Any:
    name, dtype = port.name.lower(), _dtype(port)

    def values() -> np.ndarray:
        if re.search(r"(^|_)(sr|sampl(e|ing)_?rate)$", name):
            return np.full(shape, 16000)
        if "mask" in name and (dtype.kind in "biu" or len(shape) == 2):
            mask = np.ones(shape)
            if len(shape) == 2 and shape[1] > 2:
                mask[1:, -2:] = 0  # padding, in all rows but the first
            return mask
        if dtype.kind == "b":
            return random.random(shape) < 0.5
        if dtype.kind in "iu":
            if "position" in name and shape:
                return np.broadcast_to(np.arange(shape[-1]), shape)
            low = int(not rows and np.prod(shape) == 1)  # it may be a count or a size
            high = rows or (np.iinfo(dtype).max + 1 if dtype.itemsize == 1 else 2)
            return random.integers(low, high, shape)
        if len(shape) < 2 and np.prod(shape) <= 4:  # a speed, a scale or a threshold
            return random.uniform(0.5, 1, shape)
        if positive or (len(shape) == 4 and {1, 3} & {shape[1], shape[3]}):  # an image
            return random.uniform(0.01, 1, shape)
        return random.standard_normal(shape)

    arrays = [
        np.array(values(), dtype, order="C") for _ in range(1 + _is_sequence(port))
    ]
    return arrays if _is_sequence(port) else arrays[0]


def _fill_lengths(made: list[Port], values: dict[str, Any]) -> None:
    """An input such as `input_lengths` gets the length of the first padded batch."""
    batches = [v for v in values.values() if getattr(v, "ndim", 0) >= 2]
    for port in made:
        is_length = re.search(r"len(gth)?s?$", port.name, re.I)
        if (
            batches
            and is_length
            and _dtype(port).kind in "iu"
            and not _is_sequence(port)
        ):
            values[port.name][...] = batches[0].shape[1]


def _dtype(port: Port) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor_type(port).elem_type)


def _is_sequence(port: Port) -> bool:
    inner = port.type.optional_type.elem_type
    return port.type.HasField("sequence_type") or inner.HasField("sequence_type")


def _has_nan(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.isnan().any())
