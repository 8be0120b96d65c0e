"""Makes inputs constants."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node

from onnx2fx.errors import UsageError
from onnx2fx.reader.attributes import text
from onnx2fx.reader.ports import NO_NAME
from onnx2fx.reader.trim import names
from onnx2fx.reader.trim.cuts import keep

_MAX_LISTED = 8
Size = int | tuple[str, int]  # a number, or an axis of another input


def fix_inputs(graph: onnx.GraphProto, values: Mapping[str, Any]) -> list[str]:
    """Returns the names of the new initializers."""
    inputs = {text(value.name): value for value in graph.input}
    if unknown := [name for name in values if name not in inputs]:
        free = [name for name in inputs if name not in set(names.stored(graph))]
        listing = ", ".join(map(repr, free[:_MAX_LISTED])) or "none"
        listing += " and more" * (len(free) > _MAX_LISTED)
        hint = names.nearest(unknown[0], inputs) or f"; it has {listing}"
        raise UsageError(f"the model has no input {unknown[0]!r} to fix{hint}")
    arrays = {name: _array(inputs[name], value) for name, value in values.items()}
    shapes = {name: _sizes(inputs[name], graph, values) for name in values}
    keep(graph.input, lambda value: value.name not in values)
    keep(graph.initializer, lambda tensor: tensor.name not in values)
    keep(graph.sparse_initializer, lambda tensor: tensor.values.name not in values)
    count = len(graph.initializer)
    for name, array in arrays.items():
        if array.ndim or not shapes[name]:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            _fill(graph, name, array, shapes[name])
    return [tensor.name for tensor in graph.initializer[count:]]


def _array(port: onnx.ValueInfoProto, value: Any) -> np.ndarray:
    """`value` in the input's dtype, if nothing but a float's last digits is lost."""
    problem = f"can't fix {port.name!r}"
    declared = port.type.tensor_type
    if declared.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise UsageError(f"{problem}: it is not a tensor of numbers")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    if "float" in dtype.name:
        lost = np.isfinite(given) & ~np.isfinite(array.astype(np.float64))
    else:
        lost = array != given
    if lost.any():
        raise UsageError(f"{problem}: it is {dtype}, which can't hold {given[lost][0]}")
    dims = [d.dim_value if _is_fixed(d) else d.dim_param or "?" for d in _dims(port)]
    fits = len(dims) == array.ndim and all(
        isinstance(dim, str) or dim == size
        for dim, size in zip(dims, array.shape, strict=True)
    )
    if array.ndim and declared.HasField("shape") and not fits:
        raise UsageError(
            f"{problem}: it has the shape {dims}, not {list(array.shape)}; "
            "give lists of that shape, or one number to fill it with"
        )
    return array


def _sizes(
    port: onnx.ValueInfoProto, graph: onnx.GraphProto, fixed: Mapping[str, Any]
) -> list[Size]:
    """A dynamic size is that of the same name in another input, or else 1."""
    absent = {*fixed, *names.stored(graph)}
    axes = {
        dim.dim_param: (other.name, axis)
        for other in reversed(graph.input)
        for axis, dim in enumerate(_dims(other))
        if other.name not in absent and not NO_NAME.fullmatch(text(dim.dim_param))
    }
    return [
        dim.dim_value if _is_fixed(dim) else axes.get(dim.dim_param, 1)
        for dim in _dims(port)
    ]


def _fill(
    graph: onnx.GraphProto, name: str, number: np.ndarray, sizes: list[Size]
) -> None:
    """Defines `name` as a tensor that is `number` all over."""
    if all(size == 1 for size in sizes):
        array = number.reshape([1] * len(sizes))
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return
    taken = {each for inner in names.nested(graph) for each in names.defined(inner)}
    nodes = []

    def store(array: np.ndarray) -> str:
        label = names.fresh(f"{name}_value", taken)
        graph.initializer.append(onnx.numpy_helper.from_array(array, label))
        return label

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        label = names.fresh(f"{name}_{op.lower()}", taken)
        nodes.append(make_node(op, inputs, [label], **attributes))
        return label

    parts = [
        store(np.array([size], np.int64))
        if isinstance(size, int)
        else add("Gather", add("Shape", size[0]), store(np.array([size[1]], np.int64)))
        for size in sizes
    ]
    shape = add("Concat", *parts, axis=0)
    nodes.append(make_node("Expand", [store(number), shape], [name]))
    for node in reversed(nodes):
        graph.node.insert(0, node)


def _dims(port: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(port.type.tensor_type.shape.dim)


def _is_fixed(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0
