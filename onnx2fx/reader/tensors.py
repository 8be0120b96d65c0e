"""A TensorProto becomes a `Stored`. Sizes are checked at once; data is read later."""

import math
from functools import partial

import numpy as np
import onnx
import torch

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.reader import limits
from onnx2fx.reader.dtypes import NARROW, bit_width, narrow_type, torch_dtype
from onnx2fx.reader.extent import Extent
from onnx2fx.reader.external import DataFiles
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.stored import Stored


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """A copy as a tensor. Knows onnx's extra dtypes, and widens the narrow ones."""
    elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    dtype = torch_dtype(elem_type)
    if elem_type in NARROW:
        # Straight to the wider type: a detour through float32 is four times as large.
        wide = {torch.int8: np.int8, torch.uint8: np.uint8}.get(dtype, np.float32)
        return torch.from_numpy(array.astype(wide, order="C"))
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    data = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.from_numpy(data).view(dtype).reshape(array.shape)


def dense(proto: onnx.TensorProto, name: str, files: DataFiles) -> Stored:
    try:
        dtype = torch_dtype(proto.data_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"tensor {name!r}: {error}") from error
    shape = _shape(tuple(proto.dims), name)
    narrow = narrow_type(proto.data_type)
    length = byte_count(proto)
    if not files.holds(proto):
        _check_inline(proto, name, length)
        read = partial(_decode, proto, name)
        return Stored(name, Source(dtype, shape, name, read, home=proto), narrow)
    extent = files.locate(proto, name, length)
    if extent.length != length:
        raise _misfit(proto, name, f"{extent.length} bytes, not {length}")
    read = partial(_read_extent, extent, proto.data_type, shape, name)
    source = Source(dtype, shape, name, read, None if narrow else extent, proto)
    return Stored(name, source, narrow)


def byte_count(proto: onnx.TensorProto) -> int:
    return -(-math.prod(proto.dims) * bit_width(proto.data_type) // 8)


def sparse(proto: onnx.SparseTensorProto, name: str, files: DataFiles) -> Stored:
    values = dense(proto.values, name, files)
    indices = dense(proto.indices, name, files)
    shape = _shape(tuple(proto.dims), name)
    bounds = shape if len(indices.shape) == 2 else (math.prod(shape),)
    layouts = (values.numel,), (values.numel, len(shape))
    if (
        indices.shape not in layouts
        or indices.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8)
        or ((where := indices.read().long()) < 0).any()
        or (where >= torch.tensor(bounds, device="cpu")).any()
    ):
        raise InvalidModelError(
            f"the indices of sparse tensor {name!r} don't fit its values or its shape "
            f"{list(shape)}; export the model again"
        )

    def read() -> torch.Tensor:
        where = indices.read().long()
        if where.ndim == 2:
            strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            where = (where * where.new_tensor(strides)).sum(dim=1)
        # As bytes, because torch can't index every dtype.
        width = values.dtype.itemsize
        data = where.new_zeros((math.prod(shape), width), dtype=torch.uint8)
        if values.numel:
            data[where] = values.read().reshape(-1).view(torch.uint8).view(-1, width)
        return data.view(values.dtype).reshape(shape)

    source = Source(values.dtype, shape, name, read, home=proto.values)
    return Stored(name, source, values.narrow)


def _shape(dims: tuple[int, ...], name: str) -> tuple[int, ...]:
    if len(dims) > limits.MAX_RANK:
        raise limits.past_limit(f"tensor {name!r} has over {limits.MAX_RANK} axes")
    if min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 2**56:
        raise InvalidModelError(
            f"tensor {name!r} has the impossible shape {list(dims)}; "
            "export the model again"
        )
    return dims


def _check_inline(proto: onnx.TensorProto, name: str, length: int) -> None:
    if proto.HasField("segment"):
        raise UnsupportedError(f"tensor {name!r} is split into segments; save it whole")
    if proto.HasField("raw_data"):
        if (size := len(proto.raw_data)) != length:
            raise _misfit(proto, name, f"{size} bytes, not {length}")
        return
    count = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type)))
    needed = math.prod(proto.dims) * (1 + torch_dtype(proto.data_type).is_complex)
    packed = bit_width(proto.data_type) in (2, 4)
    if count != (needed := length if packed else needed):
        raise _misfit(proto, name, f"{count} values, not {needed}")


def _misfit(proto: onnx.TensorProto, name: str, has: str) -> InvalidModelError:
    return InvalidModelError(
        f"the data of tensor {name!r} doesn't fit its shape {list(proto.dims)} "
        f"({has}); the file is damaged, so download or export it again"
    )


def _decode(proto: onnx.TensorProto, name: str) -> torch.Tensor:
    if proto.data_location == onnx.TensorProto.EXTERNAL:
        # onnx would look for the file, and change the caller's proto.
        proto = onnx.TensorProto(
            data_type=proto.data_type, dims=proto.dims, raw_data=proto.raw_data
        )
    try:
        return from_numpy(onnx.numpy_helper.to_array(proto))
    except (ValueError, OverflowError) as error:
        raise _misfit(proto, name, str(error)) from error


def _read_extent(
    extent: Extent, elem_type: int, shape: tuple[int, ...], name: str
) -> torch.Tensor:
    data = extent.read()
    if elem_type in NARROW or extent.length == 0:
        raw = data.numpy().tobytes()
        proto = onnx.TensorProto(data_type=elem_type, dims=shape, raw_data=raw)
        return _decode(proto, name)
    return data.view(torch_dtype(elem_type)).reshape(shape)
