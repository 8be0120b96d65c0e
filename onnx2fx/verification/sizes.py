"""Guesses values for a model's dynamic dimensions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from onnx2fx.graph.types import NO_NAME
from onnx2fx.reader.model import Port

Dims = list[int | str]  # a fixed size, or the name of a dynamic one

# The roles that names give away. The first match wins.
_ROLES = {
    "total": r"total|past.*\+|\+.*past",
    "past": r"past|cache",
    "channels": r"chan",
    "batch": r"batch",
    "length": r"seq|len|token|frame|samples",
}
_STEPS = {"length": 1, "side": 32}
_SOUND = 8000  # samples; fewer may make a single frame


@dataclass(frozen=True)
class Guess:
    """A size for each role that a dimension can have."""

    batch: int
    length: int
    side: int  # of an image
    past: int  # the tokens already in a cache
    varied: bool = False  # sizes of one role differ, so that a mix-up shows


def guesses() -> Iterator[Guess]:
    """Small sizes first, which are quick, then those that common models insist on."""
    yield from (Guess(batch, 12, 64, 3, varied=True) for batch in (2, 1))
    pairs = [(12, 64), (32, 224), (64, 256), (77, 320), (128, 384), (512, 448)]
    pairs += [(576, 512), (3000, 518), (16000, 640)]
    for length, side in pairs:
        yield from (Guess(batch, length, side, 3) for batch in (2, 1))
        if length == 12:
            yield from (Guess(1, 12, side, 0), Guess(2, 1, side, 3), Guess(1, 1, 1, 0))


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


def resolve(
    ports: list[Port], known: Mapping[str, int], guess: Guess
) -> dict[str, int]:
    """A size for every dynamic dimension; one name has one size."""
    roles = {
        dim: _role(port, axis)
        for port in reversed(ports)
        for axis, dim in reversed(list(enumerate(declared_dims(port))))
        if isinstance(dim, str)
    }
    by_role = {"channels": 3, **vars(guess)}
    by_role |= {roles[name]: known[name] for name in known if roles[name] != "side"}
    by_role.setdefault("total", by_role["past"] + by_role["length"])
    sizes = {name: by_role[role] for name, role in roles.items()}
    if guess.varied:
        for role, step in _STEPS.items():
            for index, name in enumerate(sorted(n for n in roles if roles[n] == role)):
                sizes[name] += index * step
        sizes |= {name: _SOUND for name in sizes if "samples" in name.lower()}
    return sizes | dict(known)


def _role(port: Port, axis: int) -> str:
    dims = declared_dims(port)
    if (name := str(dims[axis])) != f"{port.name}.{axis}":
        for role, pattern in _ROLES.items():
            if re.search(pattern, name, re.I):
                return role
    dynamic = [index for index, dim in enumerate(dims) if isinstance(dim, str)]
    is_state = len(dims) == 3 and dynamic == [1] and dims[0] != 1  # [layers, batch, n]
    if axis == 0 or is_state:
        return "batch"
    if len(dims) < 4:
        return "length"
    return "channels" if axis == 1 and len(dynamic) == len(dims) else "side"
