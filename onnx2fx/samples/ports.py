"""What a model declares about its inputs."""

from typing import Any

import numpy as np
import onnx

from onnx2fx.reader.model import Port
from onnx2fx.reader.ports import NO_NAME

Dims = list[int | str]  # a fixed size, or the name of a dynamic one


def tensor_type(port: Port) -> onnx.TypeProto.Tensor:
    """The type of the input, or of the tensors in it."""
    proto = port.type
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, str(kind)).elem_type
    return proto.tensor_type


def declared_dims(port: Port) -> Dims:
    """An unnamed dimension is called `INPUT.AXIS`. An unknown rank is taken as 2."""
    tensor = tensor_type(port)
    if not tensor.HasField("shape"):
        return [f"{port.name}.{axis}" for axis in range(2)]
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else f"{port.name}.{axis}"
        if NO_NAME.fullmatch(dim.dim_param)
        else dim.dim_param
        for axis, dim in enumerate(tensor.shape.dim)
    ]


def numpy_dtype(port: Port) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(tensor_type(port).elem_type)


def is_sequence(port: Port) -> bool:
    inner = port.type.optional_type.elem_type
    return port.type.HasField("sequence_type") or inner.HasField("sequence_type")
