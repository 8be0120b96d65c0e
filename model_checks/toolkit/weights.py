"""Makes random weights behave like trained ones."""

import torch
from torch import nn


def randomise(net):
    """Give norm layers, biases and other constant parameters distinct values.

    That makes them matter, and stops the exporter from merging equal initializers.
    """
    for p in net.parameters():
        if (
            p.requires_grad
            and p.is_floating_point()
            and p.numel() > 1
            and p.min() == p.max()
        ):
            p.add_(torch.randn_like(p) * (0.1 if p.ndim == 1 else 0.02))
    return net.eval()


def kaiming(net):
    """Variance-preserving weights, for convolutions that have no normalisation."""
    for m in net.modules():
        if isinstance(m, (nn.Conv2d, nn.ConvTranspose2d)):
            nn.init.kaiming_normal_(m.weight, nonlinearity="linear")


def calibrate(net, *inputs, shift=1.0):
    """Set BatchNorm statistics from data, so that a signal survives a deep random net.

    The positive `shift` keeps most activations in their linear range. Without it such
    a net is chaotic: it amplifies rounding noise until no two runtimes agree.
    """
    randomise(net)
    norms = [m for m in net.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    for m in norms:
        m.reset_running_stats()
        m.momentum = None
        m.train()
        if m.affine:
            m.bias.add_(shift)
    net(*inputs)
    for m in norms:
        m.running_var.add_(0.05 * m.running_var.mean())
    return net.eval()
