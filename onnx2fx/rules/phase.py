"""Keeps the phase of an empty frequency bin finite.

ONNX has no atan2, so exporters write a phase as `atan(imag / real)`. Where a signal is
constant, onnxruntime's transform leaves rounding noise in the other bins, and so some
phase. PyTorch's leaves exact zeros, and 0 / 0 would spread NaN through the model.
"""

from typing import Any

from torch import fx

from onnx2fx.graph.nodes import op_name
from onnx2fx.graph.values import Tensor
from onnx2fx.rules.engine import Editor, before

_LAYOUT = {"getitem", "unbind", "select", "split", "chunk", "transpose", "permute"}
_LAYOUT |= {"reshape", "view", "squeeze", "unsqueeze", "index_select", "to", "float"}


def guard_phases(graph: fx.Graph) -> None:
    with Editor(graph).activate():
        for node in [node for node in graph.nodes if _is_phase(node)]:
            users = list(node.users)
            with before(node.next, owner=node):
                guarded = Tensor(node).nan_to_num().like(Tensor(node)).node
            guarded.meta["values"] = node.meta.pop("values", ())
            for user in users:
                user.replace_input_with(node, guarded)


def _is_phase(node: fx.Node) -> bool:
    ratio: Any = node.args[0] if op_name(node) == "atan" else None
    if op_name(ratio) != "truediv":
        return False
    imag, real = map(_before_views, ratio.args)
    return imag is real and op_name(real) == "view_as_real"


def _before_views(value: Any) -> Any:
    while op_name(value) in _LAYOUT:
        value = value.args[0]
    return value
