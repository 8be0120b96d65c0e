"""Random models whose blocks nearly repeat, under names that may be nonsense."""

import random

import numpy as np
import onnx
from onnx import helper

NAMES = ["a", "b", "layer.0", "layer.1", "layer.3", "0", "1", "a_1", "forward", "keys"]
NAMINGS = ["calls", "metadata", "weights", "slashes", "none"]


class RandomModel:
    """Every value is float[N, L, width], so any two can be combined."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.naming = self.random.choice(NAMINGS)
        self.chaos = self.random.choice([0, 0, 0.05, 0.3])
        self.width = 4
        self.nodes, self.initializers, self.weights = [], {}, {}
        self.values = ["x"]

    def build(self):
        self.side = self.node("Tanh", ["y"], [])
        templates = [self.template(depth=2) for _ in range(self.random.randint(1, 2))]
        x, outputs = "x", []
        again = self.random.random() < 0.25  # one block, called repeatedly
        for index in range(self.random.randint(2, 6)):
            scope = [f"layers.{0 if again else index}"]
            x = self.block(
                self.random.choice(templates), x, scope, self.random.choice([3, 6])
            )
            if self.random.random() < 0.2:
                outputs.append(x)
        if self.random.random() < 0.3:
            outputs.append(self.random.choice(self.values[1:]))
        inputs = [
            helper.make_tensor_value_info(n, 1, ["N", "L", self.width]) for n in "xy"
        ]
        results = [
            onnx.ValueInfoProto(name=name) for name in dict.fromkeys([x, *outputs])
        ]
        graph = helper.make_graph(
            self.nodes, "g", inputs, results, self.initializers.values()
        )
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10
        )

    def feeds(self, *shape):
        return {
            n: self.numbers.standard_normal((*shape, self.width), np.float32)
            for n in "xy"
        }

    def template(self, depth):
        kinds = [
            "mlp",
            "norm",
            "scale",
            "softmax",
            "leaky",
            "mask",
            "residual",
            "fold",
            "if",
            "table",
        ]
        kinds += ["block"] * 3 * bool(depth)
        steps = self.random.choices(kinds, k=self.random.randint(1, 5))
        listed = self.random.random() < 0.3
        return [
            (
                str(i) if listed else f"{kind}{i}",
                self.template(depth - 1) if kind == "block" else kind,
            )
            for i, kind in enumerate(steps)
        ]

    def block(self, template, x, scope, hidden):
        start = x
        for name, kind in template:
            inner = [*scope, f"{scope[-1]}.{name}" if name.isdigit() else name]
            if isinstance(kind, list):
                x = self.block(kind, x, inner, hidden)
            elif kind == "residual":
                other = self.random.choice(self.values) if self.is_odd() else start
                x = self.node("Add", [x, other], scope)
            else:
                x = getattr(self, f"{kind}_step")(x, inner, hidden)
            self.values.append(x)
        return x

    def mlp_step(self, x, scope, hidden):
        hidden = 2 * self.weights.setdefault((*scope, "hidden"), hidden)
        x = self.linear(x, [*scope, "up"], self.width, hidden)
        pairs = self.constant([0, 0, hidden // 2, 2])
        x = self.node("Softmax", [self.node("Reshape", [x, pairs], scope)], scope)
        x = self.node("Reshape", [x, self.constant([0, 0, hidden])], scope)
        return self.linear(x, [*scope, "down"], hidden, self.width)

    def norm_step(self, x, scope, _):
        weights = [self.weight(scope, slot, self.width) for slot in ("weight", "bias")]
        epsilon = 0.5 if self.is_odd() else 0.1
        return self.node("LayerNormalization", [x, *weights], scope, epsilon=epsilon)

    def scale_step(self, x, scope, _):
        x = self.node("Mul", [x, self.weight(scope, "gain", self.width)], scope)
        return self.node(
            "Add", [x, self.constant(np.float32(2 if self.is_odd() else 0.5))], scope
        )

    def table_step(self, x, scope, _):
        table = self.numbers.standard_normal((2, 1, 1, self.width), np.float32)
        x = self.node("Mul", [x, self.constant(table)], scope)
        return self.node("ReduceMax", [x, self.constant([0])], scope, keepdims=0)

    def softmax_step(self, x, scope, _):
        return self.node("Softmax", [x], scope, axis=1 if self.is_odd() else 2)

    def leaky_step(self, x, scope, _):
        return self.node("LeakyRelu", [x], scope, alpha=0.3 if self.is_odd() else 0.1)

    def mask_step(self, x, scope, _):
        return self.node("Mul", [x, self.node("Abs", [self.side], scope)], scope)

    def fold_step(self, x, scope, _):
        """Sizes that come from some other tensor, after a change of length."""
        longer = self.node(
            "Concat", [x, self.random.choice(self.values)], scope, axis=1
        )
        sizes = self.node("Shape", [self.random.choice(self.values)], scope)
        rows = self.node("Reshape", [longer, self.constant([-1, 2, self.width])], scope)
        mean = self.node("ReduceMean", [rows, self.constant([1])], scope)
        return self.node("Reshape", [mean, sizes], scope)

    def if_step(self, x, scope, _):
        total = self.node("ReduceSum", ["y"], scope, keepdims=0)
        positive = self.node("Greater", [total, self.constant(np.float32(0))], scope)
        branches, outer = {}, self.nodes
        for name in ("then_branch", "else_branch"):
            self.nodes = []
            result = self.linear(x, [*scope, name], self.width, self.width)
            branches[name] = helper.make_graph(
                self.nodes, name, [], [onnx.ValueInfoProto(name=result)]
            )
        self.nodes = outer
        return self.node("If", [positive], scope, **branches)

    def linear(self, x, scope, inputs, outputs):
        x = self.node(
            "MatMul", [x, self.weight(scope, "weight", inputs, outputs)], scope
        )
        return self.node("Add", [x, self.weight(scope, "bias", outputs)], scope)

    def is_odd(self):
        return self.random.random() < 0.1

    def weight(self, scope, slot, *shape):
        """The module's own, or now and then one that another module has."""
        key = (*scope, slot, shape)
        others = [name for other, name in self.weights.items() if other[-1] == shape]
        if others and self.random.random() < self.chaos:
            return self.random.choice(others)
        if key not in self.weights:
            name = ".".join([*self.path(scope), slot])
            if self.naming in ("none", "slashes") or name in self.initializers:
                name = str(len(self.initializers))
            array = self.numbers.standard_normal(shape, np.float32) * 0.7
            self.initializers[name] = onnx.numpy_helper.from_array(array, name)
            self.weights[key] = name
        return self.weights[key]

    def constant(self, value):
        tensor = onnx.numpy_helper.from_array(np.asarray(value))
        return self.node("Constant", [], [], value=tensor)

    def path(self, scope):
        """An item's level repeats its container's name; the path has it once."""
        pairs = zip(["?", *scope], scope, strict=False)
        return [part.removeprefix(f"{before}.") for before, part in pairs]

    def node(self, op, inputs, scope, **attributes):
        if self.random.random() < self.chaos:
            kept = scope[: self.random.randint(0, len(scope))]
            scope = kept + self.random.choices(NAMES, k=self.random.randint(0, 2))
        output = f"v{self.random.getrandbits(48)}"
        node = helper.make_node(op, inputs, [output], **attributes)
        if self.naming in ("calls", "slashes"):
            node.name = "/".join(
                ["" if self.naming == "calls" else "net", *scope, output]
            )
        if self.naming == "metadata" and not self.is_odd():
            path = self.path(scope)
            levels = [".".join(path[:end]) for end in range(len(path) + 1)]
            node.metadata_props.add(
                key="pkg.torch.onnx.name_scopes", value=str([*levels, op])
            )
        self.nodes.append(node)
        return output
