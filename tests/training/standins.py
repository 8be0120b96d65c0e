"""A small transformer and a small CNN, written by hand and exported."""

import io
import runpy
import warnings
from functools import cache

import onnx
import torch
import torch.nn.functional as F
from torch import nn

import onnx2fx

VOCABULARY, WIDTH, HEADS = 40, 16, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = (
            layer(x).view(batch, length, HEADS, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(2, 3) / 8**0.5 + mask).softmax(dim=-1)
        x = self.norm(x + (weights @ v).transpose(1, 2).reshape(batch, length, WIDTH))
        return x + self.gamma * self.down(F.gelu(self.up(x)))


class Transformer(nn.Module):
    """With sinusoidal positions, a mask of -1e9 and a tied output layer."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.inv_freq = nn.Buffer(0.5 ** torch.arange(WIDTH // 2))
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, ids, keep):
        angles = torch.arange(ids.shape[1]).float()[:, None] * self.inv_freq
        x = self.embed(ids) + torch.cat([angles.sin(), angles.cos()], dim=-1)
        mask = (1 - keep[:, None, None].float()) * -1e9
        for layer in self.layers:
            x = layer(x, mask)
        return F.linear(x, self.embed.weight)

    @staticmethod
    def inputs(batch=4, length=6):
        random = torch.Generator().manual_seed(batch)
        keep = torch.arange(length) < length - torch.arange(batch)[:, None] % 3
        return torch.randint(VOCABULARY, (batch, length), generator=random), keep.long()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return F.relu(x + self.bn(self.conv(x)))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, stride=2)
        self.layers = nn.Sequential(Residual(), Residual())
        self.fc = nn.Linear(8, 5)

    def forward(self, image):
        x = self.layers(F.max_pool2d(self.stem(image), 2))
        return self.fc(F.interpolate(x, scale_factor=2.0).mean(dim=(2, 3)))

    @staticmethod
    def inputs(batch=4, size=21):
        random = torch.Generator().manual_seed(batch)
        return (torch.randn(batch, 3, size, size + 9, generator=random),)


def original(cls):
    """In eval mode, with no two weights equal: the exporter would merge those."""
    torch.manual_seed(0)
    net = cls().eval()
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point() and name != "inv_freq":
            tensor += 0.2 * torch.rand_like(tensor)
    return net


@cache
def exported(cls):
    inputs, file = cls.inputs(), io.BytesIO()
    names = ["ids", "keep"] if cls is Transformer else ["image"]
    axes = {1: "length"} if cls is Transformer else {2: "height", 3: "width"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            original(cls),
            inputs,
            file,
            dynamo=False,
            do_constant_folding=False,  # which keeps BatchNorm
            input_names=names,
            dynamic_axes={name: {0: "batch", **axes} for name in names},
        )
    return onnx.load_from_string(file.getvalue())


def converted(cls):
    return onnx2fx.load(exported(cls))


def written(model, folder):
    """The names that the generated file defines, and the path of its weights."""
    result = onnx2fx.convert(model, folder)
    return runpy.run_path(str(result.module_path)), result.weights_path


def assert_near(got, wanted, share=1e-4):
    limit = share * wanted.detach().abs().max().item()
    torch.testing.assert_close(got.to(wanted.dtype), wanted, rtol=0, atol=limit)
