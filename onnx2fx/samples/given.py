"""Reads and checks the inputs and sizes that a user gives."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onnx2fx.errors import UsageError
from onnx2fx.reader.model import Graph, Port
from onnx2fx.samples.ports import declared_dims, is_sequence, numpy_dtype, tensor_type
from onnx2fx.samples.sizes import batches

Inputs = str | os.PathLike[str] | Mapping[str, Any]


def read_inputs(graph: Graph, inputs: Inputs | None) -> dict[str, Any]:
    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(inputs)
    ports = {port.name: port for port in graph.inputs}
    given = {}
    for name, value in (inputs or {}).items():
        if name in graph.dropped:
            continue
        if name not in ports:
            listing = ", ".join(map(repr, ports)) or "none"
            raise UsageError(f"the model has no input {name!r}; it has {listing}")
        is_list = isinstance(value, list) and is_sequence(ports[name])
        arrays = [_array(ports[name], v) for v in (value if is_list else [value])]
        given[name] = arrays if is_list else arrays[0]
    return given


def read_npz(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}") from error
    except (ValueError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is not an .npz file of plain arrays; "
            "write one with numpy.savez(path, INPUT_NAME=array)"
        ) from error


def _array(port: Port, value: Any) -> np.ndarray | None:
    """`value` in the input's dtype: numpy's default is seldom the model's."""
    if value is None:
        return None
    array = np.asarray(value.detach().cpu() if torch.is_tensor(value) else value)
    dtype = numpy_dtype(port)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise UsageError(f"input {port.name!r} must be {dtype}, not {array.dtype}")
    dims = declared_dims(port)
    fits = len(dims) == array.ndim and all(
        isinstance(dim, str) or dim == size
        for dim, size in zip(dims, array.shape, strict=True)
    )
    if not fits and tensor_type(port).HasField("shape") and not is_sequence(port):
        raise UsageError(
            f"input {port.name!r} must have the shape {dims}, not {list(array.shape)}"
        )
    return array.astype(dtype, order="C")


def known_sizes(
    graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int]
) -> dict[str, int]:
    declared = {port.name: declared_dims(port) for port in graph.inputs}
    names = [dim for each in declared.values() for dim in each if isinstance(dim, str)]
    if "batch" in dims and "batch" not in names and (own := batches(graph.inputs)):
        # The docstring says `batch` where the file has no name, or `unk__12`.
        dims = dict.fromkeys(own, dims["batch"]) | dict(dims)
        del dims["batch"]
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
