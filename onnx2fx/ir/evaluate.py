"""Computes nodes that depend on constants alone."""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.nodes import DEVICE, stored


def evaluate(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    """The value of `node` on the CPU. `known` remembers values between calls."""
    pending = [node]
    while pending:
        current = pending.pop()
        if current in known:
            continue
        if missing := [n for n in current.all_input_nodes if n not in known]:
            pending += [current, *missing]
        else:
            known[current] = _run(current, known)
    return known[node]


def _run(node: fx.Node, known: dict[fx.Node, Any]) -> Any:
    if data := stored(node):
        return data.read()

    def resolve(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return known[value]
        return torch.device("cpu") if value is DEVICE else value

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    if not callable(node.target):
        raise ValueError(f"a {node.op} node is not constant")
    return node.target(*args, **kwargs)
