"""A layer of `torch.nn` or of `runtime`, described without being built."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from onnx2fx.reader.stored import Stored


@dataclass(eq=False)
class Layer:
    """One instance. Nodes that share a `Layer` share its weights."""

    cls: type[nn.Module]
    # Constructor arguments by name, in order. Defaults are left out when printing.
    arguments: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Stored] = field(default_factory=dict)  # its whole state dict
    original_path: tuple[str, ...] = ()  # in the source model, if the file tells it
    training: bool = False  # the ONNX file computes what it does after `train()`

    @property
    def has_weights(self) -> bool:
        """Learned or quantised ones. An activation's scale is no weight."""
        return any(slot.startswith("weight") for slot in self.tensors)
