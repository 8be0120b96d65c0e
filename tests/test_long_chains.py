"""No stage recurses on the length of a chain."""

import inspect
import sys

import pytest

from benchmarks import synthetic
from tests.support import code_of, parse, randn

LENGTH = 200  # more than the frames that a conversion is given
FRAMES = 150


def chain(first, *links, last="y = Add(x, {0})"):
    """`first` makes v0, and the links take turns to make each value from the last."""
    nodes = [
        f"v{n + 1} = {links[n % len(links)].format(f'v{n}')}" for n in range(LENGTH)
    ]
    body = "\n".join([first, *nodes, last.format(f"v{LENGTH}")])
    return parse(f"g (float[N, 6] x) => (y) {{ {body} }}", w=randn(6, 6), b=randn(6))


def sizes(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


CHAINS = {
    "methods": lambda: chain("v0 = Abs(x)", "Sin({0})", "Tanh({0})"),
    "sums": lambda: chain("v0 = Abs(x)", "Add({0}, x)"),
    "joins": lambda: chain(
        "v0 = Abs(x)", "Concat<axis = 0>({0}, x)", last="y = Abs({0})"
    ),
    "constants": lambda: chain(
        "v0 = Constant<value_floats = [1.0]>()", "Sin({0})", "Cos({0})"
    ),
    "sizes": lambda: chain(
        f"{sizes('two', 2)} {sizes('five', 5)} v0 = Shape<end = 1>(x)",
        "Add({0}, five)",
        "Div({0}, two)",
        last="y = ConstantOfShape({0})",
    ),
    "views of a weight": lambda: chain(
        f"{sizes('wide', 4, 9)} {sizes('square', 6, 6)} v0 = Identity(w)",
        "Transpose({0})",
        "Reshape({0}, wide)",
        "Transpose({0})",
        "Reshape({0}, square)",
        last="y = MatMul(x, {0})",
    ),
    "irregular": lambda: synthetic.irregular(2 * LENGTH),
    "unrolled RNN": lambda: synthetic.unrolled_rnn(LENGTH),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_converts_with_few_frames(name):
    model, usual = CHAINS[name](), sys.getrecursionlimit()
    code_of(synthetic.irregular(4))  # imports take many frames
    sys.setrecursionlimit(len(inspect.stack(0)) + FRAMES)
    try:
        code = code_of(model)
    finally:
        sys.setrecursionlimit(usual)
    compile(code, name, "exec")
