"""Made-up models of any length, to see how conversion time grows."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

_WIDTH = 8
_UNARY = ["Relu", "Tanh", "Sigmoid", "Softplus", "Erf", "Sin", "Abs", "Softmax"]
_BINARY = ["Add", "Mul", "Sub", "Max"]


class _Graph:
    def __init__(self) -> None:
        self.nodes, self.weights, self.inputs = [], [], []
        self.random = np.random.default_rng(0)

    def add(self, op: str, *inputs: str, scope: str | None = None, **attributes) -> str:
        output = f"v{len(self.nodes)}"
        name = scope and f"/{scope}/{op}"
        self.nodes.append(helper.make_node(op, inputs, [output], name, **attributes))
        return output

    def input(self, *shape: int | str) -> str:
        name = f"x{len(self.inputs)}"
        shape = shape or ("batch", _WIDTH)
        self.inputs.append(helper.make_tensor_value_info(name, 1, shape))
        return name

    def index(self, value: int | list[int]) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.int64(value)))

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        values = self.random.standard_normal(shape, dtype=np.float32)
        self.weights.append(numpy_helper.from_array(values, name))
        return name

    def linear(self, x: str, scope: str | None = None) -> str:
        x = self.add("MatMul", x, self.weight(_WIDTH, _WIDTH), scope=scope)
        return self.add("Add", x, self.weight(_WIDTH), scope=scope)

    def model(self, *outputs: str) -> onnx.ModelProto:
        ports = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "chain", self.inputs, ports, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def repeated(nodes: int, named: bool) -> onnx.ModelProto:
    """A chain of equal, gated residual blocks. Their names give a module tree."""
    graph = _Graph()
    x = graph.input()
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
    graph, choose = _Graph(), random.Random(0)
    values = [graph.input()] * 2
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


def unrolled_rnn(steps: int) -> onnx.ModelProto:
    """One cell, written out for each step. Every state lives until the end."""
    graph, states = _Graph(), []
    x, h = graph.input("batch", steps, _WIDTH), graph.input()
    w, r = graph.weight(_WIDTH, _WIDTH), graph.weight(_WIDTH, _WIDTH)
    for step in range(steps):
        item = graph.add("Gather", x, graph.index(step), axis=1)
        h = graph.add("Add", graph.add("MatMul", item, w), graph.add("MatMul", h, r))
        h = graph.add("Tanh", h)
        states.append(graph.add("Unsqueeze", h, graph.index([1])))
    return graph.model(graph.add("Concat", *states, axis=1))


def decoder(layers: int) -> onnx.ModelProto:
    """Attention layers, each of which takes and returns its keys and values."""
    graph, present = _Graph(), []
    x = graph.input("batch", "tokens", _WIDTH)
    for index in range(layers):
        scope = f"layers.{index}"
        add = partial(graph.add, scope=scope)
        q, k, v = (graph.linear(x, f"{scope}/{name}_proj") for name in "qkv")
        k = add("Concat", graph.input("batch", "past", _WIDTH), k, axis=1)
        v = add("Concat", graph.input("batch", "past", _WIDTH), v, axis=1)
        scores = add("MatMul", q, add("Transpose", k, perm=[0, 2, 1]))
        h = add("MatMul", add("Softmax", scores), v)
        x = add("Add", x, graph.linear(h, f"{scope}/o_proj"))
        present += k, v
    return graph.model(x, *present)


def wide_concat(branches: int) -> onnx.ModelProto:
    graph = _Graph()
    x = graph.input()
    parts = [graph.add("Relu", graph.linear(x)) for _ in range(branches)]
    return graph.model(graph.add("Concat", *parts, axis=1))


def many_ports(count: int) -> onnx.ModelProto:
    """As many outputs as inputs."""
    graph = _Graph()
    outputs = [graph.add("Tanh", graph.linear(graph.input())) for _ in range(count)]
    return graph.model(*outputs)


def experts(count: int) -> onnx.ModelProto:
    """All experts run first, and a router's weights then sum their results."""
    graph = _Graph()
    x = graph.input()
    shares = graph.add("Softmax", graph.add("MatMul", x, graph.weight(_WIDTH, count)))
    results = []
    for scope in (f"experts.{index}" for index in range(count)):
        h = graph.add("Relu", graph.linear(x, f"{scope}/up"), scope=scope)
        results.append(graph.linear(h, f"{scope}/down"))
    for index, result in enumerate(results):
        share = graph.add("Gather", shares, graph.index([index]), axis=1)
        x = graph.add("Add", x, graph.add("Mul", result, share))
    return graph.model(x)


def dense_block(layers: int) -> onnx.ModelProto:
    """Each layer reads all earlier ones, so the file itself grows quadratically."""
    graph = _Graph()
    features = [graph.input()]
    for index in range(layers):
        add = partial(graph.add, scope=f"layers.{index}")
        weight = graph.weight(_WIDTH * len(features), _WIDTH)
        h = add("MatMul", add("Concat", *features, axis=1), weight)
        features.append(add("Relu", h))
    return graph.model(graph.add("Concat", *features, axis=1))


class Kind(NamedTuple):
    make: Callable[[int], onnx.ModelProto]
    size: int  # the smaller of the two that are timed
    unit: str
    limit: int | None  # of the time at ten times the size, as a multiple


KINDS = {
    "repeats, named": Kind(partial(repeated, named=True), 2_000, "nodes", 12),
    "repeats, nameless": Kind(partial(repeated, named=False), 2_000, "nodes", 12),
    "no repeats": Kind(irregular, 2_000, "nodes", 12),
    "unrolled RNN": Kind(unrolled_rnn, 40, "steps", 15),
    "decoder with a cache": Kind(decoder, 32, "layers", 15),
    "wide Concat": Kind(wide_concat, 100, "branches", 15),
    "many inputs and outputs": Kind(many_ports, 100, "of each", 15),
    "many experts": Kind(experts, 32, "experts", 15),
    "dense block": Kind(dense_block, 15, "layers", None),
}
