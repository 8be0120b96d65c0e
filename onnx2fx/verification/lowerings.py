"""Finds the nodes that onnx2fx itself got wrong, whatever is in the file.

The FX graph knows which call ends each ONNX node, where a watcher of the file can't
tell `cos(x) * 2` from a right `cos(x)` and a wrong next step.
"""

from typing import Any

import torch
from torch import fx

from onnx2fx.codegen.graph_module import graph_module
from onnx2fx.graph.notes import notes
from onnx2fx.graph.program import Program
from onnx2fx.output.importing import train_layers
from onnx2fx.structure import design
from onnx2fx.verification.oracle import Feeds, to_torch
from onnx2fx.verification.steering import Matcher


def wrongly_lowered(program: Program, feeds: Feeds, matcher: Matcher) -> list[str]:
    """The values that come out wrong from onnxruntime's own, in order."""
    layout = design(program, flat=True)
    module = graph_module(layout)
    train_layers(module, layout.training)
    checker = _Checker(module, matcher)
    try:
        with torch.no_grad():
            ports = [*program.model.graph.inputs, *program.optional]
            checker.run(*(to_torch(feeds.get(port.name)) for port in ports))
    except Exception:
        source = notes(checker.current).origin if checker.current else None
        checker.wrong += source.outputs[:1] if source else []
    return checker.wrong


class _Checker(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, matcher: Matcher) -> None:
        super().__init__(module)
        self.matcher = matcher
        self.wrong: list[str] = []
        self.current: fx.Node | None = None

    def run_node(self, n: fx.Node) -> Any:
        self.current = n
        value = super().run_node(n)
        for name in notes(n).values:
            if name in self.matcher.values:
                if not self.matcher.agrees(value, name):
                    self.wrong.append(name)
                value = self.matcher.values[name].clone()
        return value
