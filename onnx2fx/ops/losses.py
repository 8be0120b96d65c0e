"""Loss functions."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError
from onnx2fx.graph.values import Tensor, call
from onnx2fx.ops.registry import op


@op("NegativeLogLikelihoodLoss")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    return _loss(F.nll_loss, x, target, weight, ignore_index, reduction)


@op("SoftmaxCrossEntropyLoss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Tensor, Tensor]:
    loss = _loss(F.cross_entropy, x, target, weight, ignore_index, reduction)
    return loss, x.log_softmax(dim=1)


def _loss(
    function: Callable[..., Any],
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int | None,
    reduction: str,
) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise InvalidModelError(f"reduction can't be {reduction!r}")
    options: dict[str, Any] = {} if weight is None else {"weight": weight}
    if ignore_index not in (None, -100):
        options["ignore_index"] = ignore_index
    if reduction != "mean":
        options["reduction"] = reduction
    loss = call(function, x, target.to(torch.int64), **options)
    return loss.typed(x.dtype, target.shape if reduction == "none" else ())
