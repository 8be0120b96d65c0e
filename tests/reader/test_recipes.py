"""A weight's recipe can be read, and inverted to give the file's tensors."""

import math
import random

import numpy as np
import pytest
import torch

from onnx2fx import pipeline
from onnx2fx.errors import UnsupportedError
from onnx2fx.ir.show import show
from onnx2fx.options import Options
from onnx2fx.output.chunks import as_bytes
from onnx2fx.reader import read
from onnx2fx.reader.recipes import Source
from onnx2fx.reader.stored import Stored, concatenated
from tests.support import check, parse, randn
from tests.updating.trip import Trip


def source(tensor, name="w"):
    return Stored(name, Source(tensor.dtype, tuple(tensor.shape), name, tensor.clone))


def bits(tensor):
    return as_bytes(tensor).tolist()


def noise(rng, shape, dtype):
    """Any bits at all, so NaNs too."""
    data = bytearray(rng.randbytes(math.prod(shape) * dtype.itemsize))
    return torch.frombuffer(data, dtype=dtype).reshape(shape)


def random_recipe(rng, contents, shape, dtype, depth):
    """A tensor of this shape, and its values as NumPy's indexing would give them."""
    axis = rng.randrange(len(shape))
    step = (
        rng.choice(["permute", "reshape", "slice", "pick", "concat"]) if depth else ""
    )

    def operand(shape):
        return random_recipe(rng, contents, tuple(shape), dtype, depth - 1)

    def resized(size):
        return *shape[:axis], size, *shape[axis + 1 :]

    if step == "permute":
        order = rng.sample(range(len(shape)), len(shape))
        data, values = operand(shape[order.index(a)] for a in range(len(shape)))
        return data.permuted(order), values.transpose(order)
    if step == "reshape":
        data, values = operand([math.prod(shape[:axis]), *shape[axis:][::-1]])
        return data.reshaped(shape), values.reshape(shape)
    if step in ("slice", "pick"):
        data, values = operand(resized(2 * shape[axis]))
        key = slice(None, None, rng.choice([2, -2]))
        if step == "pick":
            key = rng.sample(range(-2 * shape[axis], 0), shape[axis])
        return data.sliced(axis, key), values[(slice(None),) * axis + (key,)]
    if step == "concat" and shape[axis] > 1:
        parts, values = zip(
            operand(resized(1)), operand(resized(shape[axis] - 1)), strict=True
        )
        return concatenated(parts, axis), np.concatenate(values, axis)
    tensor, name = noise(rng, shape, dtype), f"w{len(contents)}"
    contents[name] = tensor
    data = Stored(name, Source(dtype, shape, name, lambda: contents[name]))
    return data, tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy()


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.uint16]
)
def test_reading_and_inverting_undo_each_other(dtype):
    for seed in range(60):
        rng, contents = random.Random(seed), {}
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        data, expected = random_recipe(rng, contents, shape, dtype, 4)
        assert data.read().shape == data.shape == shape
        assert bits(data.read()) == list(expected.tobytes())
        patches = data.recipe.invert(data.read())
        assert sum(patch.mask.sum() for patch in patches.values()) == data.numel
        for leaf, patch in patches.items():
            assert bits(patch.over(leaf.read())) == bits(contents[leaf.name])
        value = noise(rng, shape, dtype)
        for leaf, patch in data.recipe.invert(value).items():
            contents[leaf.name] = patch.over(leaf.read())
        assert bits(data.read()) == bits(value)


def test_a_cast_keeps_the_bits_of_items_that_did_not_change():
    tensor = torch.tensor([0.1, 0.2, torch.nan, -0.0])
    data = source(tensor).cast(torch.float16)
    value = data.read()
    value[1] = 3
    [patch] = data.recipe.invert(value).values()
    assert bits(patch.values) == bits(torch.tensor([0.1, 3, torch.nan, -0.0]))


@pytest.mark.parametrize(
    "twice", [lambda w: concatenated([w, w]), lambda w: w.sliced(0, [0, 1, 0, 1])]
)
def test_items_that_are_used_twice_must_agree(twice):
    data = twice(source(torch.zeros(2)))
    [patch] = data.recipe.invert(torch.tensor([1.0, 2, 1, 2])).values()
    assert patch.values.tolist() == [1, 2]
    [patch] = data.sliced(0, slice(1)).recipe.invert(torch.tensor([5.0])).values()
    assert patch.over(torch.ones(2)).tolist() == [5, 1]
    with pytest.raises(UnsupportedError, match="'w' are used twice"):
        data.recipe.invert(torch.tensor([1.0, 2, 1, 3]))


def test_a_value_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"\[3, 2\]"):
        source(torch.zeros(2, 3)).transposed.recipe.invert(torch.zeros(2, 3))


def test_the_same_rearrangement_is_the_same_tensor():
    w = source(torch.zeros(2, 3))
    copy = Stored("copy", w.recipe, copy_of=w)

    def change(data):
        return concatenated([data.transposed, data.reshaped([3, 2])]).sliced(0, [1])

    assert change(w) is change(w) is change(copy).copy_of
    assert change(copy) is not change(w)


def recurrent(op, gates, nodes="", **weights):
    extra = ", linear_before_reset = 1" * (op == "GRU")
    text = f"""g (float[5, 2, 4] x) => (y) {{ {nodes}
        y = {op}<hidden_size = 3, direction = "bidirectional"{extra}>(x, w, r, b) }}"""
    weights = weights or {"w": randn(2, 3 * gates, 4)}
    r, b = randn(2, 3 * gates, 3, seed=1), randn(2, 6 * gates, seed=2)
    return parse(text, r=r, b=b, **weights)


def dense(nodes, **weights):
    return parse(f"g (float[5, 2, 4] x) => (y) {{ {nodes} }}", **weights)


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


MODELS = {
    "linear": lambda: dense(
        "t = MatMul(x, w) y = Add(t, b)", w=randn(4, 3), b=randn(1, 3)
    ),
    "gemm": lambda: dense(
        "t = Flatten(x) y = Gemm(t, w, b)", w=randn(8, 3), b=randn(1, 3)
    ),
    "conv_transpose": lambda: dense(
        "y = ConvTranspose(x, w, b)", w=randn(2, 3, 2), b=randn(3)
    ),
    "permuted_kernel": lambda: dense(
        "k = Transpose<perm = [1, 2, 0]>(w) y = Conv(x, k)", w=randn(2, 3, 2)
    ),
    "float16": lambda: dense(
        "k = Cast<to = 1>(w) y = MatMul(x, k)", w=randn(4, 3).astype(np.float16)
    ),
    "lstm": lambda: recurrent("LSTM", 4),
    "gru": lambda: recurrent("GRU", 3),
    "merged": lambda: recurrent(
        "RNN",
        1,
        "w = Concat<axis = 0>(u, v)",
        u=randn(1, 3, 4),
        v=randn(1, 3, 4, seed=3),
    ),
    "split": lambda: recurrent(
        "LSTM",
        4,
        "p, q = Split<axis = -1, num_outputs = 2>(u) t = Concat<axis = 0>(q, p)"
        "w = Transpose<perm = [0, 2, 1]>(t)",
        u=randn(1, 4, 24),
    ),
    "sliced": lambda: recurrent(
        "GRU",
        3,
        f"{ints('start', 1)} {ints('end', 99)} {ints('axis', -1)} {ints('by', 2)}"
        "w = Slice(u, start, end, axis, by)",
        u=randn(2, 9, 8),
    ),
    "gathered": lambda: recurrent(
        "RNN", 1, f"{ints('at', 2, 0, 1)} w = Gather<axis = 1>(u, at)", u=randn(2, 3, 4)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_changed_weights_go_back_into_the_file(name, tmp_path):
    model, feeds = MODELS[name](), {"x": randn(5, 2, 4, seed=9)}
    module = check(model, feeds)
    assert len(list(module.children())) == 1  # a torch layer, with its own layout
    Trip(model, tmp_path).check(feeds, atol=1e-2 if name == "float16" else 1e-4)


def test_arithmetic_says_why_it_has_no_inverse():
    data = source(torch.ones(2)).computed(
        "doubled", lambda x: 2 * x, [2], torch.float32
    )
    with pytest.raises(UnsupportedError, match="doubled from '"):
        data.recipe.invert(data.read())


def test_a_constant_node_is_a_source_with_its_output_s_name():
    model = dense("w = Constant<value = float[4, 1] {1, 2, 3, 4}>() y = MatMul(x, w)")
    program = pipeline.to_program(read(model), Options())
    assert "<'w'.permute(1, 0)>" in show(program)
