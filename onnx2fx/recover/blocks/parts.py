"""The tree that blocks are found in. Its leaves are the steps of the stream."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from torch import fx

from onnx2fx.ir.nodes import info
from onnx2fx.recover.blocks import steps
from onnx2fx.recover.blocks.steps import Kernel


class Kind(Enum):
    STEP = auto()
    RUN = auto()  # parts that are only kept together
    # The regions between a fork and its join:
    RESIDUAL = auto()
    GATE = auto()
    CONCAT = auto()
    # Stretches of a chain:
    UNIT = auto()  # a kernel, with its padding, norm and activation
    PLAIN = auto()  # units that make a block without a fork
    LAYER = auto()  # residuals that mix positions, and one that mixes features


BLOCKS = (Kind.RESIDUAL, Kind.CONCAT, Kind.PLAIN, Kind.LAYER)


@dataclass(eq=False)
class Part:
    """Steps whose one result is `last`. It is a module once it has a `name`."""

    kind: Kind
    last: fx.Node
    inputs: list[fx.Node]  # the main one first
    parts: list[Part] = field(default_factory=list)  # in running order
    name: str = ""
    listed: bool = False  # it is an item of the list of that name
    sequential: bool = False  # it should be a Sequential, if its steps allow that

    @classmethod
    def of(cls, kind: Kind, parts: list[Part]) -> Part:
        made = {part.last for part in parts}
        inputs = (node for part in parts for node in part.inputs if node not in made)
        return cls(kind, parts[-1].last, list(dict.fromkeys(inputs)), parts)

    def called(self, name: str, listed: bool = False) -> Part:
        self.name, self.listed = name, listed
        return self

    def walk(self) -> Iterator[Part]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @cached_property
    def steps(self) -> list[fx.Node]:
        return [node for part in self.parts for node in part.steps] or [self.last]

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        if self.parts:
            return kernels_in(self.parts)
        kernel = steps.kernel_of(self.last)
        return (kernel,) if kernel else ()

    @cached_property
    def attends(self) -> bool:
        return any(map(steps.attends, self.steps))

    @cached_property
    def height(self) -> int:
        return 1 + max((part.height for part in self.parts), default=0)

    @property
    def is_block(self) -> bool:
        return self.kind in BLOCKS

    @property
    def keeps_shape(self) -> bool:
        return bool(self.inputs) and info(self.inputs[0]).shape == info(self.last).shape

    @property
    def form(self) -> Hashable:
        """What it does, whatever its sizes."""
        return tuple(map(steps.name_of, self.steps))


def kernels_in(parts: Iterable[Part]) -> tuple[Kernel, ...]:
    return tuple(kernel for part in parts for kernel in part.kernels)
