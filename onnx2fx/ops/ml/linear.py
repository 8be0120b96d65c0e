"""Linear models, and the labelling of their scores."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from onnx2fx.errors import InvalidModelError, UnsupportedError
from onnx2fx.ir.values import Tensor, call
from onnx2fx.ops.ml import DOMAIN
from onnx2fx.ops.registry import op
from onnx2fx.ops.tables import table, weight


@op("LinearRegressor", domain=DOMAIN, fold=False)
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    scores = _linear("regressor", x, coefficients, intercepts, targets)
    return _transformed(scores, post_transform)


@op("LinearClassifier", domain=DOMAIN, fold=False)
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    """`multi_class` only tells how it was trained. A label of text is never read."""
    classes = len(classlabels_ints or classlabels_strings)
    rows = len(intercepts) or classes
    if not intercepts and isinstance(features := x.dim_at(-1), int) and features:
        rows = len(coefficients) // features
    if rows not in (1, classes):
        raise InvalidModelError(f"it has {classes} labels for {rows} scores")
    logits = _linear("classifier", x, coefficients, intercepts, rows)
    scores = _transformed(logits, post_transform)
    if rows > 1:
        label = logits.argmax(dim=1).typed(torch.int64, [logits.dim_at(0)])
    else:
        label = (logits[:, 0] > 0).to(torch.int64)
        if classes == 2:
            scores = call(torch.cat, [1 - scores, scores], dim=1)
    if classes > 1 and any(i != each for i, each in enumerate(classlabels_ints)):
        label = table("classes", classlabels_ints, torch.int64)[label]
    return label, scores


def _linear(
    name: str,
    x: Tensor,
    coefficients: Sequence[float],
    intercepts: Sequence[float],
    rows: int,
) -> Tensor:
    if rows < 1:
        raise InvalidModelError("it has no scores to compute")
    x, features = _as_rows(x).to(torch.float32), len(coefficients) // rows
    if isinstance(have := x.dim_at(1), int) and have != features:
        raise InvalidModelError(f"can't multiply {have} features by {features} weights")
    operands = [weight(f"{name}.weight", coefficients, (rows, features))]
    if intercepts:
        operands.append(weight(f"{name}.bias", intercepts, (rows,)))
    return call(F.linear, x, *operands)


def _as_rows(x: Tensor) -> Tensor:
    if x.rank is None:
        return call(torch.atleast_2d, x).typed(x.dtype, [None, None])
    if x.rank not in (1, 2):
        raise InvalidModelError(f"the input has rank {x.rank}, not 1 or 2")
    return x.unsqueeze(0) if x.rank == 1 else x


def _transformed(scores: Tensor, name: str) -> Tensor:
    if name == "NONE":
        return scores
    if name not in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"):
        raise InvalidModelError(f"post_transform can't be {name!r}")
    if scores.dim_at(1) == 1:
        raise UnsupportedError(
            f"runtimes disagree on what post_transform {name} does to a single score"
        )
    if name == "LOGISTIC":
        return call(torch.sigmoid, scores)
    if name == "PROBIT":
        return (2 * scores - 1).erfinv().like(scores) * math.sqrt(2)
    if name == "SOFTMAX_ZERO":  # a score of 0 takes no part
        scores = scores.masked_fill(scores.abs() <= 1e-7, -math.inf)
    return scores.softmax(dim=-1)


@op("ZipMap", domain=DOMAIN)
def zip_map(
    scores: Tensor,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> Tensor:
    """The scores stay a tensor, and the generated docstring has the labels."""
    rows, count = _as_rows(scores), len(classlabels_int64s or classlabels_strings)
    if isinstance(columns := rows.dim_at(1), int) and columns != count:
        raise InvalidModelError(f"it has {count} labels for {columns} scores")
    return rows
