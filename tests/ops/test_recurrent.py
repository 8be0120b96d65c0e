"""LSTM, GRU and RNN against onnxruntime, and against the layers they came from."""

import io

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import onnx2fx
from onnx2fx.errors import InvalidModelError, UnsupportedError
from tests.support import check, code_of, parse, randn, run_onnxruntime, single

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FUNCTIONS = {"LSTM": 3, "GRU": 2, "RNN": 1}
SETTINGS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0, "Elu": 1}
SETTINGS |= {"LeakyRelu": 1, "ThresholdedRelu": 1}
SETTINGS |= {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def weights(op, count=1, size=4, features=3):
    rows = GATES[op] * size
    shapes = (count, rows, features), (count, rows, size), (count, 2 * rows)
    return [randn(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]


@st.composite
def cases(draw, plain):
    op = draw(st.sampled_from(list(GATES)))
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    count = 1 + (direction == "bidirectional")
    time, batch, features, size = (draw(st.integers(1, 4)) for _ in range(4))
    attributes = {"direction": direction, "hidden_size": size}

    def maybe(value, allowed=True):
        return value if allowed and draw(st.booleans()) else None

    w, r, bias = weights(op, count, size, features)
    lengths = draw(st.lists(st.integers(0, time), min_size=batch, max_size=batch))
    inputs = [randn(time, batch, features), w, r, maybe(bias)]
    inputs += [maybe(np.int32(lengths), not plain), maybe(randn(count, batch, size))]
    if op == "LSTM":
        inputs += [maybe(randn(count, batch, size, seed=1))]
        inputs += [maybe(randn(count, 3 * size), not plain)]
        attributes["input_forget"] = maybe(1, not plain)
    if op == "GRU":
        attributes["linear_before_reset"] = 1 if plain else maybe(1)
    if plain and op == "RNN":
        attributes["activations"] = maybe(["Relu"] * count)
    attributes["clip"] = maybe(0.5, not plain)
    if maybe(True, not plain):
        names = [
            draw(st.sampled_from(list(SETTINGS))) for _ in range(FUNCTIONS[op] * count)
        ]
        # onnxruntime's RNN wants both settings for each direction, used or not.
        names = names[:1] * count if op == "RNN" else names
        needs = [2 if op == "RNN" else SETTINGS[name] for name in names]
        alphas = [0.2 + 0.1 * i for i, n in enumerate(needs) if n > 0]
        betas = [0.4 - 0.1 * i for i, n in enumerate(needs) if n > 1]
        attributes["activations"] = names
        attributes["activation_alpha"] = alphas or None
        attributes["activation_beta"] = betas or None
    return op, inputs, attributes


def check_case(data, plain):
    op, inputs, attributes = data.draw(cases(plain))
    options = {
        "outputs": 3 if op == "LSTM" else 2,
        "opset": data.draw(st.sampled_from([7, 14, 22])),
        "fixed": (1, 2, 3) if plain or data.draw(st.booleans()) else (),
        "shapes": data.draw(st.sampled_from(["static", "symbolic", "unranked"])),
    }
    model, feeds = single(op, *inputs, **options, **attributes)
    expected = run_onnxruntime(model, feeds)
    if options["opset"] >= 14 and data.draw(st.booleans()):
        # onnxruntime has no batch-first layout.
        for position in (0, 5, 6)[: len(inputs) // 4 + 1]:
            if inputs[position] is not None:
                inputs[position] = inputs[position].swapaxes(0, 1)
        model, feeds = single(op, *inputs, **options, **attributes, layout=1)
        y, *states = expected
        expected = [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in states)]
    return op, check(model, feeds, expected=[expected], atol=1e-4)


@given(st.data())
def test_stored_weights_become_a_layer(data):
    op, module = check_case(data, plain=True)
    assert sum(type(each) is getattr(nn, op) for each in module.modules()) == 1


@given(st.data())
def test_every_attribute(data):
    check_case(data, plain=False)


@pytest.mark.parametrize("op", GATES)
@pytest.mark.filterwarnings("ignore")
def test_an_exported_layer_comes_back(op):
    torch.manual_seed(0)
    layer = getattr(nn, op)(3, 4, bidirectional=True)
    file = io.BytesIO()
    torch.onnx.export(
        layer,
        (torch.zeros(5, 2, 3),),
        file,
        dynamo=False,
        input_names=["x"],
        dynamic_axes={"x": {0: "time", 1: "batch"}},
        do_constant_folding=op == "GRU",  # else the graph reorders the gates itself
    )
    model = onnx.load_from_string(file.getvalue())
    module = check(model, {"x": randn(6, 3, 3)})
    [found] = [each for each in module.modules() if type(each) is type(layer)]
    torch.testing.assert_close(found.state_dict(), layer.state_dict(), rtol=0, atol=0)
    assert len(list(module.parameters())) == 8
    assert "zeros" not in code_of(model).partition("def forward")[2]


def test_nodes_with_the_same_weights_share_a_layer():
    w, r, _ = weights("LSTM")
    model = parse(
        """g (float[T,1,3] x, float[1,1,4] h, bool c) => (y) {
        zero = Constant<value_ints=[0]>()  W = Unsqueeze(w, zero)
        y = If(c) <then_branch = t () => (a) { a = LSTM<hidden_size=4>(x, W, r) },
            else_branch = e () => (b) {
                b = LSTM<hidden_size=4>(x, W, r, "", "", h) }> }""",
        w=w[0],
        r=r,
    )
    feeds = {"x": randn(2, 1, 3), "h": randn(1, 1, 4)}
    module = check(model, *({**feeds, "c": np.array(c)} for c in (True, False)))
    assert sum(isinstance(each, nn.LSTM) for each in module.modules()) == 1
    assert len(list(module.parameters())) == 2


@pytest.mark.parametrize("op", GATES)
def test_the_helper_trains_and_compiles(op):
    inputs = [randn(3, 2, 3), *weights(op), np.int32([3, 2])]
    model, feeds = single(op, *inputs, fixed=(1, 2, 3), hidden_size=4)
    module = check(model, feeds)
    arguments = [torch.tensor(value) for value in feeds.values()]
    y = torch.compile(module, fullgraph=True, backend="eager")(*arguments)
    torch.testing.assert_close(y, module(*arguments))
    y.sum().backward()
    assert [bool(p.grad.any()) for p in module.parameters()] == [True] * 3


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("fixed", [(), (1, 2, 3)])
def test_other_float_types(dtype, fixed):
    inputs = [randn(3, 2, 3), *weights("LSTM")]
    [y] = run_onnxruntime(*single("LSTM", *inputs, hidden_size=4))
    model, feeds = single("LSTM", *(x.astype(dtype) for x in inputs), fixed=fixed)
    check(model, feeds, expected=[[y.astype(dtype)]], atol=3e-3)


def test_opset_1():
    inputs = [randn(3, 2, 3), *weights("GRU")]
    expected = run_onnxruntime(*single("GRU", *inputs, hidden_size=4))
    model, feeds = single("GRU", *inputs, opset=1, hidden_size=4, output_sequence=1)
    check(model, feeds, expected=[expected])


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"direction": "sideways"}, InvalidModelError, "not a direction"),
        (
            {"hidden_size": 5},
            InvalidModelError,
            r"W should have the shape \[1, 20, 3\]",
        ),
        ({"direction": "bidirectional"}, InvalidModelError, "W should have"),
        ({"activations": ["Tanh"]}, InvalidModelError, "3 activations"),
        ({"activations": ["Mish"] * 3}, UnsupportedError, "'Mish'"),
    ],
)
def test_bad_nodes_are_refused(attributes, error, message):
    model, _ = single("LSTM", randn(3, 2, 3), *weights("LSTM"), **attributes)
    with pytest.raises(error, match=message):
        onnx2fx.load(model)
