import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import check, code_of, parse, randn

X = {"x": randn(2, 3, 4, 5)}


def affine(weight, bias, names=("c_1", "c_2"), more="y = Relu (h)", kind="float"):
    text = f"""g ({kind}[N, 3, 4, 5] x) => (y) {{
        p = Mul ("{names[0]}", x)  h = Add (p, "{names[1]}")  {more} }}"""
    return parse(text, **dict(zip(names, (weight, bias), strict=True)))


def pair(*shape):
    return randn(*shape), randn(*shape, seed=1)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((1, 3, 1, 1), "ChannelAffine(3)"),
        ((3, 1, 1), "ChannelAffine(3)"),
        ((1, 1, 1, 5), "ChannelAffine(5, spatial_dims=0)"),
        ((1,), "ScalarAffine()"),
    ],
)
def test_a_scale_and_shift_are_one_layer(shape, call, flat):
    model = affine(*pair(*shape))
    module = check(model, X, flat=flat)
    assert f"self.affine = {call}" in code_of(model, flat=flat)
    assert [*dict(module.named_parameters())] == ["affine.weight", "affine.bias"]


def test_a_fresh_affine_changes_nothing():
    fresh = type(onnx2fx.load(affine(*pair(3, 1, 1))))()
    x = torch.from_numpy(X["x"])
    assert torch.equal(fresh.affine(x), x)


def test_an_affine_has_the_files_dtype():
    model = affine(*(t.astype(np.float64) for t in pair(3, 1, 1)), kind="double")
    module = check(model, {"x": X["x"].astype(np.float64)})
    assert type(module)().affine.weight.dtype == torch.float64


@pytest.mark.parametrize(
    "model",
    [
        affine(*pair(3, 4, 1)),
        affine(randn(3, 1, 1), randn(5)),
        affine(*pair(1, 1, 3, 1, 1)),
        affine(*pair(3, 1, 1), more="y = Mul (h, p)"),
        affine(*pair(3, 1, 1), more="y = Div (h, c_1)"),
    ],
)
def test_other_products_and_sums_stay(model):
    check(model, X)
    assert "Affine" not in code_of(model)


@pytest.mark.parametrize(
    ("names", "shape", "is_layer"),
    [
        (("norm.weight", "norm.bias"), (3, 1, 1), True),
        (("norm.weight", "norm.bias"), (1, 3, 1, 1), False),
        (("norm.gamma", "norm.beta"), (3, 1, 1), False),
        (("gamma", "beta"), (3, 1, 1), False),
    ],
)
def test_the_files_names_and_shapes_stay(names, shape, is_layer):
    model = affine(*pair(*shape), names)
    state = check(model, X).state_dict()
    assert {key: t.shape for key, t in state.items()} == dict.fromkeys(names, shape)
    assert ("ChannelAffine" in code_of(model)) == is_layer


def test_paddles_numbered_names_still_load():
    names = "block_0.w_0", "block_0.w_1"
    module = check(affine(*pair(1, 3, 1, 1), names), X)
    module.load_state_dict({name: torch.full((1, 3, 1, 1), 7.0) for name in names})
    assert module.affine.weight.tolist() == [[[7.0]]] * 3


def test_a_pair_that_is_used_twice_is_one_layer():
    more = "r = Relu (h)  q = Mul (r, c_1)  y = Add (q, c_2)"
    module = check(affine(*pair(3, 1, 1), more=more), X)
    assert [*module.state_dict()] == ["affine.weight", "affine.bias"]
