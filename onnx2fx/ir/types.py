"""Converts between ONNX's `TypeProto` and `Info`."""

from collections.abc import Callable
from dataclasses import replace

import onnx

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Sym
from onnx2fx.ir.info import Container, Info
from onnx2fx.reader.dtypes import ONNX_TYPES, narrow_type, torch_dtype
from onnx2fx.reader.model import Port
from onnx2fx.reader.ports import NO_NAME


def declared_info(port: Port) -> Info:
    """The type of a graph input. Each of its run-time sizes is a new one."""
    try:
        known = to_info(port.type, _declared_size)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {port.name!r}: {error}") from error
    if known.dtype is None:
        raise InvalidModelError(f"input {port.name!r} has no declared type")
    names = [dim.name for dim in known.shape or () if isinstance(dim, Sym)]
    for dim in known.shape or ():
        # `[N, 3, "size", "size"]` seldom means that the image is square.
        if isinstance(dim, Sym) and dim.atom and names.count(dim.name) > 1:
            dim.atom.name = None
    # The tensors in a sequence often differ in shape, whatever is declared.
    return replace(known, shape=None) if "sequence" in known.containers else known


def to_info(proto: onnx.TypeProto, size_named: Callable[[str], Dim]) -> Info:
    containers: list[Container] = []
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append("sequence" if kind == "sequence_type" else "optional")
        proto = getattr(proto, str(kind)).elem_type
    if kind not in ("tensor_type", None):
        raise UnsupportedError(f"a {kind} has no equal in PyTorch")
    tensor = proto.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else size_named(dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Info(
        torch_dtype(tensor.elem_type) if tensor.elem_type else None,
        shape if tensor.HasField("shape") else None,
        narrow_type(tensor.elem_type),
        tuple(containers),
    )


def to_proto(known: Info, name_of: Callable[[Sym], str]) -> onnx.TypeProto:
    elem_type = known.narrow or (ONNX_TYPES[known.dtype] if known.dtype else 0)
    shape = None
    if known.shape is not None:
        shape = [name_of(dim) if isinstance(dim, Sym) else dim for dim in known.shape]
    proto = onnx.helper.make_tensor_type_proto(elem_type, shape)
    for container in reversed(known.containers):
        proto = getattr(onnx.helper, f"make_{container}_type_proto")(proto)
    return proto


def _declared_size(name: str) -> Dim:
    return dims.fresh(None if NO_NAME.fullmatch(name) else name)
