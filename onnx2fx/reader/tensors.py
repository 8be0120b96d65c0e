"""A TensorProto becomes a `Stored`."""

import math
from functools import partial

import numpy as np
import onnx
import torch

from onnx2fx.errors import InvalidModelError
from onnx2fx.reader.dtypes import NARROW, bit_width, narrow_type, torch_dtype
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.stored import Extent, Stored


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy as a tensor. Knows onnx's extra dtypes, and widens the narrow ones."""
    elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    dtype = torch_dtype(elem_type)
    if elem_type in NARROW:
        return torch.from_numpy(array.astype(np.float32)).to(dtype)
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    data = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.from_numpy(data).view(dtype).reshape(array.shape)


def dense(proto: onnx.TensorProto, name: str, files: DataFiles) -> Stored:
    dtype, shape = torch_dtype(proto.data_type), tuple(proto.dims)
    if any(size < 0 for size in shape):
        raise InvalidModelError(f"tensor {name!r} has the negative shape {shape}")
    narrow = narrow_type(proto.data_type)
    if not files.holds(proto):
        return Stored(name, dtype, shape, partial(_decode, proto, name), narrow)
    length = -(-math.prod(shape) * bit_width(proto.data_type) // 8)
    extent = files.locate(proto, name, length)
    read = partial(_read_extent, extent, proto.data_type, shape, name)
    return Stored(name, dtype, shape, read, narrow, None if narrow else extent)


def sparse(proto: onnx.SparseTensorProto, name: str, files: DataFiles) -> Stored:
    values, indices = (
        dense(proto.values, name, files),
        dense(proto.indices, name, files),
    )
    shape = tuple(proto.dims)

    def read() -> torch.Tensor:
        tensor = torch.zeros(shape, dtype=values.dtype, device="cpu")
        where = indices.read()
        if where.ndim == 1:
            tensor.view(-1)[where] = values.read()
        else:
            tensor[tuple(where.T)] = values.read()
        return tensor

    return Stored(name, values.dtype, shape, read, values.narrow)


def _decode(proto: onnx.TensorProto, name: str) -> torch.Tensor:
    try:
        return from_numpy(onnx.numpy_helper.to_array(proto))
    except ValueError as error:
        raise InvalidModelError(
            f"the data of tensor {name!r} doesn't fit its shape {list(proto.dims)}"
        ) from error


def _read_extent(
    extent: Extent, elem_type: int, shape: tuple[int, ...], name: str
) -> torch.Tensor:
    data = extent.read()
    if elem_type in NARROW or extent.length == 0:
        raw = data.numpy().tobytes()
        proto = onnx.TensorProto(data_type=elem_type, dims=shape, raw_data=raw)
        return _decode(proto, name)
    return data.view(torch_dtype(elem_type)).reshape(shape)
