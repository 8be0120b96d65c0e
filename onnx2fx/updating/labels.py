"""Keeps a classifier's labels in step with its scores, where they only count them."""

from typing import Any

import torch

from onnx2fx.errors import UnsupportedError
from onnx2fx.reader.model import Node
from onnx2fx.updating.files import Files
from onnx2fx.updating.readers import Readers

_LISTS = "classlabels_ints", "classlabels_int64s", "classlabels_strings"
_LOOKUPS = "ArrayFeatureExtractor", "Gather"


def relist(node: Node, count: int, files: Files) -> None:
    """The labels in an attribute of LinearClassifier or ZipMap."""
    proto = files.document.node(node)
    for attribute in proto.attribute if proto else ():
        labels = node.attributes.get(attribute.name) if attribute.name in _LISTS else ()
        if labels and len(labels) != count:
            _check(list(labels))
            attribute.ints[:] = node.attributes[attribute.name] = tuple(range(count))


def retable(node: Node, was: int, count: int, readers: Readers, files: Files) -> None:
    """The table that an ArgMax's result is looked up in."""
    for later, slot in readers.of_value[node.outputs[0]]:
        table = readers.source((later, 0)) if slot and later.op in _LOOKUPS else None
        if table and table.shape[:1] == (was,) and (home := files.document.home(table)):
            _check(table.read().tolist())
            files.put(home, torch.arange(count, device="cpu").to(table.dtype))


def _check(labels: list[Any]) -> None:
    if labels != list(range(len(labels))):
        raise UnsupportedError(
            f"the file has a label for each class, from {labels[0]!r} on, "
            "and the new ones are unknown"
        )
