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
    is_region: bool = False  # it begins right after a fork, and ends with the join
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
    def core(self) -> Part:
        """A block's region, without the steps that it took in around that."""
        inner = (part for part in self.parts if part.kind is self.kind)
        return self if self.is_region else next((part.core for part in inner), self)

    @property
    def source(self) -> fx.Node:
        return self.inputs[0] if self.inputs else self.last

    @property
    def is_convolution(self) -> bool:
        return any("conv" in steps.name_of(node).lower() for node in self.steps)

    @property
    def is_strided(self) -> bool:
        return self.changes_resolution and not any(map(steps.upsamples, self.steps))

    @property
    def changes_resolution(self) -> bool:
        """Whether a size differs after the batch and the channels."""
        before, after = ((info(n).shape or ())[2:] for n in (self.source, self.last))
        return before != after and any(map(steps.resamples, self.steps))

    @property
    def is_block(self) -> bool:
        return self.kind in BLOCKS

    @property
    def keeps_shape(self) -> bool:
        before, after = (info(node).shape for node in (self.source, self.last))
        if self.is_block and before and after and len(before) == len(after):
            # Run-time sizes may be equal without a proof.
            sizes = zip(before, after, strict=True)
            differ = any(a != b and type(a) is type(b) is int for a, b in sizes)
            return not differ and not self.changes_resolution
        return bool(self.inputs) and before == after

    @cached_property
    def form(self) -> Hashable:
        """What it does, whatever its sizes."""
        return tuple(map(steps.name_of, self.steps))


def sequence(parts: list[Part], name: str, listed: bool = False) -> Part:
    found = Part.of(Kind.RUN, parts).called(name, listed)
    found.sequential = True
    return found


def kernels_in(parts: Iterable[Part]) -> tuple[Kernel, ...]:
    return tuple(kernel for part in parts for kernel in part.kernels)
