import torch
from torch import Tensor


def normalize_channels(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
) -> Tensor:
    """Like `F.batch_norm`, but gradients also reach the mean and the variance."""
    shape = [*mean.shape, *[1] * (x.ndim - 1 - mean.ndim)]
    wide = torch.promote_types(x.dtype, torch.float32)
    gain = weight * torch.rsqrt(var.to(wide) + eps)
    y = (x.to(wide) - mean.reshape(shape)) * gain.reshape(shape) + bias.reshape(shape)
    return y.to(x.dtype)


def batch_norm_training(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    momentum: float = 0.1,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the new running mean and variance, and those of this batch."""
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = x.to(wide).reshape(x.shape[0], mean.numel(), -1)
    batch_var, batch_mean = torch.var_mean(rows, dim=(0, 2), correction=0)
    gain = weight.flatten() * torch.rsqrt(batch_var + eps)
    y = (rows - batch_mean[:, None]) * gain[:, None] + bias.reshape(-1, 1)
    batch_mean = batch_mean.to(mean.dtype).reshape(mean.shape)
    batch_var = batch_var.to(var.dtype).reshape(var.shape)
    mean, var = mean.lerp(batch_mean, momentum), var.lerp(batch_var, momentum)
    return y.to(x.dtype).reshape(x.shape), mean, var, batch_mean, batch_var


def axes_from(x: Tensor, first: int) -> list[int]:
    """The axis `first`, and all that follow it."""
    return list(range(x.ndim))[first:]


def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Unlike torch's, a window of even size reaches further up than down."""
    squares = torch.constant_pad_nd(
        x.square().movedim(1, -1), [(size - 1) // 2, size // 2]
    )
    means = squares.unfold(-1, size, 1).mean(dim=-1).movedim(-1, 1)
    return x / (means * alpha + k).pow(beta)
