"""Gradients reach the operands that torch's own kernels take to be fixed."""

import numpy as np
import pytest
import torch

import onnx2fx
from tests.support import arguments, check, randn, single


def check_gradients(model, feeds, **options):
    module = check(model, feeds, **options)
    inputs = [x.requires_grad_(x.is_floating_point()) for x in arguments(model, feeds)]
    assert torch.autograd.gradcheck(module, inputs, fast_mode=True)


@pytest.mark.parametrize("shapes", ["static", "unranked"])
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4, 2)])
def test_batch_norm_statistics(shape, shapes):
    operands = [abs(randn(3, seed=seed)).astype("f8") + 0.5 for seed in range(4)]
    x = randn(*shape).astype("f8")
    check_gradients(*single("BatchNormalization", x, *operands, shapes=shapes))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("op", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_class_weights(op, reduction):
    x, weight = randn(2, 3, 2).astype("f8"), np.float64([0.2, 1, 3])
    target = np.int64([[0, 7], [2, 1]])
    options = {"ignore_index": 7, "reduction": reduction}
    functional = torch.nn.functional
    loss = functional.nll_loss if op.startswith("Neg") else functional.cross_entropy
    wanted = loss(*map(torch.from_numpy, (x, target, weight)), **options)
    check_gradients(*single(op, x, target, weight, **options), expected=[[wanted]])


def test_statistics_that_an_exporter_merged_with_the_weights():
    ones, zeros = np.ones(8, "f4"), np.zeros(8, "f4")
    model, feeds = single("BatchNormalization", randn(5, 8), ones, zeros, fixed=[1, 2])
    model.graph.node[0].input.extend(["x2", "x1"])
    check(model, feeds)
    [layer] = onnx2fx.load(model).train().children()
    layer(*arguments(model, feeds)).sum().backward()
    assert layer.running_mean.all()
    assert not layer.bias.any()
