"""Made-up models of any length, to see how conversion time grows."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WIDTH = 8
_UNARY = ["Relu", "Tanh", "Sigmoid", "Softplus", "Erf", "Sin", "Abs", "Softmax"]
_BINARY = ["Add", "Mul", "Sub", "Max"]


class _Graph:
    def __init__(self) -> None:
        self.nodes, self.weights = [], []
        self.random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, scope: str | None = None) -> str:
        output = f"v{len(self.nodes)}"
        name = scope and f"/{scope}/{op}"
        self.nodes.append(helper.make_node(op, inputs, [output], name))
        return output

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        values = self.random.standard_normal(shape, dtype=np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def linear(self, x: str, scope: str | None = None) -> str:
        x = self.add("MatMul", x, self.weight(_WIDTH, _WIDTH), scope=scope)
        return self.add("Add", x, self.weight(_WIDTH), scope=scope)

    def model(self, output: str) -> onnx.ModelProto:
        ports = [
            [helper.make_tensor_value_info(name, 1, ["batch", _WIDTH])]
            for name in ("x", output)
        ]
        graph = helper.make_graph(self.nodes, "chain", *ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def repeated(nodes: int, named: bool) -> onnx.ModelProto:
    """A chain of equal, gated residual blocks. Their names give a module tree."""
    graph, x = _Graph(), "x"
    for index in range(nodes // 10):
        block, gate, up, down = (
            f"layers.{index}{part}" if named else None
            for part in ("", "/gate", "/up", "/down")
        )
        h = graph.add("Tanh", graph.linear(x, gate), scope=block)
        h = graph.add("Mul", h, graph.linear(x, up), scope=block)
        h = graph.linear(graph.add("Relu", h, scope=block), down)
        x = graph.add("Add", x, h, scope=block)
    return graph.model(x)


def irregular(nodes: int) -> onnx.ModelProto:
    """Nameless random operators, some of which reach back to an earlier value."""
    graph, values, choose = _Graph(), ["x", "x"], random.Random(0)
    while len(graph.nodes) < nodes:
        x, earlier = values[-1], choose.choice(values[-8:-1])
        match choose.randrange(4):
            case 0:
                values.append(graph.linear(x))
            case 1:
                values.append(graph.add(choose.choice(_BINARY), x, earlier))
            case _:
                values.append(graph.add(choose.choice(_UNARY), x))
    return graph.model(values[-1])


KINDS = {
    "repeats, named": lambda nodes: repeated(nodes, named=True),
    "repeats, nameless": lambda nodes: repeated(nodes, named=False),
    "no repeats": irregular,
}
