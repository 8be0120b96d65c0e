"""A record of lowering, for what the FX graph doesn't show: the sizes that it used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnx2fx.reader.model import Node


@dataclass(frozen=True)
class Step:
    """One ONNX node, with the values (or None) that it took and gave."""

    node: Node
    inputs: Sequence[Any]
    outputs: Sequence[Any]
