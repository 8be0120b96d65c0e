"""Tensors that a model stores, as recipes that are read only when needed."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from onnx2fx.reader.extent import Extent
from onnx2fx.reader.recipes import (
    Addend,
    Cast,
    Concat,
    Inverse,
    Opaque,
    Permute,
    Recipe,
    Reshape,
    Slice,
    Source,
)

_DOTTED = re.compile(r"\w+(\.\w+)+")
_MADE_UP = re.compile(
    r"(val|const(ant)?|tensor|scalar)(_\w*)?\d*|_\w*|\w+_\d+|.\d*", re.I
)


@dataclass(eq=False)
class Stored:
    """An initializer, a Constant node's value, or something computed from those.

    The same rearrangement of it is always the same object, so that ties survive.
    """

    name: str
    recipe: Recipe
    narrow: int | None = None  # the ONNX type, where `dtype` is a widened one
    initializer: bool = False
    learned: bool = False
    is_buffer: bool = False  # fixed, yet in the state dict however small it is
    loose: bool = False  # a float that no operator's schema calls a weight
    copy_of: Stored | None = None  # behind an Identity: a tie, or merely equal
    former: str = ""  # the file's name for it, if `name` lacks an exporter's suffix

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str = "") -> Stored:
        """A tensor that the conversion has worked out."""
        shape = tuple(tensor.shape)
        return cls(name, Opaque(tensor.dtype, shape, "computed", lambda: tensor))

    @property
    def dtype(self) -> torch.dtype:
        return self.recipe.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def foldable(self) -> bool:
        """Whether its values may be baked into the code, or into another tensor."""
        return not (self.learned or self.is_buffer)

    @property
    def is_named(self) -> bool:
        """Whether its name still says where it was in the source model."""
        if _DOTTED.fullmatch(self.name):
            return not self.name.replace(".", "").isdigit()
        plain = self.name.isidentifier() and not _MADE_UP.fullmatch(self.name)
        return plain and self.initializer

    @property
    def may_change_layout(self) -> bool:
        """Whether it is a weight that no checkpoint has a shape for."""
        return self.learned and self.dtype.is_floating_point and not self.is_named

    @property
    def root(self) -> Stored:
        """The tensor at the head of a chain of Identity nodes."""
        return self.copy_of or self

    @property
    def extent(self) -> Extent | None:
        """The bytes of a file that are exactly this tensor."""
        recipe = self.recipe.of if isinstance(self.recipe, Reshape) else self.recipe
        return recipe.extent if isinstance(recipe, Source) else None

    def read(self) -> torch.Tensor:
        return self.recipe.read()

    def copy(self) -> torch.Tensor:
        """The tensor in memory of its own, which training may change."""
        tensor = self.read()
        if self.extent:
            return tensor
        return tensor.clone(memory_format=torch.contiguous_format)

    @property
    def transposed(self) -> Stored:
        return self.permuted(range(len(self.shape))[::-1])

    @property
    def flattened(self) -> Stored:
        return self.reshaped([self.numel])

    def permuted(self, order: Sequence[int]) -> Stored:
        order = tuple(axis % len(self.shape) for axis in order)
        if list(order) == sorted(order):
            return self
        shape = tuple(self.shape[axis] for axis in order)
        return self._changed(Permute(self.dtype, shape, self.recipe, order))

    def reshaped(self, shape: Sequence[int]) -> Stored:
        """Every size must be given: there is no -1."""
        assert math.prod(shape) == self.numel and min(shape, default=0) >= 0
        if tuple(shape) == self.shape:
            return self
        of = self.recipe.of if isinstance(self.recipe, Reshape) else self.recipe
        return self._changed(Reshape(self.dtype, tuple(shape), of))

    def cast(self, dtype: torch.dtype) -> Stored:
        if dtype == self.dtype:
            return self
        return self._changed(Cast(dtype, self.shape, self.recipe))

    def sliced(self, axis: int, positions: slice | Sequence[int]) -> Stored:
        """A slice may run backwards, and a list may repeat a position."""
        axis %= len(self.shape)
        every = range(self.shape[axis])
        taken: Sequence[int]
        if isinstance(positions, slice):
            taken = every[positions]
        else:
            taken = tuple(every[position] for position in positions)
        if taken == every:
            return self
        shape = (*self.shape[:axis], len(taken), *self.shape[axis + 1 :])
        return self._changed(Slice(self.dtype, shape, self.recipe, axis, taken))

    def addend(self, fill: float = 0.0) -> Stored:
        """A second bias for a layer that has two, and only ever adds them."""
        return self._changed(Addend(self.dtype, self.shape, self.recipe, fill))

    def computed(
        self,
        what: str,
        function: Callable[..., torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        *others: Stored,
        inverse: Inverse | None = None,
    ) -> Stored:
        """Arithmetic on this and `others`, which runs when the weight is written.

        `what` completes "it is ...", to tell a user why `update` can't undo it.
        """
        operands = tuple(each.recipe for each in (self, *others))
        recipe = Opaque(dtype, tuple(shape), what, function, operands, inverse)
        result = self.with_recipe(recipe)
        result.narrow = None
        return result

    def with_recipe(self, recipe: Recipe) -> Stored:
        """A new tensor with this one's name and role, which is tied to no other."""
        narrow = self.narrow if recipe.dtype == self.dtype else None
        return replace(self, recipe=recipe, narrow=narrow, copy_of=None)

    @cached_property
    def _derived(self) -> dict[Hashable, Stored]:
        return {}

    def _changed(self, recipe: Recipe) -> Stored:
        if recipe not in self._derived:
            result = self._derived[recipe] = self.with_recipe(recipe)
            result.copy_of = self.copy_of and self.copy_of._changed(recipe)
        return self._derived[recipe]


def concatenated(parts: Sequence[Stored], axis: int = 0) -> Stored:
    """Tensors of one dtype, joined. It has the first one's name."""
    first = parts[0]
    axis %= len(first.shape)
    if len(parts) == 1:
        return first
    if (key := (axis, *parts)) not in first._derived:
        size = sum(part.shape[axis] for part in parts)
        shape = (*first.shape[:axis], size, *first.shape[axis + 1 :])
        recipe = Concat(first.dtype, shape, tuple(part.recipe for part in parts), axis)
        result = first._derived[key] = first.with_recipe(recipe)
        result.learned = any(part.learned for part in parts)
        if all(part.copy_of for part in parts):
            result.copy_of = concatenated([part.root for part in parts], axis)
    return first._derived[key]
