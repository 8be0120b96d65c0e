"""A whole model in the intermediate form."""

from dataclasses import dataclass, field

from torch import fx

from onnx2fx.reader.model import Model


@dataclass
class Program:
    model: Model
    graph: fx.Graph  # its placeholders and results are the model's, in order
    warnings: list[str] = field(default_factory=list)
