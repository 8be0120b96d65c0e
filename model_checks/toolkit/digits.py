"""A short fine-tuning run on the handwritten digits that scikit-learn ships.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak.
"""

from collections.abc import Callable
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIZE = 32
_HELD_OUT, _STEPS, _BATCH, _SEEDS = 400, 30, 32, 3


def digits(table: np.ndarray) -> tuple[Tensor, Tensor]:
    """Images and labels, from rows of 64 pixels and a label."""
    pixels = torch.tensor(table[:, :64], dtype=torch.float32).view(-1, 1, 8, 8)
    images = F.interpolate(pixels / 8 - 1, SIZE, mode="bilinear").repeat(1, 3, 1, 1)
    return images, torch.tensor(table[:, 64], dtype=torch.int64)


def training_images(table: np.ndarray) -> Tensor:
    return digits(table[_HELD_OUT:])[0]


def accuracy_after_training(make: Callable[[], nn.Module], table: np.ndarray) -> float:
    """On held-out digits, as a mean over a few orders of the batches."""
    return mean(_accuracy(make(), table, seed) for seed in range(_SEEDS))


def _accuracy(net: nn.Module, table: np.ndarray, seed: int) -> float:
    images, labels = digits(table[_HELD_OUT:])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    optimizer = torch.optim.AdamW(net.train().parameters(), lr=1e-3)
    with torch.enable_grad():
        for batch in order.split(_BATCH)[:_STEPS]:
            optimizer.zero_grad()
            F.cross_entropy(net(images[batch]), labels[batch]).backward()
            optimizer.step()
    images, labels = digits(table[:_HELD_OUT])
    with torch.no_grad():
        return (net.eval()(images).argmax(1) == labels).float().mean().item()
