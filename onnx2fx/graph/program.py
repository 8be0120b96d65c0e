"""A whole model in the intermediate form."""

from dataclasses import dataclass, field

from torch import fx

from onnx2fx.graph.requirements import Requirement
from onnx2fx.graph.steps import Step
from onnx2fx.reader.model import Model, Port


@dataclass
class Program:
    model: Model
    graph: fx.Graph  # its placeholders and results are the model's, in order
    warnings: list[str] = field(default_factory=list)
    # The inputs with a default. Their placeholders come last, and may hold None.
    optional: list[Port] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # in the order of lowering
    required: list[Requirement] = field(default_factory=list)
