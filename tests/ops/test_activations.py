import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.ops.operands import arrays, axis_of, check_anyhow, ints, shapes
from tests.support import check, code_of, parse, randn, single

SETTINGS = [
    ("LeakyRelu", {"alpha": 1.5}),
    ("Elu", {"alpha": 0.3}),
    ("Celu", {"alpha": 2.0}),
    ("Selu", {"alpha": 2.0, "gamma": 0.5}),
    ("HardSigmoid", {"alpha": 1 / 6}),
    ("HardSigmoid", {"alpha": -0.3, "beta": 0.1}),
    ("ThresholdedRelu", {"alpha": -0.5}),
    ("Shrink", {"lambd": 1.0, "bias": 1.0}),
    ("Shrink", {"lambd": 1.0, "bias": -2.0}),
    ("Gelu", {"approximate": "tanh"}),
    ("IsInf", {"detect_positive": 0, "detect_negative": 0}),
    *(
        (op, {})
        for op in "Selu Softplus Softsign Mish HardSwish Erf Round Sign".split()
    ),
]


@pytest.mark.parametrize(("op", "attributes"), SETTINGS)
def test_at_any_rank(op, attributes):
    model, _ = single(op, randn(), opset=20, shapes="unranked", **attributes)
    edges = np.float32([-30, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 30])
    check(model, {"x0": edges}, {"x0": np.array(-0.7, np.float32)}, {"x0": randn(0, 2)})


@given(
    st.sampled_from(["Softmax", "LogSoftmax", "Hardmax"]),
    st.sampled_from([11, 13]),
    shapes(1, 4),
    st.data(),
)
def test_softmax_family(op, opset, shape, data):
    x, axis = data.draw(arrays(shape)), data.draw(axis_of(len(shape)))
    check_anyhow(data.draw, op, x, opset=opset, axis=axis)


def test_log_softmax_prints_as_torchs():
    assert "return x0.log_softmax(dim=-1)" in code_of(single("LogSoftmax", randn(3))[0])


@given(shapes(), st.sampled_from([np.float32, np.int64]), st.data())
def test_clip(shape, dtype, data):
    bounds = [data.draw(st.none() | arrays((), dtype)) for _ in range(2)]
    check_anyhow(data.draw, "Clip", data.draw(arrays(shape, dtype)), *bounds)


def test_clip_by_attributes_leaves_out_the_largest_float():
    largest = float(np.finfo(np.float32).max)
    model, feeds = single("Clip", randn(5), opset=6, min=0.25, max=largest)
    check(model, feeds)
    assert "x0.clamp(min=0.25)" in code_of(model)


@pytest.mark.parametrize(
    ("opset", "shape"), [(6, [3]), (16, [3, 1, 1]), (16, [1, 3, 1, 1])]
)
def test_a_slope_per_channel_is_a_layer(opset, shape):
    x, slope = randn(2, 3, 3, 3), randn(3)
    model, feeds = single("PRelu", x, slope.reshape(shape), opset=opset, fixed=[1])
    module = check(
        model, feeds, expected=[[np.where(x < 0, x * slope[:, None, None], x)]]
    )
    assert [m.num_parameters for m in module.modules() if isinstance(m, nn.PReLU)] == [
        3
    ]


def test_a_reshaped_slope_that_is_used_twice_is_one_parameter():
    model = parse(
        """g (float[N,3,2] x) => (y) {
            s = Unsqueeze(slope, last)
            h = PRelu(x, s)
            y = PRelu(h, s)
        }""",
        slope=randn(3),
        last=ints(1),
    )
    module = check(model, {"x": randn(2, 3, 2)})
    assert [p.shape for p in module.parameters()] == [(3,)]


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_family_along_an_empty_axis(op):
    check(*single(op, randn(2, 0), shapes="symbolic"))
