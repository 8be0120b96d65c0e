"""How a tensor is made of the file's: a tree that can be read, and inverted.

Build one with the methods of `Stored`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import onnx
import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.reader.extent import Extent

MAX_DEPTH = 64  # reading recurses, so a longer chain stays in the graph
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True, eq=False)
class Patch:
    """Values for a tensor, which count only where the mask is true."""

    values: torch.Tensor
    mask: torch.Tensor
    added: torch.Tensor | None = (
        None  # to a source's items, masked or not; see `Addend`
    )

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Patch:
        return Patch(change(self.values), change(self.mask))

    def over(self, other: torch.Tensor) -> torch.Tensor:
        """These values, and elsewhere those of `other`."""
        bits = torch.where(self.mask, _bits(self.values), _bits(other))
        result = bits.view(other.dtype)
        if self.added is None:
            return result
        return result.where(self.added == 0, result + self.added)

    def agrees_with(self, other: torch.Tensor) -> bool:
        return not (self.mask & (_bits(self.values) != _bits(other))).any()


Patches = Iterator[tuple["Source", Patch]]
# From a result, `Opaque.free` and the old operands: new ones, or None to keep one.
Inverse = Callable[..., Sequence[torch.Tensor | None]]


@dataclass(frozen=True)
class Recipe(ABC):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @abstractmethod
    def read(self) -> torch.Tensor: ...

    @abstractmethod
    def undo(self, patch: Patch) -> Patches:
        """What `patch` asks of each source, once for each way that leads there."""

    def invert(self, value: torch.Tensor) -> dict[Source, Patch]:
        """What the file's tensors must hold for this recipe to give `value`."""
        if (value.dtype, value.shape) != (self.dtype, self.shape):
            raise ValueError(f"{self} gives {self.dtype} {list(self.shape)}")
        everywhere = torch.tensor(True, device="cpu").expand(self.shape)
        return merged(self.undo(Patch(value.detach().cpu(), everywhere)))


@dataclass(frozen=True)
class Source(Recipe):
    """An initializer, or an attribute such as a Constant node's value."""

    name: str
    decode: Callable[[], torch.Tensor]  # also tells namesakes in two bodies apart
    extent: Extent | None = None  # set where these bytes are exactly the tensor
    # The message that holds it, for `update` to write into.
    home: onnx.TensorProto | onnx.AttributeProto | None = field(
        default=None, compare=False, repr=False
    )

    def read(self) -> torch.Tensor:
        return self.decode()

    def undo(self, patch: Patch) -> Patches:
        yield self, patch

    def __str__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True)
class Permute(Recipe):
    of: Recipe
    order: tuple[int, ...]

    def read(self) -> torch.Tensor:
        return self.of.read().permute(self.order)

    def undo(self, patch: Patch) -> Patches:
        back = [self.order.index(axis) for axis in range(len(self.order))]
        return self.of.undo(patch.map(lambda tensor: tensor.permute(back)))

    def __str__(self) -> str:
        return f"{self.of}.permute{self.order}"


@dataclass(frozen=True)
class Reshape(Recipe):
    of: Recipe

    def read(self) -> torch.Tensor:
        return self.of.read().reshape(self.shape)

    def undo(self, patch: Patch) -> Patches:
        return self.of.undo(patch.map(lambda tensor: tensor.reshape(self.of.shape)))

    def __str__(self) -> str:
        return f"{self.of}.reshape({', '.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Cast(Recipe):
    """Its inverse rounds, where the file's type is the narrower."""

    of: Recipe

    def read(self) -> torch.Tensor:
        return self.of.read().to(self.dtype)

    def undo(self, patch: Patch) -> Patches:
        # An item that hasn't changed keeps the bits that the cast drops.
        before = self.of.read()
        same = _bits(before.to(self.dtype)) == _bits(patch.values)
        values = Patch(before, same).over(patch.values.to(before.dtype))
        return self.of.undo(Patch(values, patch.mask))

    def __str__(self) -> str:
        return f"{self.of}.to({str(self.dtype).removeprefix('torch.')})"


@dataclass(frozen=True)
class Slice(Recipe):
    """Some positions along an axis, in any order."""

    of: Recipe
    axis: int
    positions: Sequence[int]  # a range or a tuple, with none below zero

    def read(self) -> torch.Tensor:
        return _bits(self.of.read())[self._key].view(self.dtype)

    def undo(self, patch: Patch) -> Patches:
        whole = patch.map(lambda tensor: tensor.new_zeros(self.of.shape))
        values, mask, key = _bits(patch.values), patch.mask, self._key
        if not isinstance(self.positions, range):
            # A position may be taken twice, so only the items that count are written.
            places = list(mask.nonzero(as_tuple=True))
            places[self.axis] = self._index[places[self.axis]]
            values, mask, key = values[mask], mask[mask], tuple(places)
        _bits(whole.values)[key], whole.mask[key] = values, mask
        if not patch.agrees_with(_bits(whole.values)[self._key]):
            raise _differing(self.of)
        return self.of.undo(whole)

    @property
    def _index(self) -> torch.Tensor:
        return torch.tensor(self.positions, dtype=torch.int64, device="cpu")

    @property
    def _key(self) -> tuple[slice | torch.Tensor, ...]:
        taken, before = self.positions, [slice(None)] * self.axis
        if isinstance(taken, range) and taken.step > 0:  # a view, which costs nothing
            return *before, slice(taken.start, taken.stop, taken.step)
        return *before, self._index

    def __str__(self) -> str:
        last = self._key[-1]
        taken = f"{len(self.positions)} positions"
        if isinstance(last, slice):
            taken = f"{last.start}:{last.stop}:{last.step}".removesuffix(":1")
        return f"{self.of}[{':, ' * self.axis}{taken}]"


@dataclass(frozen=True)
class Concat(Recipe):
    parts: tuple[Recipe, ...]
    axis: int

    def read(self) -> torch.Tensor:
        return torch.cat([part.read() for part in self.parts], self.axis)

    def undo(self, patch: Patch) -> Patches:
        sizes = [part.shape[self.axis] for part in self.parts]
        values = patch.values.split_with_sizes(sizes, self.axis)
        masks = patch.mask.split_with_sizes(sizes, self.axis)
        for part, piece in zip(self.parts, map(Patch, values, masks), strict=True):
            yield from part.undo(piece)

    def __str__(self) -> str:
        return f"cat([{', '.join(map(str, self.parts))}], {self.axis})"


@dataclass(frozen=True)
class Addend(Recipe):
    """A term that a layer adds to a bias, where the file has only that bias.

    It is filled with one number. What training makes of it goes back into the bias.
    """

    to: Recipe
    fill: float

    def read(self) -> torch.Tensor:
        return torch.full(self.shape, self.fill, dtype=self.dtype, device="cpu")

    def undo(self, patch: Patch) -> Patches:
        for source, change in self.to.undo(Patch(patch.values - self.fill, patch.mask)):
            added, nowhere = change.values.where(change.mask, 0), change.mask & False
            yield source, Patch(added, nowhere, added)

    def __str__(self) -> str:
        return f"{self.fill} beside {self.to}"


@dataclass(frozen=True)
class Opaque(Recipe):
    """Arithmetic, which can be undone only if it has an `inverse`."""

    what: str  # completes "it is ...", such as "dequantised"
    function: Callable[..., torch.Tensor] = field(repr=False)
    operands: tuple[Recipe, ...] = ()
    inverse: Inverse | None = field(default=None, repr=False)
    free: int = 1  # how many of the operands, from the first on, it may change
    # The first operand has the result's shape, and others one item or one per index
    # of this axis. If `packed`, each has instead an equal share for each row.
    axis: int | None = None
    packed: bool = False

    def read(self) -> torch.Tensor:
        return self.function(*(operand.read() for operand in self.operands))

    def undo(self, patch: Patch) -> Patches:
        if not self.inverse:
            raise UnsupportedError(f"it is {self}, which can't be undone")
        operands = [operand.read() for operand in self.operands]
        values = patch.values
        if not patch.mask.all():
            values = patch.over(self.function(*operands))
        results = self.inverse(values, self.free, *operands)
        for operand, result in zip(self.operands, results, strict=False):
            if result is not None:
                yield from operand.invert(result.reshape(operand.shape)).items()

    def __str__(self) -> str:
        operands = ", ".join(map(str, self.operands))
        return f"{self.what} from {operands}" if operands else self.what


def ingredients(recipe: Recipe) -> tuple[Recipe, ...]:
    match recipe:
        case Permute() | Reshape() | Cast() | Slice():
            return (recipe.of,)
        case Concat():
            return recipe.parts
        case Addend():
            return (recipe.to,)
    return recipe.operands if isinstance(recipe, Opaque) else ()


def steps(recipe: Recipe) -> Iterator[Recipe]:
    """It, and all that it is made of."""
    yield recipe
    for each in ingredients(recipe):
        yield from steps(each)


def rebuilt(recipe: Recipe, change: Callable[[Recipe], Recipe]) -> Recipe:
    """With `change` applied to each step, from the sources up."""
    parts = tuple(rebuilt(each, change) for each in ingredients(recipe))
    match recipe:
        case Permute() | Reshape() | Cast() | Slice():
            recipe = replace(recipe, of=parts[0])
        case Concat():
            recipe = replace(recipe, parts=parts)
        case Addend():
            recipe = replace(recipe, to=parts[0])
        case Opaque():
            recipe = replace(recipe, operands=parts)
    return change(recipe)


def merged(patches: Iterable[tuple[Source, Patch]]) -> dict[Source, Patch]:
    """One patch for each source. Those that overlap must agree."""
    result: dict[Source, Patch] = {}
    for source, patch in patches:
        if earlier := result.get(source):
            values = Patch(patch.values, patch.mask).over(earlier.values)
            if not earlier.agrees_with(values):
                raise _differing(source)
            terms = [each.added for each in (earlier, patch) if each.added is not None]
            added = torch.stack(terms).sum(0) if terms else None
            patch = Patch(values, patch.mask | earlier.mask, added)
        result[source] = patch
    return result


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers: NaN then equals itself, and torch can't index every dtype."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def _differing(recipe: Recipe) -> UnsupportedError:
    return UnsupportedError(f"items of {recipe} are used twice, with different values")
