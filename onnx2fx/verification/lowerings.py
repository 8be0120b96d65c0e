"""Finds the nodes that onnx2fx itself got wrong, whatever is in the file.

The FX graph knows which call ends each ONNX node, where a watcher of the file can't
tell `cos(x) * 2` from a right `cos(x)` and a wrong next step.
"""

from typing import Any

import torch
from torch import fx

from onnx2fx.ir.notes import notes
from onnx2fx.ir.program import Program
from onnx2fx.ir.run import runnable
from onnx2fx.verification.oracle import Feeds, to_torch
from onnx2fx.verification.steering import Matcher


class Lowerings:
    def __init__(self, program: Program) -> None:
        self.inputs = [*program.model.graph.inputs, *program.optional]
        self.module = runnable(program)

    def wrong_values(self, feeds: Feeds, matcher: Matcher) -> list[str]:
        """Those that come out wrong from onnxruntime's own, in order."""
        checker = _Checker(self.module, matcher)
        try:
            with torch.no_grad():
                checker.run(*(to_torch(feeds.get(port.name)) for port in self.inputs))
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
