"""A stand-in for YOLOR, whose layer list is in no package.

It has what makes YOLOR hard to import: a stem of strided slices, learned implicit terms
around each head, and boxes that are decoded in place.
"""

import collections

import torch
from torch import nn

from model_checks.registry import Origin, check
from model_checks.toolkit.export import IMAGE, export, positional
from model_checks.toolkit.samples import (
    scenery,
)
from model_checks.toolkit.weights import calibrate


def conv(inputs, outputs, kernel=1, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(
        collections.OrderedDict(conv=layer, bn=nn.BatchNorm2d(outputs), act=nn.SiLU())
    )


class Reorganise(nn.Module):
    def forward(self, x):
        corners = [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
        return torch.cat(corners, dim=1)


class Stage(nn.Module):
    """Halves the size, then runs half of the channels through residual blocks."""

    def __init__(self, inputs, outputs):
        super().__init__()
        half = outputs // 2
        self.down = conv(inputs, outputs, 3, 2)
        self.main, self.bypass = conv(outputs, half), conv(outputs, half)
        self.blocks = nn.ModuleList(conv(half, half, 3) for _ in range(2))
        self.merge = conv(outputs, outputs)

    def forward(self, x):
        x = self.down(x)
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y)
        return self.merge(torch.cat([y, self.bypass(x)], dim=1))


class Head(nn.Module):
    def __init__(self, inputs, stride, anchors=3, fields=85):
        super().__init__()
        self.stride, self.layout = stride, (anchors, fields)
        self.implicit_add = nn.Parameter(0.02 * torch.randn(1, inputs, 1, 1))
        self.conv = nn.Conv2d(inputs, anchors * fields, 1)
        self.implicit_mul = nn.Parameter(
            1 + 0.02 * torch.randn(1, anchors * fields, 1, 1)
        )
        self.register_buffer(
            "anchors", stride * (1 + 3 * torch.rand(1, anchors, 1, 1, 2))
        )

    def forward(self, x):
        batch, _, height, width = x.shape
        x = self.conv(x + self.implicit_add) * self.implicit_mul
        y = x.view(batch, *self.layout, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        rows, columns = torch.meshgrid(
            torch.arange(height), torch.arange(width), indexing="ij"
        )
        grid = torch.stack([columns, rows], dim=-1).float()
        y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * self.stride
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors
        return y.reshape(batch, -1, self.layout[1])


class Yolor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(Reorganise(), conv(12, 16, 3), Stage(16, 32))
        self.stages = nn.ModuleList(Stage(width, 2 * width) for width in (32, 64))
        self.lateral, self.fuse = conv(128, 64), conv(128, 64, 3)
        self.heads = nn.ModuleList([Head(64, stride=8), Head(128, stride=16)])

    def forward(self, images):
        fine = self.stages[0](self.stem(images))
        coarse = self.stages[1](fine)
        enlarged = nn.functional.interpolate(self.lateral(coarse), scale_factor=2)
        fine = self.fuse(torch.cat([fine, enlarged], dim=1))
        return torch.cat([self.heads[0](fine), self.heads[1](coarse)], dim=1)


@check(
    "yolor",
    Origin("written for this check", "random", "stand-in", light=True),
    quick=True,
)
def yolor(path):
    net = calibrate(Yolor(), scenery(6, 128, 128))
    feeds = [{"images": scenery(1, 128, 128)}, {"images": scenery(2, 96, 160)}]
    return export(path, net, feeds, ["output"], positional, IMAGE, opset_version=12)
