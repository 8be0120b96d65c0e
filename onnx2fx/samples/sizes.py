"""Guesses values for a model's dynamic dimensions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

from onnx2fx.reader.model import Port
from onnx2fx.samples.ports import declared_dims

# The roles that names give away. The first match wins.
_ROLES = {
    "total": r"total|past.*\+|\+.*past",
    "past": r"past|cache(?!_dim)",
    "channels": r"chan",
    "batch": r"batch",
    "length": r"seq|len|token|frame|samples",
}
_STEPS = {"length": 1, "side": 32}
_LENGTH = 12
_SOUND = 8000  # samples, at that length; fewer may make a single frame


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
    yield from (Guess(batch, _LENGTH, 64, 3, varied=True) for batch in (2, 1))
    pairs = [(12, 64), (32, 224), (64, 256), (77, 320), (128, 384), (512, 448)]
    pairs += [(576, 512), (3000, 518), (16000, 640)]
    for length, side in pairs:
        yield from (Guess(batch, length, side, 3) for batch in (2, 1))
        if length == 12:
            yield from (Guess(1, 12, side, 0), Guess(2, 1, side, 3), Guess(1, 1, 1, 0))


def unlike(guess: Guess) -> Iterator[Guess]:
    """Other sizes for a model that accepts `guess`, the most different first.

    Odd ones show a wrong padding or rounding that even ones hide.
    """
    length, side = guess.length, guess.side
    steps = [(5, 13), (5, 32), (length, side), (-1, 0), (0, 0)]
    for (longer, wider), batch in product(steps, (guess.batch + 1, guess.batch)):
        past = guess.past and guess.past + 2 * bool(longer)
        yield Guess(batch, length + longer, side + wider, past, guess.varied)


def resolve(
    ports: list[Port], known: Mapping[str, int], guess: Guess, shrink: int = 1
) -> dict[str, int]:
    """A size for every dynamic dimension; one name has one size.

    The sides of images are divided by `shrink`, and odd ones stay odd.
    """
    roles = _roles(ports)
    by_role = {"channels": 3, **vars(guess)}
    by_role |= {roles[name]: known[name] for name in known if roles[name] != "side"}
    if "total" in by_role and "past" not in map(roles.get, known):
        by_role["past"] = max(by_role["total"] - by_role["length"], 0)
    by_role.setdefault("total", by_role["past"] + by_role["length"])
    sizes = {name: by_role[role] for name, role in roles.items()}
    if guess.varied:
        for role, step in _STEPS.items():
            for index, name in enumerate(sorted(n for n in roles if roles[n] == role)):
                sizes[name] += index * step
        sound = _SOUND * guess.length // _LENGTH
        sizes |= {name: sound for name in sizes if "samples" in name.lower()}
    sides = {name: size for name, size in sizes.items() if roles[name] == "side"}
    sizes |= {name: size // shrink | size % 2 for name, size in sides.items()}
    return sizes | dict(known)


def next_token(ports: list[Port], sizes: Mapping[str, int]) -> dict[str, int]:
    """The sizes of the call that follows one with `sizes`, and has a single token."""
    roles = _roles(ports)
    tokens = [n for n in roles if roles[n] == "length" and "encoder" not in n]
    count = min((sizes[name] for name in tokens), default=1)
    added = {"past": count, "total": 1}
    grown = {name: size + added.get(roles[name], 0) for name, size in sizes.items()}
    return grown | dict.fromkeys(tokens, 1)


def cached_tokens(ports: list[Port], sizes: Mapping[str, int]) -> int | None:
    """None if the model has no cache of a dynamic size."""
    past = [sizes[name] for name, role in _roles(ports).items() if role == "past"]
    return min(past, default=None)


def batches(ports: list[Port]) -> list[str]:
    return [name for name, role in _roles(ports).items() if role == "batch"]


def _roles(ports: list[Port]) -> dict[str, str]:
    return {
        dim: _role(port, axis)
        for port in reversed(ports)
        for axis, dim in reversed(list(enumerate(declared_dims(port))))
        if isinstance(dim, str)
    }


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
