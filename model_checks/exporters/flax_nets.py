"""Flax networks, through jax2onnx."""

import numpy as np
import onnx
from flax import nnx
from jax2onnx import to_onnx

_RANDOM = np.random.default_rng(0)
_KEYS = nnx.Rngs(0)
_BIASED = {"bias_init": nnx.initializers.normal(0.1), "rngs": _KEYS}


class Residual(nnx.Module):
    def __init__(self):
        self.conv1, self.bn1 = nnx.Conv(16, 16, (3, 3), **_BIASED), _batch_norm(16)
        self.conv2, self.bn2 = nnx.Conv(16, 16, (3, 3), **_BIASED), _batch_norm(16)

    def __call__(self, x):
        return nnx.relu(x + self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x))))))


class ResNet(nnx.Module):
    def __init__(self):
        self.stem = nnx.Conv(3, 16, (3, 3), 2, **_BIASED)
        self.blocks = nnx.Sequential(*(Residual() for _ in range(4)))
        self.head = nnx.Linear(16, 10, **_BIASED)

    def __call__(self, x):
        return self.head(self.blocks(self.stem(x)).mean((1, 2)))


class EncoderLayer(nnx.Module):
    def __init__(self):
        scale = nnx.initializers.normal(1)
        self.norm1 = nnx.LayerNorm(64, scale_init=scale, **_BIASED)
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, **_BIASED)
        self.norm2 = nnx.LayerNorm(64, scale_init=scale, **_BIASED)
        self.up = nnx.Linear(64, 128, **_BIASED)
        self.down = nnx.Linear(128, 64, **_BIASED)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


def resnet(path):
    return _export(path, ResNet(), 32, 32, 3)


def transformer(path):
    return _export(path, nnx.Sequential(*(EncoderLayer() for _ in range(4))), 12, 64)


def _batch_norm(width):
    norm = nnx.BatchNorm(width, rngs=_KEYS)
    for variable in (norm.scale, norm.bias, norm.mean, norm.var):
        variable[...] = _RANDOM.random(width, np.float32) + 0.5
    return norm


def _export(path, net, *shape):
    net.eval()
    onnx.save(to_onnx(net, [("B", *shape)]), path)
    return [_RANDOM.random((batch, *shape), np.float32) for batch in (2, 3)]
