"""How a value depends on the batch, and the sizes by which that is worked out."""

from dataclasses import dataclass, field
from enum import Enum

from torch import fx

from onnx2fx.errors import UnsupportedError
from onnx2fx.ir import dims
from onnx2fx.ir.dims import Dim, Shape, Sym
from onnx2fx.ir.nodes import info
from onnx2fx.ir.notes import notes


@dataclass(frozen=True)
class Place:
    """Each item has its own part of `axis`, whose size is `outer * batch * inner`."""

    axis: int
    outer: Dim = 1
    # Of indices: item `i` has `i * stride` added, to point at its own part of a tensor.
    stride: Dim = 0
    column: int | None = None  # if given, only this column of the last axis has


class Taint(Enum):
    """A value that has no batch axis, and yet isn't the same for every batch."""

    SIZE = "the size of the batch"
    TRIP = "the number of an item"  # in a loop over the items
    ITEM = "a single item"  # in such a loop


# None is a value that all items share. A tuple describes the parts of one; anything
# else holds for all the parts of a tuple, and all the tensors of a sequence.
State = Place | Taint | tuple["State", ...] | None


class BatchError(UnsupportedError):
    def __init__(self, reason: str, node: fx.Node | None = None) -> None:
        where = f"{origin(node)} " if node else ""
        super().__init__(f"--free-batch can't free this model: {where}{reason}")
        self.node = node


class Unclear(BatchError):
    """Real sizes might settle what the inferred ones leave open."""


def origin(node: fx.Node) -> str:
    return str(notes(node).origin or "an output")


@dataclass
class KnownSizes:
    """What was inferred of each node, unless a run has shown more."""

    batch: Sym
    shapes: dict[fx.Node, Shape] = field(default_factory=dict)
    integers: dict[fx.Node, Dim] = field(default_factory=dict)

    def shape(self, node: fx.Node) -> Shape | None:
        return self.shapes.get(node, info(node).shape)

    def integer(self, node: fx.Node) -> Dim | None:
        return self.integers.get(node, info(node).value)

    def has_batch(self, dim: Dim | None) -> bool:
        terms = dim.terms if isinstance(dim, Sym) else ()
        return any(self.batch.atom in atoms for atoms, _ in terms)

    def batch_axes(self, shape: Shape | None) -> list[int]:
        return [axis for axis, dim in enumerate(shape or ()) if self.has_batch(dim)]

    def per_item(self, dim: Dim | None) -> Dim | None:
        return dims.exact_quotient(dim or 0, self.batch)
