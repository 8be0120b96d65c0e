"""Finds every unsupported operator at once, before any work is done."""

from collections import defaultdict
from dataclasses import dataclass

import onnx

from onnx2fx.errors import UnsupportedError
from onnx2fx.lower import standard
from onnx2fx.ops import registry
from onnx2fx.reader.model import Model, Node

_NO_STRINGS = "PyTorch has no string tensors"
# What has no place in a torch module, by (domain, op) or by domain.
REFUSALS: dict[tuple[str, str] | str, str] = {
    ("", "RegexFullMatch"): _NO_STRINGS,
    ("", "StringConcat"): _NO_STRINGS,
    ("", "StringNormalizer"): _NO_STRINGS,
    ("", "StringSplit"): _NO_STRINGS,
    ("", "ImageDecoder"): "decode the image before calling the module",
    "ai.onnx.ml": "classical machine learning is not a neural network",
    "ai.onnx.preview.training": "train the module with autograd and torch.optim",
}


@dataclass(frozen=True)
class Unsupported:
    domain: str
    op: str
    opset: int
    count: int
    example: str  # one node's name

    def __str__(self) -> str:
        nodes = "1 node," if self.count == 1 else f"{self.count} nodes, such as"
        where = f"domain {self.domain or 'ai.onnx'!r}, opset {self.opset}"
        text = f"{repr(self.op)[1:-1]} ({where}): {nodes} {self.example!r}"
        reason = REFUSALS.get((self.domain, self.op)) or REFUSALS.get(self.domain)
        return f"{text}. Out of scope: {reason}" if reason else text


def unsupported_ops(model: Model) -> list[Unsupported]:
    groups: defaultdict[tuple[str, str, int], list[Node]] = defaultdict(list)
    for node in model.graph.all_nodes():
        if not registry.find(node) and not standard.has_body(node):
            groups[node.domain, node.op, node.opset].append(node)
    return [
        Unsupported(*key, len(nodes), nodes[0].label)
        for key, nodes in sorted(groups.items())
    ]


def check_support(model: Model) -> list[str]:
    """Raise for unsupported operators; return warnings about ones that are too new."""
    if missing := unsupported_ops(model):
        listing = "".join(f"\n  {entry}" for entry in missing)
        raise UnsupportedError(f"the model uses unsupported operators:{listing}")
    opset, newest = model.opsets.get("", 0), registry.NEWEST_OPSET
    if opset <= newest:
        return []
    advice = f"lowered as in opset {newest}; check the result with `onnx2fx verify`"
    if opset > onnx.defs.onnx_opset_version():
        return [f"opset {opset} is newer than any known, so its operators are {advice}"]
    revised = {
        node.op
        for node in model.graph.all_nodes()
        if not node.domain
        and registry.find(node)
        and (found := standard.schema("", node.op, node.opset))
        and found.since_version > newest
    }
    return [
        f"{op} changed after opset {newest}, but is {advice}" for op in sorted(revised)
    ]
