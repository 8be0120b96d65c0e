import torch.nn.functional as F
from torch import Tensor


def weighted_nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Like `F.nll_loss`, but gradients also reach the classes' weights."""
    ignored = target == ignore_index
    shares = weight[target.masked_fill(ignored, 0)].masked_fill(ignored, 0)
    losses = shares * F.nll_loss(x, target, ignore_index=ignore_index, reduction="none")
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()
