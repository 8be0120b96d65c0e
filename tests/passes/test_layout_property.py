"""Choosing layouts and shortening views never change a result, nor add a permute."""

import random

import numpy as np
import pytest

from onnx2fx import pipeline
from onnx2fx.ir.nodes import all_nodes
from onnx2fx.options import Options
from onnx2fx.passes.simplify.views import axis_order
from onnx2fx.reader import read
from tests.passes.support import build
from tests.support import check


class Drawing:
    """A random graph. A size is a number, or "N" or "T" if it is known only later."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        sizes = ["N", self.random.choice(["T", 4]), self.random.choice([1, 3, 6]), 6]
        self.shapes = {"x": sizes[: self.random.choice([3, 4, 4])]}
        self.lines, self.constants = [], {}
        # Most permutes are one order or its inverse, so that many can cancel.
        self.order = self.shuffled(len(self.shapes["x"]))
        self.turned = set()

    def shuffled(self, rank):
        return self.random.sample(range(rank), rank)

    def constant(self, value, name="const_{}"):
        name = name.format(len(self.constants))
        self.constants[name] = value
        return name

    def weight(self, shape):
        name = self.random.choice(["const_{}", "layer{}_weight"])
        return self.constant(self.numbers.normal(size=shape).astype("f4"), name)

    def add(self, x, op, operands, shape, attributes=""):
        name = f"v{len(self.lines)}"
        attributes = attributes and f"<{attributes}>"
        self.lines.append(f"{name} = {op}{attributes}({', '.join([x, *operands])})")
        self.shapes[name] = list(shape)
        if x in self.turned:
            self.turned.add(name)
        return name

    def axis(self, x, least=0):
        """With `least`, one of a fixed size."""
        sizes = enumerate(self.shapes[x])
        axes = [a for a, n in sizes if not least or (type(n) is int and n >= least)]
        return self.random.choice(axes) if axes else None

    def resized(self, x, axis, change):
        return [change(n) if a == axis else n for a, n in enumerate(self.shapes[x])]

    def permute(self, x):
        shape, order = self.shapes[x], self.order
        if len(shape) != len(order) or self.random.random() < 0.2:
            order = self.shuffled(len(shape))
        elif x in self.turned:
            order = np.argsort(order).tolist()
        y = self.add(x, "Transpose", [], [shape[a] for a in order], f"perm={order}")
        self.turned ^= {y}
        return y

    def unary(self, x):
        return self.add(x, self.random.choice(["Tanh", "Neg"]), [], self.shapes[x])

    def binary(self, x):
        alike = [y for y, shape in self.shapes.items() if shape == self.shapes[x]]
        return self.add(x, "Sub", [self.random.choice(alike)], self.shapes[x])

    def scale(self, x):
        tail = self.shapes[x][self.axis(x) :]
        shape = [self.random.choice([1, n, n]) if type(n) is int else 1 for n in tail]
        return self.add(x, "Mul", [self.weight(shape)], self.shapes[x])

    def along(self, x):
        axis = self.axis(x) - self.random.choice([0, len(self.shapes[x])])
        if self.random.random() < 0.5:
            return self.add(x, "Softmax", [], self.shapes[x], f"axis={axis}")
        return self.add(x, "CumSum", [self.constant(axis)], self.shapes[x])

    def reduce(self, x):
        shape, keep = self.shapes[x], self.random.choice([0, 1])
        axes = self.shuffled(len(shape))[: self.random.randint(1, 2)]
        left = [1 if a in axes else n for a, n in enumerate(shape)]
        left = left if keep else [n for a, n in enumerate(shape) if a not in axes]
        if len(left) < 2:
            return x
        op = self.random.choice(["ReduceMean", "ReduceMax", "ReduceL2"])
        y = self.add(x, op, [self.constant(axes)], left, f"keepdims={keep}")
        return self.add(x, "Add", [y], shape) if keep and axes[0] % 2 else y

    def join(self, x):
        if (axis := self.axis(x, 1)) is None:
            return x
        shape = self.resized(x, axis, lambda n: 2 * n)
        if self.random.random() < 0.3:
            counts = [1 + (a == axis) for a in range(len(shape))]
            return self.add(x, "Tile", [self.constant(counts)], shape)
        return self.add(x, "Concat", [self.unary(x)], shape, f"axis={axis}")

    def split(self, x):
        if (axis := self.axis(x, 2)) is None:
            return x
        sizes = self.constant([1, self.shapes[x][axis] - 1])
        shape = self.resized(x, axis, lambda n: n - 1)
        y = self.add(x, "Split", [sizes], shape, f"axis={axis}")
        self.lines[-1] = f"{y}a, {self.lines[-1]}"
        return self.add(y, "Add", [f"{y}a"], shape)

    def cut(self, x):
        if (axis := self.axis(x, 2)) is None:
            return x
        if len(self.shapes[x]) > 2 and self.random.random() < 0.3:
            shape = [n for a, n in enumerate(self.shapes[x]) if a != axis]
            return self.add(x, "Gather", [self.constant(1)], shape, f"axis={axis}")
        bounds = self.random.choice([(1, 1000, axis, 1), (-1, 0, axis, -1)])
        shape = self.resized(x, axis, lambda n: n - 1)
        return self.add(x, "Slice", [self.constant([n]) for n in bounds], shape)

    def pad(self, x):
        if (axis := self.axis(x, 3)) is None:
            return x
        rank = len(self.shapes[x])
        pads = [{axis: 1, rank + axis: 2}.get(i, 0) for i in range(2 * rank)]
        mode = self.random.choice(["constant", "constant", "reflect", "edge"])
        shape = self.resized(x, axis, lambda n: n + 3)
        return self.add(x, "Pad", [self.constant(pads)], shape, f'mode="{mode}"')

    def enlarge(self, x):
        if (axis := self.axis(x, 1)) is None:
            return x
        scales = [1.0 + (a == axis) for a in range(len(self.shapes[x]))]
        shape = self.resized(x, axis, lambda n: 2 * n)
        return self.add(x, "Resize", ['""', self.constant(scales)], shape)

    def product(self, x):
        if type(size := self.shapes[x][-1]) is not int:
            return x
        return self.add(x, "MatMul", [self.weight((size, size))], self.shapes[x])

    def unit_axis(self, x):
        shape, axis = list(self.shapes[x]), self.axis(x)
        if 1 in shape and len(shape) > 2:
            shape.pop(axis := shape.index(1))
            return self.add(x, "Squeeze", [self.constant([axis])], shape)
        shape.insert(axis, 1)
        return self.add(x, "Unsqueeze", [self.constant([axis])], shape)

    def regroup(self, x):
        if (axis := self.axis(x, 2)) is None:
            return x
        old = self.shapes[x]
        size, rest = old[axis], old[axis + 1 :]
        sources = list(range(len(old)))
        if rest and type(rest[0]) is int and self.random.random() < 0.6:
            shape = [*old[:axis], size * rest[0], *rest[1:]]
            del sources[axis]
        else:
            factor = self.random.choice([n for n in (1, 2, 3) if size % n == 0])
            shape = [*old[:axis], factor, size // factor, *rest]
            sources.insert(axis, axis)
        if not 2 <= len(shape) <= 5:
            return x
        sizes = [
            self.constant([n])
            if type(n) is int
            else self.add(x, "Shape", [], [], f"start={a}, end={a + 1}")
            for n, a in zip(shape, sources, strict=True)
        ]
        if self.random.random() < 0.5:
            sizes[self.random.randrange(len(sizes))] = self.constant([-1])
        target = self.add(sizes[0], "Concat", sizes[1:], [], "axis=0")
        return self.add(x, "Reshape", [target], shape)

    def model(self, steps):
        values = ["x"]
        for _ in range(self.random.randint(5, 12)):
            x = self.random.choice([values[-1]] * 4 * len(values) + values)
            values.append(getattr(self, self.random.choice(steps))(x))
        ends = dict.fromkeys([self.permute(values[-1]), self.random.choice(values)])
        ends.pop("x", None)
        inputs = f"float[{', '.join(map(str, self.shapes['x']))}] x"
        body = "\n".join(self.lines)
        return build(inputs, body, ", ".join(ends), **self.constants)

    def feeds(self, **sizes):
        shape = [sizes.get(n, n) for n in self.shapes["x"]]
        return {"x": self.numbers.normal(size=shape).astype("f4")}


CALLS = "unary binary scale along reduce join split cut pad enlarge product".split()
STEPS = {
    "calls": [*CALLS, *["permute"] * 7, "unit_axis", "regroup"],
    "views": ["permute", "regroup", "regroup", "unit_axis"] * 3 + ["unary"],
}


def count_permutes(model, skip=()):
    program = pipeline.to_program(read(model), Options(), skip=skip)
    return sum(map(bool, map(axis_order, all_nodes(program.graph))))


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize("first", range(0, 40, 20))
def test_results_stay_and_permutes_go(kind, first):
    saved = 0
    for seed in range(first, first + 20):
        drawing = Drawing(seed)
        model = drawing.model(STEPS[kind])
        feeds = drawing.feeds(N=2, T=5), drawing.feeds(N=1, T=3)
        check(model, *feeds, atol=1e-4)
        fewer = count_permutes(model, ["choose_layouts"]) - count_permutes(model)
        assert fewer >= 0, seed
        saved += fewer
    assert saved > 0
