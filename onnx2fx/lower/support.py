"""Finds every unsupported operator at once, before any work is done."""

from collections import defaultdict
from dataclasses import dataclass

import onnx

from onnx2fx.errors import UnsupportedError
from onnx2fx.lower import standard
from onnx2fx.ops import registry
from onnx2fx.reader.model import Model, Node

_NO_STRINGS = "PyTorch has no string tensors"
_NO_MAPS = "it reads a map, and the module takes only tensors"
_NO_TREES = "a decision tree has no layer in PyTorch, and no gradient to train with"
_NO_SVMS = "a support vector machine has no layer in PyTorch"
_TASKS = ("Classifier", "Regressor")
# What has no place in a torch module, by (domain, op) or by domain.
REFUSALS: dict[tuple[str, str] | str, str] = {
    ("", "RegexFullMatch"): _NO_STRINGS,
    ("", "StringConcat"): _NO_STRINGS,
    ("", "StringNormalizer"): _NO_STRINGS,
    ("", "StringSplit"): _NO_STRINGS,
    ("", "ImageDecoder"): "decode the image before calling the module",
    ("", "ATen"): "it calls into one old release of PyTorch; export with a newer one",
    ("ai.onnx.ml", "CategoryMapper"): _NO_STRINGS,
    **{("ai.onnx.ml", op): _NO_MAPS for op in ("CastMap", "DictVectorizer")},
    **{("ai.onnx.ml", f"TreeEnsemble{kind}"): _NO_TREES for kind in ("", *_TASKS)},
    **{("ai.onnx.ml", f"SVM{kind}"): _NO_SVMS for kind in _TASKS},
    "ai.onnx.preview.training": "train the module with autograd and torch.optim",
}


@dataclass(frozen=True)
class Unsupported:
    domain: str
    op: str
    opset: int
    count: int
    example: str  # one node's name
    reason: str | None = None  # why it is out of scope

    def __str__(self) -> str:
        nodes = "1 node," if self.count == 1 else f"{self.count} nodes, such as"
        where = f"domain {self.domain or 'ai.onnx'!r}, opset {self.opset}"
        text = f"{repr(self.op)[1:-1]} ({where}): {nodes} {self.example!r}"
        return f"{text}. Out of scope: {self.reason}" if self.reason else text


def unsupported_ops(model: Model) -> list[Unsupported]:
    groups: defaultdict[tuple[str, str, int], list[Node]] = defaultdict(list)
    for node in model.graph.all_nodes():
        lowering = registry.find(node)
        if lowering and lowering.custom:
            continue
        if _handles_text(node, model) or not (lowering or standard.has_body(node)):
            groups[node.domain, node.op, node.opset].append(node)
    return [
        Unsupported(*key, len(nodes), nodes[0].label, _reason(nodes[0], model))
        for key, nodes in sorted(groups.items())
    ]


def _reason(node: Node, model: Model) -> str | None:
    if reason := REFUSALS.get((node.domain, node.op)) or REFUSALS.get(node.domain):
        return reason
    if not _handles_text(node, model):
        return None
    if node.op == "LinearClassifier":
        scores = "".join(node.outputs[1:2])
        return (
            f"its labels are text, and {_NO_STRINGS}; "
            f"keep only the scores, with --cut {scores!r}"
        )
    return _NO_STRINGS


def _handles_text(node: Node, model: Model) -> bool:
    """Whether an operator that also works on numbers takes or gives text here."""
    if node.domain != "ai.onnx.ml" or node.op == "ZipMap":
        return False
    if not any(
        isinstance(value, tuple) and value and isinstance(value[0], str)
        for value in node.attributes.values()
    ):
        return False
    if node.op != "LinearClassifier":
        return True
    graphs = list(model.graph.walk())
    read = {port.name for graph in graphs for port in graph.outputs}
    read.update(name for each in model.graph.all_nodes() for name in each.reads)
    return not read.isdisjoint(node.outputs[:1])


def check_support(model: Model) -> list[str]:
    """Raise for unsupported operators; return warnings about ones that are too new."""
    if missing := unsupported_ops(model):
        listing = "".join(f"\n  {entry}" for entry in missing)
        raise UnsupportedError(f"the model uses unsupported operators:{listing}")
    opset, newest = model.opsets.get("", 0), registry.NEWEST_OPSET
    if onnx.defs.onnx_opset_version() < opset <= newest:
        return [
            f"opset {opset} is newer than onnx {onnx.__version__} knows, so nodes are "
            "held to older definitions; upgrade onnx, or check with `onnx2fx verify`"
        ]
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
