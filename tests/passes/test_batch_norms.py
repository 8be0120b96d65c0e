import numpy as np
import pytest
from torch import nn

from tests.passes.support import build, calls, randn, x_of
from tests.support import check

GAIN = "v = Add(var, eps) s = Sqrt(v) r = Reciprocal(s) g = Mul(r, gamma)"
FORMS = [
    f"c = Sub(x, mean) {GAIN} p = Mul(c, g) y = Add(p, beta)",
    f"m = Reshape(mean, row) c = Sub(x, m) {GAIN} h = Reshape(g, row) p = Mul(c, h)"
    " b = Reshape(beta, row) y = Add(p, b)",
    "c = Sub(x, mean) v = Add(var, eps) s = Sqrt(v) n = Div(c, s) p = Mul(gamma, n)"
    " y = Add(p, beta)",
    f"{GAIN} p = Mul(x, g) m = Mul(mean, g) o = Sub(beta, m) y = Add(p, o)",
]


def model_of(body, shape=(4,), **changes):
    tensors = {
        name: randn(*shape) + i for i, name in enumerate(["mean", "gamma", "beta"])
    }
    tensors |= {"var": np.abs(randn(*shape)) + 0.1, "eps": 1e-3, "row": [1, 1, 1, 4]}
    return build("float[N, 4, 4, 4] x", body, **tensors | changes)


@pytest.mark.parametrize("body", FORMS)
def test_channels_last(body):
    assert calls(model_of(body), x_of(2, 4, 4, 4)) == {"permute": 2, "batch_norm": 1}


@pytest.mark.parametrize("shape", [(4, 1, 1), (1, 4, 1, 1)])
def test_channels_first_is_a_layer_that_trains(shape):
    module = check(model_of(FORMS[0], shape), x_of(2, 4, 4, 4))
    [norm] = module.children()
    assert isinstance(norm, nn.BatchNorm2d) and norm.eps == pytest.approx(1e-3)
    assert list(module.parameters()) == [norm.weight, norm.bias]


@pytest.mark.parametrize("body", [FORMS[0], FORMS[3]])
@pytest.mark.parametrize("name", ["mean", "gamma", "beta", "var"])
def test_all_four_must_lie_along_one_axis(body, name):
    model = model_of(body, **{name: np.abs(randn(4, 1))})
    assert "batch_norm" not in calls(model, x_of(2, 4, 4, 4))


def test_pytorchs_frozen_norm_stays_frozen():
    model = model_of(FORMS[3], (4, 1, 1))
    for index, node in enumerate(model.graph.node):
        node.name = f"/bn1/{node.op_type}_{index}"
    assert "batch_norm" not in calls(model, x_of(2, 4, 4, 4))
