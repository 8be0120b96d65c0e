"""Random operators, by their distributions."""

import math

import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx2fx
from tests.support import arguments, check, parse, randn, single

COUNT = 20_000
ONES = np.ones(COUNT, np.float32)


def draw(op, *inputs, training=False, **attributes):
    model, feeds = single(op, *inputs, **attributes)
    module = onnx2fx.load(model).train(training)
    torch.manual_seed(0)
    return module(*arguments(model, feeds))


def assert_follows(samples, cdf):
    """Kolmogorov and Smirnov's test, which a right sampler fails once in 10,000."""
    quantiles = cdf(samples.flatten().double().sort().values)
    distance = (quantiles - torch.linspace(0, 1, len(quantiles))).abs().max()
    assert distance < 2.23 / math.sqrt(len(quantiles))


def assert_share(flags, probability):
    error = math.sqrt(probability * (1 - probability) / flags.numel())
    assert abs(flags.double().mean() - probability) <= 4 * error


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes", "distribution"),
    [
        ("RandomNormal", {}, torch.distributions.Normal(0, 1)),
        (
            "RandomNormal",
            {"mean": 3.0, "scale": 0.5},
            torch.distributions.Normal(3, 0.5),
        ),
        ("RandomUniform", {}, torch.distributions.Uniform(0, 1)),
        (
            "RandomUniform",
            {"low": -2.0, "high": 6.0},
            torch.distributions.Uniform(-2, 6),
        ),
    ],
)
def test_continuous(op, attributes, distribution, like):
    attributes = {**attributes, "dtype": TensorProto.DOUBLE}
    if like:
        samples = draw(f"{op}Like", np.zeros((2, COUNT), np.int32), **attributes)
    else:
        samples = draw(op, shape=[2, COUNT], **attributes)
    assert (samples.dtype, samples.shape) == (torch.float64, (2, COUNT))
    assert_follows(samples, distribution.cdf)


def test_bernoulli():
    probabilities = [0, 0.2, 1]
    samples = draw(
        "Bernoulli", np.float32(probabilities)[:, None] * ONES, dtype=TensorProto.BOOL
    )
    assert samples.dtype == torch.bool
    for row, probability in zip(samples, probabilities, strict=True):
        assert_share(row, probability)


def test_multinomial_takes_logits():
    samples = draw(
        "Multinomial", np.log(np.float32([[1, 3, 6], [5, 4, 1]])), sample_size=COUNT
    )
    assert (samples.dtype, samples.shape) == (torch.int32, (2, COUNT))
    for row, shares in zip(samples, [(0.1, 0.3, 0.6), (0.5, 0.4, 0.1)], strict=True):
        for outcome, share in enumerate(shares):
            assert_share(row == outcome, share)


@pytest.mark.parametrize("fixed", [(), (1,), (2,), (1, 2)])
@pytest.mark.parametrize("outputs", [1, 2])
def test_dropout_in_training(fixed, outputs):
    is_layer = (fixed, outputs) == ((1, 2), 1)  # the other forms ignore the mode
    inputs = ONES, np.float32(0.75), np.True_
    result = draw("Dropout", *inputs, training=is_layer, outputs=outputs, fixed=fixed)
    y, mask = result if outputs == 2 else (result, result != 0)
    assert_share(mask, 0.25)
    assert torch.equal(y, 4.0 * mask)


def test_dropout_before_opset_7_trains_unless_told():
    assert_share(draw("Dropout", ONES, training=True, opset=6, ratio=0.25) == 0, 0.25)
    assert (draw("Dropout", ONES, opset=6, is_test=1) == 1).all()


def test_dropout_of_an_inference_graph_follows_the_mode():
    model, feeds = single("Dropout", ONES, np.float32(0.25), fixed=[1])
    module = check(model, feeds, expected=[[ONES]])
    torch.manual_seed(0)
    assert_share(module.train()(torch.ones(COUNT)) == 0, 0.25)


@pytest.mark.parametrize(
    "node",
    ["RandomNormalLike(c)", "RandomUniform <shape = [8]> ()", "Dropout(c, ratio, on)"],
)
def test_draws_are_neither_folded_nor_shared(node):
    model = parse(
        f"g () => (y) {{ a = {node} b = {node} y = Sub(a, b) }}",
        c=np.ones(60, np.float32),
        ratio=np.float32(0.5),
        on=np.True_,
    )
    module = onnx2fx.load(model).train()
    torch.manual_seed(0)
    assert module().any()
    assert not torch.equal(module(), module())


def test_a_seed_is_ignored_with_a_warning(tmp_path):
    model, _ = single("RandomNormalLike", randn(2), seed=1.0)
    [warning] = onnx2fx.convert(model, tmp_path).warnings
    assert "torch.manual_seed" in warning
