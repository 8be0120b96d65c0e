"""Gives new shapes to the file's tensors, where the trained ones have them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.formulas import sizes_of
from onnx2fx.pipeline import Translation
from onnx2fx.reader.model import Model
from onnx2fx.reader.recipes import Cast, Opaque, Permute, Recipe, Reshape, Source
from onnx2fx.updating.claims import Claim

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Change:
    claims: list[Claim]  # those with new shapes
    sizes: dict[str, int]  # the keywords of `Model` that give them
    pairs: set[tuple[int, int]]  # each size that is known to change: old and new

    def warnings(self, model: Model) -> list[str]:
        keys = ", ".join(repr(entry.key) for entry in model.proto.metadata_props[:20])
        text = f"sizes have changed, but the metadata is kept as it was: {keys}"
        return [text] * bool(keys)


def resize(claims: Sequence[Claim], translation: Translation) -> Change | None:
    found = [c for c in claims if c.trained.shape != c.recipe.shape]
    if not found:
        return None
    told = sizes_of(translation.shapes, {c.key: c.trained.shape for c in claims})
    sizes = {
        name: size for name, size in told.items() if size != translation.sizes[name]
    }
    pairs = {(translation.sizes[name], size) for name, size in sizes.items()}
    for claim in found:
        old, new = claim.recipe.shape, claim.trained.shape
        try:
            if len(old) != len(new):
                raise UnsupportedError("a tensor can't change its rank")
            pairs.update((a, b) for a, b in zip(old, new, strict=True) if a != b)
            claim.recipe, claim.resized = _resized(claim.recipe, new, pairs), True
        except UnsupportedError as error:
            raise claim.refusal(
                f"it has the shape {list(new)}, not {list(old)}, and {error}",
                "keep its size, or export the module with torch.onnx.export",
            ) from error
    return Change(found, sizes, pairs)


def _resized(
    recipe: Recipe, shape: Shape, pairs: Collection[tuple[int, int]]
) -> Recipe:
    match recipe:
        case Source():
            return replace(
                recipe, shape=shape, decode=lambda: _zeros(recipe, shape), extent=None
            )
        case Opaque() if recipe.inverse and (recipe.packed or recipe.axis is not None):
            operands = (_operand(recipe, shape, i) for i in range(len(recipe.operands)))
            return replace(recipe, shape=shape, operands=tuple(operands))
        case Cast():
            inner = shape
        case Permute():
            inner = tuple(shape[recipe.order.index(axis)] for axis in range(len(shape)))
        case Reshape():
            sizes = regrouped(recipe.shape, shape, recipe.of.shape, pairs)
            inner = tuple(sizes.get(axis, n) for axis, n in enumerate(recipe.of.shape))
            if math.prod(inner) != math.prod(shape):
                raise UnsupportedError(f"no such shape fits {recipe.of}")
        case _:
            raise UnsupportedError(f"it is {recipe}")
    return replace(recipe, shape=shape, of=_resized(recipe.of, inner, pairs))


def _operand(recipe: Opaque, shape: Shape, index: int) -> Recipe:
    """The old values are repeated, since they show the scheme of quantisation."""
    source, axis = recipe.operands[index], recipe.axis or 0
    if recipe.packed and shape[1:] != recipe.shape[1:]:
        raise UnsupportedError("only the number of its packed rows can change")
    if not isinstance(source, Source):
        raise UnsupportedError(f"it is {recipe}")
    if not (index or recipe.packed):
        sizes = shape
    elif math.prod(source.shape) == 1:
        return source
    else:
        sizes = source.shape[0] * shape[axis] // recipe.shape[axis], *source.shape[1:]

    def repeated() -> torch.Tensor:
        old, count = source.read().flatten(), math.prod(sizes)
        return old.repeat(-(-count // len(old)))[:count].reshape(sizes)

    return replace(source, shape=sizes, decode=repeated, extent=None)


def _zeros(source: Source, shape: Shape) -> torch.Tensor:
    """numpy's take no memory until they are written to."""
    data = np.zeros(math.prod(shape) * source.dtype.itemsize, np.uint8)
    return torch.from_numpy(data).view(source.dtype).reshape(shape)


def regrouped(
    old: Sequence[Dim],
    new: Sequence[Dim],
    result: Sequence[Dim],
    pairs: Collection[tuple[int, int]],
    literal: Collection[int] = (),
) -> dict[int, int]:
    """`old` was reshaped to `result`. Which sizes of that change, if it is now `new`?

    Where an axis is split, the part that changes is the one that `pairs` explains,
    or else the last one that can. `literal` axes come before those that are inferred.
    """

    def common(a: Sequence[Dim], b: Sequence[Dim]) -> int:
        unlike = (
            index
            for index, (x, y) in enumerate(zip(a, b, strict=False))
            if x != y and (isinstance(x, int) or isinstance(y, int))
        )
        return next(unlike, min(len(a), len(b)))

    front = common(old, result)
    back = common(old[front:][::-1], result[front:][::-1])
    sizes = {axis: n for axis, n in enumerate(result) if isinstance(n, int)}
    steps = {b - a for a, b in pairs}
    absorbed = _absorbed(old, result, front, back)
    for axis, (was, now) in enumerate(zip(old, new, strict=True)):
        if not (isinstance(was, int) and isinstance(now, int)) or was in (now, 0):
            continue
        if axis < front or axis >= len(old) - back:
            sizes[axis if axis < front else axis + len(result) - len(old)] = now
            continue
        # A `-1` among dynamic sizes is unknown here, and follows by itself.
        parts = result[front : len(result) - back]
        given = math.prod(n for n in parts if isinstance(n, int)) or 1
        is_open = not all(isinstance(n, int) for n in parts)
        if axis in absorbed or (is_open and (was / given, now / given) in pairs):
            continue
        options = [
            (n == was, (n, m) in pairs, m - n in steps, at in literal, n > 1, at, m)
            for at, n in sizes.items()
            if n * now % was == 0
            and (front <= at < len(result) - back or front + back == len(result))
            and (m := n * now // was)
        ]
        if options:
            *_, at, size = max(options)
            sizes[at] = size
    return {axis: size for axis, size in sizes.items() if size != result[axis]}


def _absorbed(
    old: Sequence[Dim], result: Sequence[Dim], front: int, back: int
) -> list[int]:
    """Fixed axes that join a dynamic one, as 32 does in `[N, 32, 16]` to `[?, 16]`."""
    had, has = (
        math.prod(n for n in shape if isinstance(n, int)) for shape in (old, result)
    )
    axes = list(range(front, len(old) - back))
    follows_dynamic = front and not isinstance(old[front - 1], int)
    taken: list[int] = []
    for axis in axes if follows_dynamic else reversed(axes):
        size = old[axis]
        if had <= has or not isinstance(size, int) or not size:
            break
        had //= size
        taken.append(axis)
    return taken if had == has else []
