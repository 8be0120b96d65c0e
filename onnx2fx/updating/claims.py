"""What each trained tensor asks of the file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.output.chunks import as_bytes
from onnx2fx.reader.recipes import Opaque, Recipe, Source, rebuilt, steps
from onnx2fx.updating.tiles import pieces

RESTORE = "give it back its original values, and leave it out of training"


@dataclass(eq=False)
class Claim:
    key: str
    recipe: Recipe  # of the file's tensors
    trained: Recipe
    uses: set[str] = field(default_factory=set)  # the ONNX values that it goes into
    changed: bool = False
    resized: bool = False  # the recipe's sources have new shapes, and no values yet
    moved: float = 0.0  # by training, as a share of the tensor's norm
    written: Recipe | None = None  # the same recipe, of the new file's tensors

    @property
    def sources(self) -> list[Source]:
        found = (each for each in steps(self.recipe) if isinstance(each, Source))
        return list(dict.fromkeys(found))

    @property
    def is_computed(self) -> bool:
        return any(isinstance(each, Opaque) for each in steps(self.recipe))

    @property
    def is_lossy(self) -> bool:
        """Whether the file may be unable to hold its values."""
        given = self.trained.dtype
        dtypes = {each.dtype for each in steps(self.recipe)} - {given}
        return self.is_computed or any(d.itemsize <= given.itemsize for d in dtypes)

    def rounding(self) -> float:
        """How far the new file's tensor is from the trained one, against its norm."""
        squares = Squares()
        if self.written and self.is_lossy:
            for got, wanted in pieces(self.written, self.trained):
                squares.add(got, wanted)
        return squares.share

    def values(self) -> torch.Tensor:
        return self.trained.read().to(self.recipe.dtype)

    def examine(self) -> None:
        """Find whether and how far it has changed, and refuse what no file can hold."""
        dtype, given = self.recipe.dtype, self.trained.dtype
        if dtype != given and not (_is_plain_float(dtype) and _is_plain_float(given)):
            raise self.refusal(
                f"it is {_name(given)}, not {_name(dtype)}", "keep the module's dtypes"
            )
        if self.recipe is self.trained:
            return
        squares = Squares()
        for old, new in pieces(self.recipe, self.trained):
            if not same_bits(old, new := new.to(dtype)):
                self.changed = True
                self.check_finite(old, new)
            squares.add(old, new)
        self.changed |= self.resized
        self.moved = squares.share

    def check_finite(self, old: torch.Tensor, new: torch.Tensor) -> None:
        if _is_plain_float(new.dtype) and (old.isfinite() & ~new.isfinite()).any():
            raise self.refusal(
                f"it has values that are NaN or infinite in {_name(new.dtype)}",
                "use a checkpoint from before training diverged",
            )

    def refusal(self, reason: str, advice: str) -> UnsupportedError:
        return UnsupportedError(
            f"tensor {self.key!r} can't go back into the file: {reason}; {advice}"
        )


@dataclass
class Squares:
    """Sums up a distance, piece by piece."""

    gap: float = 0.0
    size: float = 0.0

    def add(self, got: torch.Tensor, wanted: torch.Tensor) -> None:
        if _is_plain_float(wanted.dtype):
            got, wanted = got.float(), wanted.float()
            self.gap += _squared(got - wanted)
            self.size += _squared(wanted)

    @property
    def share(self) -> float:
        return math.sqrt(self.gap / self.size) if self.size else float(self.gap > 0)


def tag(source: Source) -> str:
    """The same for all readings of one tensor of the file; see `Document`."""
    return source.home.doc_string if source.home else ""


def with_sources(recipe: Recipe, new: Mapping[str, Source]) -> Recipe:
    """`new` has the replacements by their tags."""

    def swap(step: Recipe) -> Recipe:
        return new.get(tag(step), step) if isinstance(step, Source) else step

    return rebuilt(recipe, swap)


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(as_bytes(a), as_bytes(b))


def _squared(x: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(x.nan_to_num(0, 0, 0))) ** 2


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
