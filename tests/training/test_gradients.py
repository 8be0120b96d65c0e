"""A converted model learns as the original does."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import onnx2fx
from model_checks.fitness.compiling import gradients
from tests.support import parse, randn
from tests.training.standins import (
    ConvNet,
    Transformer,
    assert_near,
    converted,
    original,
)

# Softmax ignores the first, and BatchNorm in training the second: they get only noise.
CANCELLED = ("key.bias", "conv.bias")


def assert_same_gradients(got, wanted):
    assert got.keys() == wanted.keys()
    largest = max(gradient.abs().max() for gradient in wanted.values())
    for name, gradient in wanted.items():
        if name.endswith(CANCELLED) and gradient.abs().max() < 1e-5 * largest:
            assert got[name].abs().max() < 1e-5 * largest
        else:
            assert_near(got[name], gradient)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("cls", [Transformer, ConvNet])
def test_gradients_match_the_original(cls, training):
    nets = converted(cls).train(training), original(cls).train(training)
    assert_same_gradients(*(gradients(net, [net(*cls.inputs())]) for net in nets))


def test_batch_norm_keeps_statistics_as_the_original_does():
    model, net = converted(ConvNet), original(ConvNet)
    before = model(*ConvNet.inputs())
    for each in (model, net):
        each.train()(*ConvNet.inputs(5))
        each.eval()
    torch.testing.assert_close(dict(model.named_buffers()), dict(net.named_buffers()))
    assert not torch.allclose(model(*ConvNet.inputs()), before)


@pytest.mark.parametrize(
    ("opset", "node"), [(10, "Dropout <ratio = 0.25> (x)"), (18, "Dropout (x, ratio)")]
)
def test_dropout_follows_the_mode(opset, node):
    text = f"g (float[N] x) => (y) {{ y = {node} }}"
    model = onnx2fx.load(parse(text, opset, ratio=np.float32(0.25)))
    x = torch.ones(4000)
    assert torch.equal(model(x), x)
    torch.manual_seed(0)
    y = model.train()(x)
    assert 0.22 < (y == 0).float().mean() < 0.28
    assert y.max() == pytest.approx(4 / 3)


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_gradients_reach_recurrent_weights(op, gates):
    text = f"g (float[T, N, 3] x) => (y) {{ y = {op} <hidden_size = 2> (x, w, r, b) }}"
    size = 2 * gates
    weights = {"w": randn(1, size, 3), "r": randn(1, size, 2), "b": randn(1, 2 * size)}
    model = onnx2fx.load(parse(text, **weights)).train()
    found = gradients(model, [model(torch.from_numpy(randn(5, 2, 3)))])
    assert sum(g.count_nonzero() for g in found.values()) == size * (3 + 2 + 2)


def test_a_recovered_layer_takes_hooks():
    seen = []
    for net in (converted(Transformer), original(Transformer)):
        net.layers[1].register_forward_hook(lambda _, __, y: seen.append(y) or 2 * y)
        seen.append(net(*Transformer.inputs()))
    assert_near(seen[0], seen[2])
    assert_near(seen[1], seen[3])


def test_a_recovered_layer_can_be_checkpointed():
    model, inputs, calls = converted(Transformer), Transformer.inputs(), []
    wanted = gradients(model, [model(*inputs)])
    for layer in model.layers:
        layer.query.register_forward_hook(lambda *_: calls.append(1))
        layer.forward = lambda *args, forward=layer.forward: checkpoint(
            forward, *args, use_reentrant=False
        )
    assert_same_gradients(gradients(model, [model(*inputs)]), wanted)
    assert len(calls) == 2 * len(model.layers)


@pytest.mark.parametrize("cls", [Transformer, ConvNet])
def test_autocast(cls):
    model = converted(cls)
    with torch.autocast("cpu", torch.bfloat16):
        got = model(*cls.inputs())
    assert got.dtype == torch.bfloat16
    assert_near(got, original(cls)(*cls.inputs()), 0.05)
    for gradient in gradients(model, [got]).values():
        assert gradient.dtype == torch.float32
        assert gradient.isfinite().all()
