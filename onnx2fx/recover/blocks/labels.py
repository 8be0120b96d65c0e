"""What flat names, such as `block_3_depthwise`, say of a kernel's block."""

import re
from collections import Counter

from torch import fx

from onnx2fx.ir.layer import Layer
from onnx2fx.ir.notes import notes
from onnx2fx.recover.blocks.parts import Part
from onnx2fx.recover.blocks.steps import kernel_of
from onnx2fx.recover.dataflow import members

# A numbered block, and then the role of a layer in it.
_IN_BLOCK = re.compile(r"(?:^|/)((?:[a-z]+_?\d+[a-z]?_)+)[a-z]{2}", re.I)
_MAX_LENGTH = 200


class Labels:
    def __init__(self, steps: list[fx.Node]) -> None:
        self.blocks = {node: _block(node) for node in steps if kernel_of(node)}
        self.sizes = Counter(self.blocks.values())

    def block_of(self, part: Part) -> str | None:
        return next((self.blocks[n] for n in part.steps if n in self.blocks), None)

    def is_whole(self, block: str, parts: list[Part]) -> bool:
        """Whether these are all of the block's kernels, several, and no others."""
        found = [self.blocks[n] for p in parts for n in p.steps if n in self.blocks]
        return len(found) > 1 and found == [block] * self.sizes[block]


def _block(node: fx.Node) -> str | None:
    """An exporter renames either a node or its weight, but seldom both."""
    origin = notes(node).origin
    names = [origin.name] if origin else []
    for member in members(node):
        tensors = member.tensors.values() if isinstance(member, Layer) else [member]
        names += [data.name for data in tensors]
    found = (match for name in names for match in _IN_BLOCK.findall(name[:_MAX_LENGTH]))
    return next(found, None)
