"""A whole model in the intermediate form."""

from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import fx

from onnx2fx.ir.cache import CachePorts
from onnx2fx.ir.dims import Dim
from onnx2fx.ir.layer import Layer
from onnx2fx.ir.module import Module, ModuleClass, New
from onnx2fx.ir.notes import Path
from onnx2fx.ir.requirements import Requirement
from onnx2fx.ir.steps import Step
from onnx2fx.reader.model import Model, Port
from onnx2fx.reader.stored import Stored


class Record(Enum):
    """What the file tells of the modules that its nodes came from."""

    TORCH = auto()  # either exporter's record of the module calls
    FUNCTIONS = auto()
    NAMESPACES = auto()  # slashes in node names, as TensorFlow has them
    WEIGHTS = auto()
    NONE = auto()


@dataclass(frozen=True)
class RestoredNorm:
    """A BatchNorm that `--batch-norm` put back, and what the file has in its place."""

    norm: Layer
    shift: Stored
    scale: Stored | None = None
    convolution: Layer | None = None  # or else its weight holds the scale

    def read(self) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The scale and the shift."""
        return self.scale.read() if self.scale else None, self.shift.read()


@dataclass
class Program:
    model: Model
    root: Module  # it has no members until the graph is outlined
    warnings: list[str] = field(default_factory=list)
    # The inputs with a default. Their placeholders come last, and may hold None.
    optional: list[Port] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # in the order of lowering
    required: list[Requirement] = field(default_factory=list)
    restored: list[RestoredNorm] = field(default_factory=list)
    dtype: torch.dtype | None = None  # the one that `.half()` and its kin replace
    cache: CachePorts | None = None  # the ports that are lists inside the module
    record: Record = Record.NONE
    class_names: dict[Path, str] = field(default_factory=dict)  # as the file has them
    size_names: dict[Dim, str] = field(default_factory=dict)  # by their axes' uses
    sizes: dict[str, int] = field(default_factory=dict)  # `Model`'s keywords
    shapes: dict[Stored, tuple[int, ...]] = field(default_factory=dict)  # with `Named`
    starts: dict[Stored, New] = field(default_factory=dict)  # in a new `Model()`
    tables: list[str] = field(default_factory=list)  # the buffers that it must read
    is_transformer: bool = False
    classes: list[ModuleClass] = field(default_factory=list)  # each after those it uses
    # For each layer and lone tensor, the ONNX values that its uses compute.
    results: dict[Layer | Stored, set[str]] = field(default_factory=dict)

    @property
    def graph(self) -> fx.Graph:
        """The root's `forward`. Its placeholders and results are the model's."""
        assert self.root.forward
        return self.root.forward

    @property
    def tensors(self) -> dict[str, Stored]:
        """The model's state dict."""
        return {".".join(path): data for path, data in self.root.tensors()}

    @property
    def uses(self) -> dict[str, set[str]]:
        """For each key of the state dict, the ONNX values that it goes into."""
        holders = {p: m for p, m in self.root.walk() if not isinstance(m, Module)}
        return {
            ".".join(path): self.results.get(
                holders.get(path) or holders[path[:-1]], set()
            )
            for path, _ in self.root.tensors()
        }

    @property
    def restored_paths(self) -> list[tuple[str, str | None, RestoredNorm]]:
        """Where each restored norm is, and its convolution."""
        paths: dict[object, str] = {m: ".".join(p) for p, m in self.root.walk()}
        return [(paths[r.norm], paths.get(r.convolution), r) for r in self.restored]

    @property
    def training(self) -> list[str]:
        """The layers that the ONNX file has in training mode."""
        members = self.root.walk()
        return [".".join(p) for p, m in members if isinstance(m, Layer) and m.training]
