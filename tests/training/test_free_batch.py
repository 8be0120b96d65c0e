"""`--free-batch`: a batch equals onnxruntime's results on its items, or is refused."""

import numpy as np
import pytest

import onnx2fx
from tests.support import check, code_of, parse, randn, run_onnxruntime


def model_of(inputs, body, **constants):
    arrays = {name: np.asarray(value) for name, value in constants.items()}
    return parse(f"g ({inputs}) => (y) {{ {body} }}", **arrays)


def check_freed(model, axis=0, shared=None, **shapes):
    """At sizes that the trial doesn't use."""
    all_feeds, expected = [], []
    for count in (1, 2, 5):
        feeds = {name: randn(count, *shape) for name, shape in shapes.items()}
        items = [{n: x[i : i + 1] for n, x in feeds.items()} for i in range(count)]
        singly = [run_onnxruntime(model, item | (shared or {}))[0] for item in items]
        all_feeds.append(feeds | (shared or {}))
        expected.append([np.concatenate(singly, axis)])
    return check(model, *all_feeds, expected=expected, free_batch=True)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 24),
        (1, -1),
        (-1, 24),
        (0, -1),
        (1, 2, -1),
        (6, 4),
        (-1, 4),
        (24,),
        (1, 0, 6),
    ],
)
def test_reshape(shape):
    model = model_of("float[1, 4, 6] x", "y = Reshape (x, shape)", shape=shape)
    check_freed(model, x=(4, 6))


@pytest.mark.parametrize("declared", ["1, 4, 6", "N, 4, 6", "1, L, 6", "?, ?, 6"])
def test_other_sizes_may_be_dynamic_already(declared):
    model = model_of(f"float[{declared}] x", "y = Reshape (x, to)", to=[1, -1, 2, 3])
    check_freed(model, x=(4, 6))


def test_heads_merged_into_the_batch():
    body = """
        split = Reshape (x, heads)
        turned = Transpose <perm = [0, 2, 1, 3]> (split)
        q = Reshape (turned, merged)
        k = Transpose <perm = [0, 2, 1]> (q)
        scores = MatMul (q, k)
        y = Reshape (scores, apart)"""
    shapes = {"heads": [1, 5, 2, 3], "merged": [2, 5, 3], "apart": [1, 2, 5, 5]}
    check_freed(model_of("float[1, 5, 6] x", body, **shapes), x=(5, 6))


def test_a_batch_behind_the_sequence():
    """As in an export of nn.MultiheadAttention."""
    body = """
        first = Transpose <perm = [1, 0, 2]> (x)
        split = Reshape (first, heads)
        q = Softmax <axis = 0> (split)
        flat = Reshape (q, rows)
        h = Gemm (flat, w)
        back = Reshape (h, apart)
        y = Transpose <perm = [1, 0, 2]> (back)"""
    shapes = {"heads": [5, 2, 3], "rows": [5, 6], "apart": [5, 1, 4]}
    check_freed(model_of("float[1, 5, 6] x", body, w=randn(6, 4), **shapes), x=(5, 6))


def test_a_class_token_stays_one_parameter():
    body = "y = Concat <axis = 1> (token, x)"
    model = model_of("float[1, 4, 6] x", body, token=randn(1, 1, 6))
    assert [p.shape for p in check_freed(model, x=(4, 6)).parameters()] == [(1, 1, 6)]


def test_resize_to_fixed_sizes():
    model = model_of("float[1, 2, 3, 3] x", "y = Resize (x, , , to)", to=[1, 2, 6, 6])
    check_freed(model, x=(2, 3, 3))


def test_a_slice_that_lists_every_axis():
    bounds = {"starts": [0, 1, 0], "ends": [1, 3, 6]}
    model = model_of("float[1, 4, 6] x", "y = Slice (x, starts, ends)", **bounds)
    check_freed(model, x=(4, 6))


def test_a_stored_initial_state():
    body = """
        steps = Transpose <perm = [1, 0, 2]> (x)
        all, y = GRU <hidden_size = 2> (steps, w, r, , , start)"""
    weights = {"w": randn(1, 6, 3), "r": randn(1, 6, 2), "start": randn(1, 1, 2)}
    check_freed(model_of("float[1, 4, 3] x", body, **weights), axis=1, x=(4, 3))


def test_two_inputs_share_the_batch():
    body = "h = Concat <axis = 1> (a, b)  y = Reshape (h, to)"
    model = model_of("float[1, 4] a, float[1, 2] b", body, to=[1, 2, 3])
    check_freed(model, a=(4,), b=(2,))
    assert "b: float32[batch, 2]" in code_of(model, free_batch=True)


def test_a_lone_number_may_serve_all_items():
    model = model_of("float[1, 4] x, float[1] speed", "y = Div (x, speed)")
    check_freed(model, x=(4,), shared={"speed": np.float32([2])})


@pytest.mark.parametrize(
    "culprit",
    [
        "ReduceMean (h)",
        "ReduceMax (h, first)",
        "Softmax <axis = 0> (h)",
        "Gather (h, first)",
        "Concat <axis = 0> (h, x)",
        "Squeeze (h, first)",
    ],
)
def test_a_node_that_mixes_the_items_is_named(culprit):
    body = f"""
        [before] h = Tanh (x)
        [culprit] mixed = {culprit}
        [after] z = Sigmoid (mixed)
        [last] y = Add (z, z)"""
    model = model_of("float[1, 4] x", body, first=[0])
    with pytest.raises(onnx2fx.Error, match=r"--free-batch.*node 'culprit'"):
        onnx2fx.load(model, free_batch=True)


def test_a_node_that_fails_on_a_batch_is_named():
    body = "flat = Flatten <axis = 0> (x)  [head] y = Gemm (flat, w)"
    model = model_of("float[1, 4] x", body, w=randn(4, 2))
    with pytest.raises(onnx2fx.Error, match=r"node '(head|flat)'"):
        onnx2fx.load(model, free_batch=True)


def test_a_model_with_no_batch_is_refused():
    with pytest.raises(onnx2fx.Error, match="no input has a first size of 1"):
        onnx2fx.load(model_of("float[4, 6] x", "y = Abs (x)"), free_batch=True)


def test_a_model_that_gives_only_nan_proves_nothing():
    model = model_of("float[1, 6] x", "h = Neg (x)  y = Log (h)")
    with pytest.raises(onnx2fx.Error, match="can't be checked"):
        onnx2fx.load(model, free_batch=True)
