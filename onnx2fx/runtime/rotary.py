import torch
from torch import Tensor


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding, which pairs the first half of the features with the second."""
    x1, x2 = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-x2, x1], dim=-1) * sin


def apply_interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding, which pairs each even feature with the next."""
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + turned * sin


def apply_partial_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate as many features as the tables have, and keep the rest."""
    width = cos.shape[-1]
    return torch.cat([apply_rope(x[..., :width], cos, sin), x[..., width:]], dim=-1)


def apply_partial_interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate as many features as the tables have, and keep the rest."""
    width = cos.shape[-1]
    rotated = apply_interleaved_rope(x[..., :width], cos, sin)
    return torch.cat([rotated, x[..., width:]], dim=-1)
