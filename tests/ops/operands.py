"""Strategies for arrays, and for the many ways in which an operand can reach a node."""

import numpy as np
import onnx
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tests.support import check, run_onnxruntime, single

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def shapes(min_rank=0, max_rank=3, min_size=1, max_size=4):
    sizes = st.integers(min_size, max_size)
    return st.lists(sizes, min_size=min_rank, max_size=max_rank).map(tuple)


@st.composite
def arrays(draw, shape, dtype=np.float32, low=-9, high=9):
    """Small whole numbers, so that ties are common and sums are exact."""
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    return np.asarray(generator.integers(low, high, shape, endpoint=True)).astype(dtype)


def axis_of(rank):
    return st.integers(-rank, rank - 1)


@st.composite
def axes_of(draw, rank, min_size=0):
    """Distinct axes, each counted from either end."""
    order = draw(st.permutations(range(rank)))
    chosen = order[: draw(st.integers(min_size, rank))]
    return [axis - rank * draw(st.booleans()) for axis in chosen]


def ints(*values):
    return np.array(values, dtype=np.int64)


def check_anyhow(
    draw, op, *inputs, opset=18, outputs=1, expected=None, options=None, **attributes
):
    """Check one node, with each operand an input, an initializer or made of sizes."""
    node = {"opset": opset, "outputs": outputs, **attributes}
    if expected is None:
        expected = run_onnxruntime(*single(op, *inputs, **node))
    ways = {}
    for position, value in enumerate(inputs):
        if value is not None:
            small = value.dtype == np.int64 and 0 < value.size <= 6 and opset >= 7
            ways[position] = draw(
                st.sampled_from(["input", "fixed", "sizes"][: 2 + small])
            )
    fixed = [position for position, way in ways.items() if way == "fixed"]
    declared = draw(st.sampled_from(["static", "symbolic", "unranked"]))
    model, feeds = single(op, *inputs, fixed=fixed, shapes=declared, **node)
    for position, way in ways.items():
        if way == "sizes":
            compute_from_sizes(model, feeds, f"x{position}")
    check(model, feeds, expected=[expected], **(options or {}))


def compute_from_sizes(model, feeds, name):
    """Replace an integer input with arithmetic on the sizes of new inputs."""
    graph, array, nodes = model.graph, feeds.pop(name), []
    graph.input.remove(next(value for value in graph.input if value.name == name))

    def add(op, *operands, output=None, **attributes):
        output = output or f"{name}_{len(nodes)}"
        nodes.append(helper.make_node(op, operands, [output], **attributes))
        return output

    def size(count):
        source = f"{name}_source{len(feeds)}"
        feeds[source] = np.zeros(count, np.float32)
        graph.input.append(
            helper.make_tensor_value_info(source, TensorProto.FLOAT, [None])
        )
        return add("Shape", source)

    def constant(*values):
        return add("Constant", value=numpy_helper.from_array(ints(*values)))

    def item(number):
        if abs(number) > 1000:
            return constant(number)
        return size(number) if number > 1 else add("Sub", size(2), size(2 - number))

    joined = add("Concat", *map(item, array.reshape(-1).tolist()), axis=0)
    add("Reshape", joined, constant(*array.shape), output=name)
    rest = [onnx.NodeProto.FromString(n.SerializeToString()) for n in graph.node]
    del graph.node[:]
    graph.node.extend(nodes + rest)
