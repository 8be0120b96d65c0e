"""Loss functions."""

from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.registry import op
from onnx2fx.runtime.losses import weighted_nll_loss


@op("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise InvalidModelError(f"reduction can't be {reduction!r}")
    options: dict[str, Any] = {} if weight is None else {"weight": weight}
    if ignore_index not in (None, -100):
        options["ignore_index"] = ignore_index
    if reduction != "mean":
        options["reduction"] = reduction
    fixed = weight is None or (weight.stored and not weight.stored.learned)
    function = F.nll_loss if fixed else weighted_nll_loss
    loss = call(function, x, target.to(torch.int64), **options)
    return loss.typed(x.dtype, target.shape if reduction == "none" else ())


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    log_p = x.log_softmax(dim=1)
    loss = nll_loss(
        log_p, target, weight, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_p
